// Finds the quantized modules of a checkpoint, and presents each as one tensor.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "ggml/tensor.h"
#include "models/checkpoint/quantized/quantization_config.h"
#include "models/checkpoint/safetensors.h"

namespace tileq {

// Whether the float weight of that name would be stored inputs by outputs.
using IsTransposed = std::function<bool(const std::string& name)>;

// An FP8 checkpoint may say how to round activations to FP8 too, which tileq does not do.
void drop_activation_scales(const QuantizationConfig& config,
                            std::map<std::string, StoredTensor>& stored);

// By the name of the float weight that each stands for. Their parts are taken out of `stored`.
std::map<std::string, Tensor> take_quantized(const QuantizationConfig& config,
                                             const IsTransposed& is_transposed,
                                             std::map<std::string, StoredTensor>& stored,
                                             std::vector<std::string>& warnings);

}  // namespace tileq
