// A step is a node of the graph, ready to be launched. It holds weights and nothing that a run
// changes, so programs share it.
#pragma once

#include <functional>
#include <map>

#include "backends/cuda/multiplier.h"
#include "ggml/schedule.h"
#include "ggml/state.h"

namespace tileq::cuda {

// What the multiplier's records hold, so that matrices with the same input quantize it once.
struct Quantized {
  NodeId node = -1;
  Method method = Method::kFloat;
  // For experts.
  NodeId route = -1;
  int rows = 0;
  int segment_tokens = 0;
  int sharing = 0;

  bool operator==(const Quantized&) const = default;
};

// One node in one run. Nothing here depends on the batch's ids, sequences or positions.
struct Pass : NodeRows {
  Device& device;
  Multiplier& multiplier;
  Quantized& quantized;
  BatchView batch;
  int64_t parts;
  int64_t longest_part;
  const LayerStates& states;
  float* scratch;  // Of Workspace::scratch_bytes.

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

// What steps are built from. It only measures their weights until load(), so that a model that does
// not fit is refused at once.
class Builder {
 public:
  Builder(std::span<const Node> nodes, std::vector<Need>& needs, Precision precision)
      : nodes_(nodes), needs_(needs), precision_(precision) {}

  Precision precision() const { return precision_; }
  int width(NodeId id) const { return static_cast<int>(nodes_[id].width); }
  void need(Need need) { needs_.push_back(std::move(need)); }
  // Each program gets a T of its own, which only measures itself until LayerState::allocate.
  template <class T, class StateShape>
  size_t add_state(const StateShape& shape) {
    need([shape](Workspace& workspace) {
      workspace.states.push_back(std::make_shared<T>(workspace.device, shape, workspace.limits));
    });
    return states_++;
  }

  NamedStates named_states;

  std::shared_ptr<const Matrix> matrix(const Tensor& tensor);
  // The same, for one that multiplies `input`.
  std::shared_ptr<const Matrix> factor(const Tensor& tensor, NodeId input);
  std::shared_ptr<const Constants> constants(std::span<const std::byte> bytes);
  std::shared_ptr<const Constants> floats(const std::vector<float>& values);
  // `tensor` may be null.
  std::shared_ptr<const Constants> vector(const Tensor* tensor);

  // Of each allocation that load() makes.
  std::vector<int64_t> weight_sizes() const;
  void load(Device& device, int threads);

 private:
  struct Pending {
    std::shared_ptr<Constants> constants;
    std::vector<std::byte> values;
  };

  std::span<const Node> nodes_;
  std::vector<Need>& needs_;
  Precision precision_;
  size_t states_ = 0;
  std::map<const Tensor*, std::shared_ptr<Matrix>> matrices_;
  std::map<NodeId, std::vector<Matrix*>> factors_;
  std::vector<const Tensor*> load_order_;
  std::vector<Pending> pending_;
};

// For make_step, from recurrent.cpp.
Step step_for(const op::Convolution& convolution, const Node& node, Builder& builder);
Step step_for(const op::DeltaRule& rule, const Node& node, Builder& builder);

// Empty for op::Input, whose rows are read where they were uploaded.
Step make_step(const Node& node, Builder& builder);

}  // namespace tileq::cuda
