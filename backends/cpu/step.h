// A step is a node of the graph, ready to run.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "backends/cpu/multiplier.h"
#include "backends/cpu/team.h"
#include "ggml/backend.h"

namespace tileq::cpu {

inline constexpr int64_t kScratchBytes = 320 << 10;

// What one thread keeps through one run.
struct Thread {
  Team::Worker& worker;
  void* scratch;    // kScratchBytes of its own.
  uint8_t* room;    // Builder::room_bytes of its own.
  uint8_t* common;  // Builder::common_bytes, shared by all.
  // The activations that it holds, so that matrices with the same input quantize it once.
  NodeId quantized_node = -1;
  ActivationSpec quantized_spec{};

  template <class T>
  T& scratch_as() const {
    static_assert(sizeof(T) <= kScratchBytes);
    return *static_cast<T*>(scratch);
  }
  ItemScratch multiplier_scratch() const { return {scratch_as<BlockScratch>(), room}; }
};

// One thread's view of one node in one run.
struct Pass {
  Thread& thread;
  const Batch& batch;
  int64_t rows;  // At least 1.
  std::array<const float*, 3> in;
  float* out;
};

// Every thread calls it, and it returns when all have finished.
using Step = std::function<void(const Pass&)>;

// What steps are built from. It loads each tensor once, and counts what they hold.
struct Builder {
  std::span<const Node> nodes;
  Limits limits;
  Options options;
  Kernels kernels;
  std::map<const Tensor*, std::shared_ptr<const Matrix>> matrices{};
  // Of all the matrices that multiply a node, since they may share its rounding.
  std::map<NodeId, std::shared_ptr<ColumnEnergies>> input_energies{};
  Program::Memory memory{};
  int64_t common_bytes = 0;
  int64_t room_bytes = 0;  // For the blocks of matrices in place.

  int64_t width(NodeId id) const { return nodes[id].width; }
  std::shared_ptr<const Matrix> matrix(const Tensor& tensor);
  // Empty for null.
  std::vector<float> vector(const Tensor* tensor);
  // For a node's first matrix and all that is fused with it. It lowers `energies` to theirs.
  Multiplier multiplier(const op::Matmul& first, const Node& node,
                        const std::shared_ptr<ColumnEnergies>& energies);
};

// body(pass, row, the row's place in the output)
template <class Body>
Step for_each_row(const Node& node, Body body) {
  return [width = node.width, body = std::move(body)](const Pass& pass) {
    pass.thread.worker.for_each(
        pass.rows, [&](int64_t row) { body(pass, row, std::span(pass.out + row * width, width)); });
  };
}

Step make_step(const op::Embed& embed, const Node& node, Builder& builder);
Step make_step(const op::Norm& norm, const Node& node, Builder& builder);
Step make_step(const op::Matmul& matmul, const Node& node, Builder& builder);
Step make_step(const op::Map& map, const Node& node, Builder& builder);
Step make_step(const op::Route& route, const Node& node, Builder& builder);
Step make_step(const op::GivenRoute& route, const Node& node, Builder& builder);
Step make_step(const op::Experts& experts, const Node& node, Builder& builder);
Step make_step(const op::Blend& blend, const Node& node, Builder& builder);
Step make_step(const op::Angles& angles, const Node& node, Builder& builder);
Step make_step(const op::Rope& rope, const Node& node, Builder& builder);
Step make_step(const op::Attention& attention, const Node& node, Builder& builder);
Step make_step(const op::Columns& columns, const Node& node, Builder& builder);
Step make_step(const op::OutputRows& output_rows, const Node& node, Builder& builder);
Step make_step(const op::Gather& gather, const Node& node, Builder& builder);
Step make_step(const op::Watch& watch, const Node& node, Builder& builder);

// The batch's rows are read where they are.
inline Step make_step(const op::Input& /*input*/, const Node& /*node*/, Builder& /*builder*/) {
  return {};
}

}  // namespace tileq::cpu
