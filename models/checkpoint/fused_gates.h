#pragma once

#include "ggml/model_data.h"

namespace tileq {

// The model with each ffn_gate put in front of its ffn_up, as other engines want phi3's. A pair
// stays apart if its types or column orders differ, or if either has another tensor, such as a
// bias.
ModelData fuse_gates(const ModelData& model);

bool wants_fused_gates(const ModelData& model);

}  // namespace tileq
