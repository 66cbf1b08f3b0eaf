#pragma once

#include <map>

#include "models/checkpoint/places.h"

namespace tileq {

// Makes one ffn_gate_up_exps of each layer's ffn_gate_exps and ffn_up_exps. A pair stays apart if
// its types, shapes or column orders differ.
void fuse_expert_gates(std::map<Place, Tensor>& tensors);

}  // namespace tileq
