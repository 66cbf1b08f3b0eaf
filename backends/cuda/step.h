// A step is a node of the graph, ready to be launched. It holds weights and nothing that a run
// changes, so programs share it.
#pragma once

#include <functional>
#include <map>

#include "backends/cuda/multiplier.h"
#include "backends/cuda/placement.h"
#include "ggml/schedule.h"
#include "ggml/state.h"

namespace tileq::cuda {

// A program's means to do what stays on the host.
struct Host {
  std::vector<std::unique_ptr<Executor>> executors;  // By the index from Builder::add_host_graph.
  Allocation rows;                                   // Of Workspace::host_bytes.
  const CheckedBatch* batch = nullptr;
};

// One node in one run. Unless the step stops for the host, nothing that it uses depends on the
// batch's ids, sequences or positions.
struct Pass : NodeRows {
  Device& device;
  Multiplier& multiplier;
  BatchView batch;
  int64_t parts;
  int64_t longest_part;
  const LayerStates& states;
  float* scratch;     // Of Workspace::scratch_bytes.
  int32_t* counters;  // Of Workspace::counters. They are zero between steps.
  Host& host;

  // By the index from Builder::add_state.
  template <class T>
  T& state(size_t index) const {
    return static_cast<T&>(*states[index]);
  }
};

using Step = std::function<void(const Pass&)>;

// A program's working memory, while it is being added up.
struct Workspace {
  const Limits& limits;
  const std::shared_ptr<Device>& device;
  Multiplier& multiplier;
  LayerStates& states;
  int64_t scratch_bytes = 0;
  int64_t counters = 0;
  int64_t host_bytes = 0;

  int64_t most_rows(const Shape& node) const {
    return node.outputs_only ? limits.outputs : limits.batch;
  }
};

// Makes room for one step.
using Need = std::function<void(Workspace&)>;

// Device memory, which exists once the weights are loaded. It is null if there are no values.
struct Constants {
  Allocation memory;

  template <class T>
  const T* as() const {
    return reinterpret_cast<const T*>(memory.get());
  }
};

struct NormWeights {
  std::shared_ptr<const Constants> gain;
  std::shared_ptr<const Constants> bias;
  float epsilon;
  bool centered;

  NormView view() const { return {gain->as<float>(), bias->as<float>(), epsilon, centered}; }
};

// One of a step's inputs, as its Prelude has it.
struct Source {
  int input = 0;
  int width = 0;
  int first = 0;
  Vectors shape{};  // Without its addresses.
  std::optional<NormWeights> norm{};
  int angles = -1;  // The input that has them.

  Rows rows(const NodeRows& pass) const;
  Vectors vectors(const NodeRows& pass) const;
};

// The last inputs of a step: see Node::addends.
struct AddendInputs {
  explicit AddendInputs(const Node& node)
      : first(static_cast<int>(node.inputs.size()) - node.addends), count(node.addends) {}

  Addends of(const NodeRows& pass) const {
    return {count > 0 ? pass.in[first] : nullptr, count > 1 ? pass.in[first + 1] : nullptr};
  }

  int first;
  int count;
};

// What steps are built from. It only measures their weights until load(), so that a model that does
// not fit is refused at once.
class Builder {
 public:
  Builder(std::span<const Node> nodes, const Limits& first_limits, Precision precision,
          const Placement& placement)
      : nodes_(nodes), limits_(first_limits), precision_(precision), placement_(placement) {}

  const Limits& limits() const { return limits_; }  // Of the first program.
  Precision precision() const { return precision_; }
  Place place_of(const Node& node) const { return placement_.of(weights_of(node.op)); }
  int width(NodeId id) const { return static_cast<int>(nodes_[id].width); }
  Source source(const Node& node, int input);
  // Whether the very next node is a Route, of scores that this one makes.
  bool is_routed_next(const Node& node) const;
  // Above 0, and the same for the products that have the same operand.
  int operand_name(const Node& node);

  void need(Need need) { needs.push_back(std::move(need)); }
  // Each program gets a T of its own, which only measures itself until LayerState::allocate.
  template <class T, class StateShape>
  size_t add_state(const StateShape& shape) {
    need([shape](Workspace& workspace) {
      workspace.states.push_back(std::make_shared<T>(workspace.device, shape, workspace.limits));
    });
    return states_++;
  }
  size_t add_host_graph(Graph graph);

  std::shared_ptr<const Matrix> matrix(const Weights& weights);
  // The same, for one that multiplies the operand of that name.
  std::shared_ptr<const Matrix> factor(const Weights& weights, int operand);
  std::shared_ptr<const Constants> constants(std::span<const std::byte> bytes);
  std::shared_ptr<const Constants> floats(const std::vector<float>& values);
  // `tensor` may be null.
  std::shared_ptr<const Constants> vector(const Tensor* tensor);
  NormWeights norm(const op::Norm& norm);

  // Of each allocation that load() makes on the device.
  std::vector<int64_t> weight_sizes() const;
  cpu::GraphSet load(Device& device);

  std::vector<Need> needs;
  NamedStates named_states;
  bool stops_for_host = false;

 private:
  struct Pending {
    std::shared_ptr<Constants> constants;
    std::vector<std::byte> values;
  };

  std::span<const Node> nodes_;
  Limits limits_;
  Precision precision_;
  const Placement& placement_;
  size_t states_ = 0;
  std::map<std::array<NodeId, 3>, int> operand_names_;
  std::map<Weights, std::shared_ptr<Matrix>> matrices_;
  std::map<int, std::vector<Matrix*>> factors_;
  std::vector<Weights> load_order_;
  std::vector<Pending> pending_;
  std::vector<Graph> host_graphs_;
};

// For make_step, from the other files of steps.
Step step_for(const op::Matmul& matmul, const Node& node, Builder& builder);
Step step_for(const op::Experts& experts, const Node& node, Builder& builder);
Step step_for(const op::Attention& attention, const Node& node, Builder& builder);
Step step_for(const op::LatentAttention& attention, const Node& node, Builder& builder);
Step step_for(const op::Convolution& convolution, const Node& node, Builder& builder);
Step step_for(const op::DeltaRule& rule, const Node& node, Builder& builder);
Step step_for(const op::Watch& watch, const Node& node, Builder& builder);
// For a node whose matrix is not on the device.
Step step_on_host(const Node& node, Builder& builder);

// Empty for op::Input, whose rows are read where they were uploaded.
Step make_step(const Node& node, Builder& builder);

}  // namespace tileq::cuda
