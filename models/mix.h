// llama-quantize's presets, and the other types that each gives to some tensors in either engine.
#pragma once

#include <optional>
#include <string_view>

#include "ggml/model_data.h"
#include "models/mix_rule.h"
#include "quants/engine.h"

namespace tileq {

struct Preset {
  const Format* format = nullptr;  // Null for COPY.
  uint32_t file_type = 0;
  std::string_view name{};
  const Format* dense_format = nullptr;  // Unless null, the mix is this for all but routed experts.
};

// Refuses a type that is only imported.
const Format& target_named(std::string_view name);

// A type name, one of llama-quantize's presets such as Q3_K_M, the number of either, or COPY. As
// there, the preset IQ2_S is of the type IQ2_XS, and IQ2_M is of the type IQ2_S.
std::optional<Preset> find_preset(std::string_view name);
// Refuses anything else.
Preset preset_named(std::string_view name);

// Embeddings that also serve as the output matrix count as that.
Role role_of(const ModelData& model, const Tensor& tensor);

// Such a layer is carried but never run, so no text tells anything about its tensors.
bool is_in_prediction_layer(const Metadata& metadata, std::string_view tensor);

// The preset's own type, or mostly a larger one. `guided` is whether an imatrix or calibration is
// used. A preset that llama.cpp lacks has ik_llama.cpp's mix for either.
const Format& mixed_type(const Preset& preset, Engine engine, const ModelData& model,
                         const Tensor& tensor, bool guided);

}  // namespace tileq
