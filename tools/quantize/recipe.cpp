#include "tools/quantize/recipe.h"

#include <strings.h>

#include <algorithm>

namespace tileq {
namespace {

struct NamedPreset {
  const char* name;
  std::string_view base;
  uint32_t file_type;
  bool is_mix;
};

constexpr NamedPreset kPresets[] = {
    {"Q3_K_S", "Q3_K", 11, false}, {"Q3_K_M", "Q3_K", 12, true}, {"Q3_K_L", "Q3_K", 13, true},
    {"Q4_K_S", "Q4_K", 14, true},  {"Q4_K_M", "Q4_K", 15, true},
};

// Small, sensitive, or read by other engines only as floats.
constexpr std::string_view kNeverQuantized[] = {
    "_norm.weight", "position_embd", "token_types",   "ffn_gate_inp.weight",
    "ssm_conv1d",   "ssm_x.weight",  "ssm_dt.weight", "attn_rel_b.weight"};

bool is_quantizable(const Tensor& tensor) {
  const auto is_in_name = [&](std::string_view part) {
    return tensor.name.find(part) != std::string::npos;
  };
  return tensor.name.ends_with("weight") && tensor.rows() > 1 &&
         std::ranges::none_of(kNeverQuantized, is_in_name);
}

const Format* wanted_type(const Recipe& recipe, const ModelData& model, const Tensor& tensor) {
  const Format* base = recipe.preset.format;
  if (base == nullptr || !is_quantizable(tensor)) return tensor.format;
  const bool is_embedding = tensor.name == "token_embd.weight";
  if (is_embedding && recipe.embedding_type != nullptr) return recipe.embedding_type;
  const bool is_output =
      tensor.name == "output.weight" || (is_embedding && model.find("output.weight") == nullptr);
  if (!is_output) return base;
  if (recipe.output_type != nullptr) return recipe.output_type;
  return recipe.pure || !base->is_coded() || base->coding.code_bits > 6 ? base
                                                                        : &format_named("Q6_K");
}

}  // namespace

const Format& target_named(std::string_view name) {
  const Format& format = format_named(name);
  if (format.is_grouped()) {
    fail("tileq imports ", format.name, " weights, but does not make them; choose another type");
  }
  return format;
}

Preset preset_named(std::string_view name) {
  const std::string text(name);
  if (strcasecmp(text.c_str(), "COPY") == 0) return {};
  for (const NamedPreset& preset : kPresets) {
    if (strcasecmp(text.c_str(), preset.name) == 0 || text == std::to_string(preset.file_type)) {
      return {&format_named(preset.base), preset.file_type, preset.is_mix};
    }
  }
  for (const Format& format : all_formats()) {
    if (text == std::to_string(format.file_type)) return {&format, format.file_type};
  }
  const Format& format = target_named(name);
  return {&format, format.file_type};
}

TypeChoice choose_type(const Recipe& recipe, const ModelData& model, const Tensor& tensor) {
  const Format* wanted = wanted_type(recipe, model, tensor);
  const Format* format = wanted;
  while (!format->fits(tensor.columns())) format = &format_named(format->fallback);
  if (tensor.format->is_coded() && format->is_coded() && format != tensor.format &&
      !recipe.allow_requantize) {
    fail("tensor ", tensor.name, " is already quantized, as ", tensor.format->name,
         ". Start from a 16-bit model, or accept the loss with --allow-requantize");
  }
  return {wanted, format};
}

}  // namespace tileq
