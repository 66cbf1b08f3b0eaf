#include "models/checkpoint/quantized/quantized.h"

#include <algorithm>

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
};

// bitsandbytes' tensors describe themselves.
constexpr Marker kMarkers[] = {
    {".qweight", Scheme::kGptq, import_gptq},
    {".qweight", Scheme::kAwq, import_awq},
    {".weight_packed", Scheme::kPackQuantized, import_pack_quantized},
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

const Marker* marker_of(const std::string& name, Scheme scheme) {
  if (name.ends_with(".SCB")) refuse_llm_int8(concat("tensor ", name));
  if (name.ends_with("_proj.B")) refuse_marlin(concat("tensor ", name));
  if (name.ends_with(".biases") || name.find(".switch_mlp.") != std::string::npos) {
    refuse_mlx(concat("tensor ", name));
  }
  const auto marks = [&](const Marker& marker) { return name.ends_with(marker.suffix); };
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

std::map<std::string, Tensor> take_quantized(const QuantizationConfig& config,
                                             std::map<std::string, StoredTensor>& stored,
                                             std::vector<std::string>& warnings) {
  std::map<std::string, const Marker*> modules;
  for (const auto& entry : stored) {
    if (const Marker* marker = marker_of(entry.first, config.scheme)) {
      modules[entry.first.substr(0, entry.first.size() - marker->suffix.size())] = marker;
    }
  }
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::vector<std::string>> doubted;
  for (const auto& [module, marker] : modules) {
    ModuleParts parts(module, stored);
    tensors[module + ".weight"] = marker->import(parts, config);
    if (!parts.doubt.empty()) doubted[parts.doubt].push_back(module);
  }
  for (const auto& entry : stored) refuse_if_orphan(entry.first);
  for (const auto& [doubt, names] : doubted) {
    warnings.push_back(concat(first_and_more(names), ": ", doubt));
  }
  return tensors;
}

}  // namespace tileq
