// Takes an executor through the nodes of one run, and tells it where their rows lie.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "ggml/memory_plan.h"

namespace tileq {

// One node in one run.
struct NodeRows {
  int64_t rows;  // At least 1.
  std::array<const float*, kMaxNodeInputs> in;
  float* out;
};

// It dereferences none of the pointers, so they may be a device's.
class Schedule {
 public:
  // The outline must outlive it.
  Schedule(const Outline& graph, const Limits& limits)
      : graph_(graph), plan_(plan_memory(graph, limits)) {
    for (size_t id = 0; id < graph.nodes.size(); ++id) {
      if (graph.nodes[id].is_input) inputs_.push_back(id);
    }
  }

  int64_t arena_bytes() const { return plan_.bytes; }
  // This comes before all that follows.
  void use_arena(float* arena) {
    arena_ = arena;
    for (size_t id = 0; id < graph_.nodes.size(); ++id) results_.push_back(place(id));
  }

  // Before a run, the rows of each op::Input are either put in its place, or pointed to.
  float* input_place(size_t index) const { return place(inputs_[index]); }
  void point_to_input(size_t index, const float* rows) { results_[inputs_[index]] = rows; }

  // Calls run(id, NodeRows) for each node that has work, in order.
  template <class Run>
  void for_each_node(int64_t tokens, int64_t outputs, const Run& run) const {
    for (size_t id = 0; id < graph_.nodes.size(); ++id) {
      const Outline::Entry& node = graph_.nodes[id];
      NodeRows rows{node.rows(tokens, outputs), {}, place(id)};
      if (node.is_input || rows.rows == 0) continue;
      for (size_t i = 0; i < node.inputs.size(); ++i) rows.in[i] = results_[node.inputs[i]];
      run(id, rows);
    }
  }

  // The last node's rows.
  std::span<const float> result(int64_t tokens, int64_t outputs) const {
    const Outline::Entry& last = graph_.nodes.back();
    return {results_.back(), static_cast<size_t>(last.rows(tokens, outputs) * last.width)};
  }

 private:
  float* place(size_t id) const { return arena_ + plan_.offsets[id] / sizeof(float); }

  const Outline& graph_;
  MemoryPlan plan_;
  std::vector<size_t> inputs_;
  float* arena_ = nullptr;
  std::vector<const float*> results_;
};

}  // namespace tileq
