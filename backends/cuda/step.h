// A step is a node of the graph, ready to be launched.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>

#include "backends/cuda/multiplier.h"
#include "ggml/backend.h"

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

// One node in one run. Nothing here depends on the batch's position or tokens.
struct Pass {
  Device& device;
  Multiplier& multiplier;
  Quantized& quantized;
  RunState state;
  int64_t batch_rows;
  int64_t rows;  // At least 1.
  std::array<const float*, 3> in;
  float* out;
};

using Step = std::function<void(const Pass&)>;

// Device memory that a step has asked for. It exists once the program has loaded.
struct Reservation {
  int64_t bytes = 0;
  Allocation memory{};

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(memory.get());
  }
};

// What steps are built from. It adds up all that they need before anything is allocated, so that a
// model that does not fit is refused at once.
class Builder {
 public:
  Builder(Device& device, Multiplier& multiplier, const Graph& graph, const Limits& limits)
      : device_(device), multiplier_(multiplier), graph_(graph), limits_(limits) {}

  const DeviceInfo& device() const { return device_.info(); }
  const Limits& limits() const { return limits_; }
  int width(NodeId id) const { return static_cast<int>(graph_.width(id)); }
  int64_t most_rows(const Node& node) const {
    return node.outputs_only ? limits_.outputs : limits_.batch;
  }
  Multiplier& multiplier() { return multiplier_; }

  std::shared_ptr<const Matrix> matrix(const Tensor& tensor);
  // The same, for one that multiplies `input`.
  std::shared_ptr<const Matrix> factor(const Tensor& tensor, NodeId input);
  // Null memory for no values, or for a null tensor.
  std::shared_ptr<const Reservation> constants(std::span<const std::byte> bytes);
  std::shared_ptr<const Reservation> floats(const std::vector<float>& values);
  std::shared_ptr<const Reservation> vector(const Tensor* tensor);
  std::shared_ptr<const Reservation> zeroed_cache(int64_t bytes);
  std::shared_ptr<const Reservation> buffer(int64_t bytes);
  // One for all steps, as large as any has asked.
  std::shared_ptr<const Reservation> scratch(int64_t bytes);

  Program::Memory load(int threads);

 private:
  struct Pending {
    std::shared_ptr<Reservation> reservation;
    int64_t Program::Memory::*account;
    std::vector<std::byte> values{};
  };

  std::shared_ptr<Reservation> reserve(int64_t bytes, int64_t Program::Memory::*account);

  Device& device_;
  Multiplier& multiplier_;
  const Graph& graph_;
  Limits limits_;
  std::map<const Tensor*, std::shared_ptr<Matrix>> matrices_;
  std::map<NodeId, std::vector<Matrix*>> factors_;
  std::vector<const Tensor*> load_order_;
  std::deque<Pending> pending_;
  std::shared_ptr<Reservation> scratch_;
};

// Empty for op::Input, whose rows are read where they were uploaded.
Step make_step(const Node& node, Builder& builder);

}  // namespace tileq::cuda
