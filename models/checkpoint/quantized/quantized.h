// Finds the quantized modules of a checkpoint, and presents each as one grouped tensor.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ggml/tensor.h"
#include "models/checkpoint/quantized/quantization_config.h"
#include "models/checkpoint/safetensors.h"

namespace tileq {

// By the name of the float weight that each stands for. Their parts are taken out of `stored`.
std::map<std::string, Tensor> take_quantized(const QuantizationConfig& config,
                                             std::map<std::string, StoredTensor>& stored,
                                             std::vector<std::string>& warnings);

}  // namespace tileq
