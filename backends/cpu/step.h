// A step is a node of the graph, ready to run. It holds weights and nothing that a run changes, so
// programs share it.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "backends/cpu/multiplier.h"
#include "backends/cpu/sorting.h"
#include "backends/cpu/team.h"
#include "ggml/schedule.h"
#include "ggml/state.h"

namespace tileq::cpu {

inline constexpr int64_t kScratchBytes = 400 << 10;

// The most working memory that any step asks of its program.
struct Needs {
  int64_t token_bytes = 0;  // Of Thread::common, for each token of a batch.
  int64_t room_bytes = 0;   // Of Thread::room, such as for the blocks of matrices in place.
  int64_t experts = 0;
  int64_t experts_used = 0;
  int64_t position_bytes = 0;  // Of Thread::common, for each position of the context.
  int64_t common_bytes = 0;    // Of Thread::common, however small the batch.
};

// What one thread keeps through one run.
struct Thread {
  Team::Worker& worker;
  void* scratch;     // kScratchBytes of its own.
  uint8_t* room;     // Needs::room_bytes of its own.
  uint8_t* common;   // Shared by all threads,
  Sorting& sorting;  // as this is.
  // The activations that it holds, so that matrices with the same input quantize it once.
  NodeId prepared_node = -1;
  ActivationSpec prepared_spec{};

  template <class T>
  T& scratch_as() const {
    static_assert(sizeof(T) <= kScratchBytes);
    return *static_cast<T*>(scratch);
  }
  ItemScratch multiplier_scratch() const { return {scratch_as<BlockScratch>(), room}; }
};

// One thread's view of one node in one run.
struct Pass : NodeRows {
  Thread& thread;
  const CheckedBatch& batch;
  const LayerStates& states;

  // By the index from Builder::add_state.
  template <class T>
  T& state(size_t index) const {
    return static_cast<T&>(*states[index]);
  }
};

// Makes a step's state for one program.
using MakeState = std::function<std::shared_ptr<LayerState>(const Limits&)>;

// Every thread calls it. See Team::Worker for when its results may be read.
using Step = std::function<void(const Pass&)>;

// What steps are built from. It loads each tensor once, and counts what they hold.
struct Builder {
  std::span<const Node> nodes;
  Options options;
  Kernels kernels;
  std::map<const Tensor*, std::shared_ptr<const Matrix>> matrices{};
  // Of all the matrices that multiply a node, since they may share its rounding.
  std::map<NodeId, std::shared_ptr<ColumnEnergies>> input_energies{};
  int64_t weight_bytes = 0;
  Needs needs{};
  std::vector<MakeState> states{};
  NamedStates named_states{};

  template <class T, class StateShape>
  size_t add_state(const StateShape& shape) {
    states.emplace_back(
        [shape](const Limits& limits) { return std::make_shared<T>(shape, limits); });
    return states.size() - 1;
  }
  int64_t width(NodeId id) const { return nodes[id].width; }
  std::shared_ptr<const Matrix> matrix(const Tensor& tensor);
  // Empty for null.
  std::vector<float> vector(const Tensor* tensor);
  // For a node's first matrix and all that is fused with it. It lowers `energies` to theirs.
  Multiplier multiplier(const op::Matmul& first, const Node& node,
                        const std::shared_ptr<ColumnEnergies>& energies);
};

// A head's vectors lie a whole row apart, further than the hardware looks ahead.
inline void prefetch_vector(const float* x, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(x + i, 0, 2);
}

// A step that does little for each row is not worth sharing for up to this many.
inline constexpr int64_t kFewRows = 2;

// body(0) to body(items - 1), for such a step.
template <class Body>
void for_each_light_item(const Pass& pass, int64_t items, const Body& body) {
  if (pass.rows <= kFewRows) return pass.thread.worker.alone(items, body);
  pass.thread.worker.for_each(items, body);
}

// body(pass, row, the row's place in the output)
template <class Body>
Step for_each_row(const Node& node, Body body) {
  return [width = node.width, body = std::move(body)](const Pass& pass) {
    for_each_light_item(pass, pass.rows, [&](int64_t row) {
      body(pass, row, std::span(pass.out + row * width, width));
    });
  };
}

Step make_step(const op::Embed& embed, const Node& node, Builder& builder);
Step make_step(const op::Norm& norm, const Node& node, Builder& builder);
Step make_step(const op::Matmul& matmul, const Node& node, Builder& builder);
Step make_step(const op::Map& map, const Node& node, Builder& builder);
Step make_step(const op::Route& route, const Node& node, Builder& builder);
Step make_step(const op::GivenRoute& route, const Node& node, Builder& builder);
Step make_step(const op::LatentAttention& attention, const Node& node, Builder& builder);
Step make_step(const op::EveryExpert& every, const Node& node, Builder& builder);
Step make_step(const op::Experts& experts, const Node& node, Builder& builder);
Step make_step(const op::Blend& blend, const Node& node, Builder& builder);
Step make_step(const op::Angles& angles, const Node& node, Builder& builder);
Step make_step(const op::Rope& rope, const Node& node, Builder& builder);
Step make_step(const op::Attention& attention, const Node& node, Builder& builder);
Step make_step(const op::Convolution& convolution, const Node& node, Builder& builder);
Step make_step(const op::DeltaRule& rule, const Node& node, Builder& builder);
Step make_step(const op::GateRows& gate, const Node& node, Builder& builder);
Step make_step(const op::Columns& columns, const Node& node, Builder& builder);
Step make_step(const op::Concat& concat, const Node& node, Builder& builder);
Step make_step(const op::OutputRows& output_rows, const Node& node, Builder& builder);
Step make_step(const op::Gather& gather, const Node& node, Builder& builder);
Step make_step(const op::Watch& watch, const Node& node, Builder& builder);

// The batch's rows are read where they are.
inline Step make_step(const op::Input& /*input*/, const Node& /*node*/, Builder& /*builder*/) {
  return {};
}

}  // namespace tileq::cpu
