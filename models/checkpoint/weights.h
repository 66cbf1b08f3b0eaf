// A checkpoint's tensors, under GGUF's names and in its layouts.
#pragma once

#include "ggml/model_data.h"
#include "models/checkpoint/config.h"
#include "models/checkpoint/quantized/quantization_config.h"
#include "models/checkpoint/safetensors.h"

namespace tileq {

// Adds the tensors to a model that has the keys of `config`, and checks them against those. As in
// transformers, the config decides which tensors count: others are left out, with a warning.
void import_weights(Safetensors source, const Config& config,
                    const QuantizationConfig& quantization, ModelData& model);

}  // namespace tileq
