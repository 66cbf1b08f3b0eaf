#pragma once

#include <optional>
#include <set>

#include "ggml/graph.h"
#include "ggml/model_data.h"

namespace tileq {

// Matrices that agree on this multiply the same rows.
struct MatrixInput {
  NodeId node;
  int64_t experts_used;  // 0 unless the matrix is a stack of experts.
};

// Asked about each matrix. It may return a watch for the rows that it multiplies.
using Watcher = std::function<std::optional<op::Watch>(const Tensor& matrix, MatrixInput input)>;

// From token ids to logits. Refuses a model whose tensors are missing, left over, or not of the
// shapes that its keys give. The graph points at the model's tensors. `context` is the number of
// positions that it will run with, which chooses between LongRoPE's factors.
Graph build_model_graph(const ModelData& model, int64_t context = 1, const Watcher& watcher = {});

// Whether that succeeds.
bool can_run(const ModelData& model);

// Refuses the same faults of the tensors, but passes a sound model that tileq cannot run: one that
// is not causal, or has types that tileq cannot decode.
void check_tensors(const ModelData& model);

// The names of those that the graph multiplies by, or looks rows up in, as a whole. It refuses what
// check_tensors does.
std::set<std::string> matrices_in_use(const ModelData& model);

// A model with these keys and the least tensors that its graph takes, with an output matrix of its
// own. Only their names and shapes mean anything.
ModelData needed_tensors(const Metadata& keys, int64_t vocabulary);

}  // namespace tileq
