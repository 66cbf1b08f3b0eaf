#pragma once

#include "ggml/graph.h"
#include "ggml/model_data.h"

namespace tileq {

// From token ids to logits. Refuses a model whose tensors are missing, left over, or not of the
// shapes that its keys give. The graph points at the model's tensors. `context` is the number of
// positions that it will run with, which chooses between LongRoPE's factors.
Graph build_model_graph(const ModelData& model, int64_t context = 1);

}  // namespace tileq
