#include "ggml/split_backend.h"

#include <algorithm>

#include "base/error.h"

namespace tileq {
namespace {

// A state that both parts read, so that each has a copy. It is saved once, as without a split.
class MirroredState final : public LayerState {
 public:
  MirroredState(std::shared_ptr<LayerState> first, std::shared_ptr<LayerState> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  int64_t bytes() const override { return first_->bytes() + second_->bytes(); }
  int64_t name() const override { return first_->name(); }
  int64_t earliest(int64_t length) const override { return first_->earliest(length); }
  int64_t saved_bytes(Extent extent) const override { return first_->saved_bytes(extent); }

  void copy(int64_t from, int64_t to, Extent extent) override {
    first_->copy(from, to, extent);
    second_->copy(from, to, extent);
  }
  void save(int64_t sequence, Extent extent, uint8_t* out) const override {
    first_->save(sequence, extent, out);
  }
  void load(int64_t sequence, Extent extent, const uint8_t* saved) override {
    first_->load(sequence, extent, saved);
    second_->load(sequence, extent, saved);
  }

 private:
  std::shared_ptr<LayerState> first_;
  std::shared_ptr<LayerState> second_;
};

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
    for (const auto& layer : rest_->layer_states()) {
      const auto twin = std::ranges::find(all, layer->name(), &LayerState::name);
      if (layer->name() == 0 || twin == all.end()) {
        all.push_back(layer);
      } else {
        *twin = std::make_shared<MirroredState>(*twin, layer);
      }
    }
    return all;
  }

  Memory memory() const override {
    const Memory a = first_->memory();
    const Memory b = rest_->memory();
    return {a.weights + b.weights, a.cache + b.cache, a.buffers + b.buffers};
  }

  std::string activity() const override {
    const std::string first = first_->activity();
    const std::string rest = rest_->activity();
    return concat(first, first.empty() || rest.empty() ? "" : "; then ", rest);
  }
  int64_t launches() const override { return first_->launches() + rest_->launches(); }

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

  std::unique_ptr<Gram> gram(int64_t width) const override { return rest_->gram(width); }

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
