#include "models/checkpoint/quantized/quantized.h"

#include <algorithm>
#include <array>

#include "models/checkpoint/quantized/module_parts.h"
#include "models/text/text.h"

namespace tileq {
namespace {

using Scheme = QuantizationConfig::Scheme;

// A tensor whose presence marks a module, and the scheme that the config must then name.
struct Marker {
  std::string_view suffix;
  Scheme scheme;
  Tensor (*import)(ModuleParts& parts, const QuantizationConfig& config);
  std::string_view dtype{};  // Unless empty, the only one that counts.
};

// bitsandbytes' tensors describe themselves.
constexpr Marker kMarkers[] = {
    {".qweight", Scheme::kGptq, import_gptq},
    {".qweight", Scheme::kAwq, import_awq},
    {".weight_packed", Scheme::kPackQuantized, import_pack_quantized},
    {".weight", Scheme::kFp8, import_fp8, "F8_E4M3"},
    {".blocks", Scheme::kMxfp4, import_mxfp4, "U8"},
    {".weight.quant_state.bitsandbytes__nf4", Scheme::kAny, import_bitsandbytes},
    {".weight.quant_state.bitsandbytes__fp4", Scheme::kAny, import_bitsandbytes},
};

// One of these that no module took shows that its module's marker is missing.
void refuse_if_orphan(const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> kCompanions[] = {
      {".qzeros", ".qweight"},
      {".weight_shape", ".weight_packed"},
      {".weight.absmax", ".weight.quant_state"}};
  for (const auto& [companion, marker] : kCompanions) {
    if (!name.ends_with(companion)) continue;
    fail("tensor ", name.substr(0, name.size() - companion.size()), marker,
         " is missing; fetch the whole checkpoint again");
  }
}

// Leaving such a scale out would leave its weights silently wrong.
void refuse_if_idle_scale(const std::string& name) {
  if (name.ends_with("scale_inv") || name.ends_with(".weight_scale"))
    fail("tensor ", name, " scales FP8 weights, but its module has none of the type F8_E4M3");
}

const Marker* marker_of(const std::string& name, const StoredTensor& tensor, Scheme scheme) {
  if (name.ends_with(".SCB")) refuse_llm_int8(concat("tensor ", name));
  if (name.ends_with("_proj.B")) refuse_marlin(concat("tensor ", name));
  if (name.ends_with(".biases") || name.find(".switch_mlp.") != std::string::npos) {
    refuse_mlx(concat("tensor ", name));
  }
  const auto marks = [&](const Marker& marker) {
    return name.ends_with(marker.suffix) && (marker.dtype.empty() || marker.dtype == tensor.dtype);
  };
  for (const Marker& marker : kMarkers) {
    if (marks(marker) && (marker.scheme == scheme || marker.scheme == Scheme::kAny)) return &marker;
  }
  if (std::ranges::any_of(kMarkers, marks)) {
    fail("tensor ", name,
         " is quantized, but no quantization_config says how; restore the config.json and any "
         "quantize_config.json that came with it");
  }
  return nullptr;
}

}  // namespace

void drop_activation_scales(const QuantizationConfig& config,
                            std::map<std::string, StoredTensor>& stored) {
  if (config.scheme != Scheme::kFp8) return;
  std::erase_if(stored, [](const auto& entry) {
    return std::ranges::any_of(
        std::array{"input_scale", "input_scale_ub", "input_zero_point", "activation_scale"},
        [&](const char* ending) { return entry.first.ends_with(ending); });
  });
}

std::map<std::string, Tensor> take_quantized(const QuantizationConfig& config,
                                             const IsTransposed& is_transposed,
                                             std::map<std::string, StoredTensor>& stored,
                                             std::vector<std::string>& warnings) {
  std::map<std::string, const Marker*> modules;
  for (const auto& entry : stored) {
    if (const Marker* marker = marker_of(entry.first, entry.second, config.scheme)) {
      modules[entry.first.substr(0, entry.first.size() - marker->suffix.size())] = marker;
    }
  }
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::vector<std::string>> doubted;
  for (const auto& [module, marker] : modules) {
    ModuleParts parts(module, stored);
    parts.is_transposed = marker->scheme == Scheme::kFp8 && is_transposed(module + ".weight");
    tensors[module + ".weight"] = marker->import(parts, config);
    if (!parts.doubt.empty()) doubted[parts.doubt].push_back(module);
  }
  for (const auto& entry : stored) {
    refuse_if_orphan(entry.first);
    if (config.scheme == Scheme::kFp8) refuse_if_idle_scale(entry.first);
  }
  for (const auto& [doubt, names] : doubted) {
    warnings.push_back(concat(first_and_more(names), ": ", doubt));
  }
  return tensors;
}

}  // namespace tileq
