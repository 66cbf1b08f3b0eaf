#pragma once

#include "ggml/model_data.h"

namespace tileq {

// Whether other engines load this architecture only with each ffn_gate inside its ffn_up.
bool wants_fused_gates(const ModelData& model);

// The model with each ffn_gate put in front of its ffn_up. A pair
// stays apart if its types or column orders differ, or if either has another tensor, such as a
// bias.
ModelData fuse_gates(const ModelData& model);

}  // namespace tileq
