#include "ggml/split_backend.h"

#include "base/error.h"

namespace tileq {
namespace {

class SplitProgram final : public Program {
 public:
  SplitProgram(std::unique_ptr<Program> first, std::unique_ptr<Program> rest)
      : first_(std::move(first)), rest_(std::move(rest)) {}

  std::span<const float> run(const Batch& batch) override {
    Batch onward = batch;
    onward.rows = first_->run(batch);
    return rest_->run(onward);
  }

  Memory memory() const override {
    const Memory a = first_->memory();
    const Memory b = rest_->memory();
    return {a.weights + b.weights, a.cache + b.cache, a.buffers + b.buffers};
  }

  std::string activity() const override { return first_->activity() + rest_->activity(); }

 private:
  std::unique_ptr<Program> first_;
  std::unique_ptr<Program> rest_;
};

class SplitBackend final : public Backend {
 public:
  SplitBackend(std::unique_ptr<Backend> first, int64_t layers, std::unique_ptr<Backend> rest)
      : first_(std::move(first)), layers_(layers), rest_(std::move(rest)) {}

  std::string description() const override {
    return concat(first_->description(), "; from layer ", layers_, ", ", rest_->description());
  }

  std::unique_ptr<Program> compile(const Graph& graph, const Limits& limits) const override {
    if (layers_ < 1 || layers_ >= graph.layers()) {
      fail("a graph of ", graph.layers(), " layers cannot be split after ", layers_);
    }
    const auto [before, after] = graph.split_before(layers_);
    // This part goes to the device, which is the likelier to lack the memory.
    auto rest = rest_->compile(after, limits);
    return std::make_unique<SplitProgram>(first_->compile(before, limits), std::move(rest));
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
