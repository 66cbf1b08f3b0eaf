// Checkpoints have a matrix for each expert, and GGUF one stack of them all.
#pragma once

#include "ggml/tensor.h"
#include "models/checkpoint/places.h"
#include "models/checkpoint/safetensors.h"

namespace tileq {

// Some checkpoints stack a layer's experts. This cuts experts.gate_up_proj and experts.down_proj
// into experts.N.gate_up_proj.weight and so on, and a stack such as experts.down_proj_bias or
// experts.down_proj.bias into experts.N.down_proj.bias.
void split_fused_experts(std::map<std::string, StoredTensor>& stored, int64_t experts);

// Refuses a stack that does not have `experts` matrices of one shape. Those that differ in type
// become F32, with a warning.
void stack_experts(std::map<Place, Tensor>& tensors, int64_t experts,
                   std::vector<std::string>& warnings);

}  // namespace tileq
