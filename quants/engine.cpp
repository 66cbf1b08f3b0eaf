#include "quants/engine.h"

#include <cmath>
#include <tuple>

#include "quants/foreign.h"

namespace tileq {
namespace {

constexpr std::string_view kDroppedByLlamaCpp[] = {"Q4_0_4X4", "Q4_0_4X8", "Q4_0_8X8"};
constexpr std::string_view kAbsentFromIk[] = {"TQ1_0", "TQ2_0", "Q2_0", "NVFP4", "F8_E4M3"};

// Where they differ from the formats' own, which are ik_llama.cpp's.
constexpr std::pair<std::string_view, std::string_view> kLlamaCppFallbacks[] = {
    {"Q2_K", "Q4_0"}, {"Q3_K", "Q4_0"}, {"Q5_K", "Q5_1"}};

std::string_view fallback_of(const Format& format, Engine engine) {
  for (const auto& [name, fallback] : kLlamaCppFallbacks) {
    if (engine == Engine::kLlamaCpp && name == format.name) return fallback;
  }
  return format.fallback;
}

double bits_per_weight(const Format& format) {
  return 8.0 * format.block_bytes / format.block_weights;
}

}  // namespace

std::string_view engine_name(Engine engine) {
  return engine == Engine::kLlamaCpp ? "llama.cpp" : "ik_llama.cpp";
}

bool reads(Engine engine, const Format& format) {
  if (engine == Engine::kLlamaCpp)
    return format.is_in_llama_cpp() && std::ranges::count(kDroppedByLlamaCpp, format.name) == 0;
  return !format.is_grouped() && std::ranges::count(kAbsentFromIk, format.name) == 0;
}

Engine engine_for(const Format& format) {
  return reads(Engine::kLlamaCpp, format) ? Engine::kLlamaCpp : Engine::kIk;
}

const Format& nearest_in_llama_cpp(const Format& format) {
  if (format.is_in_llama_cpp() || format.is_foreign) return *find_any_format(format.gguf_id);
  if (format.is_interleaved()) return nearest_in_llama_cpp(format_named(format.fallback));
  return *std::ranges::min_element(all_formats(), {}, [&](const Format& other) {
    const bool is_unlike = other.coding.has_codewords() && !format.coding.has_codewords();
    // Of two of one size, the one with the longer blocks errs less.
    return std::tuple(!other.is_in_llama_cpp() || other.needs_training(), is_unlike,
                      std::fabs(bits_per_weight(other) - bits_per_weight(format)),
                      -other.block_weights);
  });
}

const Format& fitting_format(const Format& wanted, int64_t columns, Engine engine) {
  const Format* format = &wanted;
  while (!format->fits(columns) && !format->is_foreign)
    format = &format_named(fallback_of(*format, engine));
  return *format;
}

}  // namespace tileq
