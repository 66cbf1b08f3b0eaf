#include "ggml/split_backend.h"

#include "base/error.h"

namespace tileq {
namespace {

class SplitExecutor final : public Executor {
 public:
  SplitExecutor(std::unique_ptr<Executor> first, std::unique_ptr<Executor> rest)
      : first_(std::move(first)), rest_(std::move(rest)) {}

  std::span<const float> run(const CheckedBatch& batch) override {
    const std::span<const float> rows = first_->run(batch);
    CheckedBatch onward = batch;
    onward.inputs = {&rows, 1};
    return rest_->run(onward);
  }

  std::unique_ptr<Executor> share(const Limits& limits) const override {
    return std::make_unique<SplitExecutor>(first_->share(limits), rest_->share(limits));
  }

  LayerStates layer_states() const override {
    LayerStates all = first_->layer_states();
    for (const auto& layer : rest_->layer_states()) all.push_back(layer);
    return all;
  }

  Memory memory() const override {
    const Memory a = first_->memory();
    const Memory b = rest_->memory();
    return {a.weights + b.weights, a.cache + b.cache, a.buffers + b.buffers};
  }

  std::string activity() const override { return first_->activity() + rest_->activity(); }

 private:
  std::unique_ptr<Executor> first_;
  std::unique_ptr<Executor> rest_;
};

class SplitBackend final : public Backend {
 public:
  SplitBackend(std::unique_ptr<Backend> first, int64_t layers, std::unique_ptr<Backend> rest)
      : first_(std::move(first)), layers_(layers), rest_(std::move(rest)) {}

  std::string description() const override {
    return concat(first_->description(), "; from layer ", layers_, ", ", rest_->description());
  }

  std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const override {
    if (layers_ < 1 || layers_ >= graph.layers()) {
      fail("a graph of ", graph.layers(), " layers cannot be split after ", layers_);
    }
    const auto [before, after] = graph.split_before(layers_);
    // This part goes to the device, which is the likelier to lack the memory.
    auto rest = rest_->load(after, limits);
    return std::make_unique<SplitExecutor>(first_->load(before, limits), std::move(rest));
  }

 private:
  std::unique_ptr<Backend> first_;
  int64_t layers_;
  std::unique_ptr<Backend> rest_;
};

}  // namespace

std::unique_ptr<Backend> split_backend(std::unique_ptr<Backend> first, int64_t layers,
                                       std::unique_ptr<Backend> rest) {
  return std::make_unique<SplitBackend>(std::move(first), layers, std::move(rest));
}

}  // namespace tileq
