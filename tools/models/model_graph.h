#pragma once

#include <optional>

#include "ggml/graph.h"
#include "ggml/model_data.h"

namespace tileq {

// Asked about each matrix and the node that it multiplies. It may return a watch for those rows.
using Watcher = std::function<std::optional<op::Watch>(const Tensor& matrix, NodeId input)>;

// From token ids to logits. Refuses a model whose tensors are missing, left over, or not of the
// shapes that its keys give. The graph points at the model's tensors. `context` is the number of
// positions that it will run with, which chooses between LongRoPE's factors.
Graph build_model_graph(const ModelData& model, int64_t context = 1, const Watcher& watcher = {});

}  // namespace tileq
