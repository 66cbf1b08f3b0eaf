#include "quants/foreign.h"

#include "base/letters.h"

namespace tileq {
namespace {

constexpr Format foreign(uint32_t id, std::string_view name, int block_weights, int block_bytes,
                         int row_header_bytes = 0) {
  Format format{{.name = name, .gguf_id = id}, Element::kCoded, block_weights, block_bytes};
  format.is_foreign = true;
  format.foreign_header_bytes = row_header_bytes;
  return format;
}

// llama.cpp's and ik_llama.cpp's, without those that only ever hold activations.
// clang-format off
constexpr Format kForeign[] = {
    foreign(24, "I8", 1, 1),                  foreign(25, "I16", 1, 2),
    foreign(26, "I32", 1, 4),                 foreign(27, "I64", 1, 8),
    foreign(28, "F64", 1, 8),                 foreign(31, "Q4_0_4X4", 32, 18),
    foreign(32, "Q4_0_4X8", 32, 18),          foreign(33, "Q4_0_8X8", 32, 18),
    foreign(134, "IQ1_BN", 64, 13, 2),        foreign(135, "IQ2_BN", 64, 16, 4),
    foreign(151, "Q8_KV", 32, 32, 8),         foreign(230, "BF16_R16", 2, 4),
    foreign(335, "IQ2_BN_R4", 64, 16, 4),     foreign(397, "Q8_K_R16", 256, 258),
    foreign(398, "Q8_KV_R8", 32, 32, 4),      foreign(399, "Q8_K_R8", 256, 258),
};
// clang-format on

}  // namespace

const Format* find_foreign_format(uint32_t gguf_id) {
  const auto* found = std::ranges::find(kForeign, gguf_id, &Format::gguf_id);
  return found == std::end(kForeign) ? nullptr : found;
}

const Format* find_foreign_format(std::string_view name) {
  const auto* found = std::ranges::find_if(
      kForeign, [&](const Format& format) { return same_but_for_case(name, format.name); });
  return found == std::end(kForeign) ? nullptr : found;
}

const Format* find_any_format(uint32_t gguf_id) {
  const Format* own = find_format(gguf_id);
  return own != nullptr ? own : find_foreign_format(gguf_id);
}

}  // namespace tileq
