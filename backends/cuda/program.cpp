#include "backends/cuda/program.h"

#include "backends/cuda/step.h"
#include "base/arithmetic.h"
#include "ggml/memory_plan.h"

namespace tileq::cuda {
namespace {

constexpr int64_t kMaxWidth = 1 << 24;

class CudaProgram final : public Program {
 public:
  CudaProgram(std::shared_ptr<Device> device, const Graph& graph, const Limits& limits,
              const Choices& choices, int threads)
      : device_(std::move(device)),
        check_(graph, limits),
        plan_(plan_memory(graph, limits)),
        multiplier_(*device_, choices) {
    Builder builder(*device_, multiplier_, graph, limits);
    int64_t input_bytes = 0;
    for (const Node& node : graph.nodes()) {
      if (node.width > kMaxWidth)
        fail("a row of ", node.width, " is above CUDA's limit of ", kMaxWidth);
      stages_.push_back({make_step(node, builder), node.inputs, node.width, node.outputs_only});
      if (!stages_.back().step) input_bytes = node_bytes(node, limits);
    }
    input_ = builder.buffer(input_bytes);
    state_ = builder.buffer((1 + limits.batch) * int64_t{sizeof(int32_t)});
    arena_ = builder.buffer(plan_.bytes);
    memory_ = builder.load(threads);
    host_state_.resize(1 + limits.batch);
    results_ = device_->allocate_on_host(node_bytes(graph.nodes().back(), limits));
    // A recording cannot stop for the host.
    const auto watches = [](const Node& node) {
      return std::holds_alternative<op::Watch>(node.op);
    };
    if (std::ranges::none_of(graph.nodes(), watches)) {
      replay_token_ = device_->record([&] { launch_all(1, 1); });
    }
  }

  std::span<const float> run(const Batch& batch) override {
    check_(batch);
    host_state_[0] = static_cast<int32_t>(batch.position);
    const auto tokens = batch.tokens.first(std::min<size_t>(batch.tokens.size(), batch.count));
    std::copy(tokens.begin(), tokens.end(), host_state_.begin() + 1);
    device_->upload(state_->as<int32_t>(), host_state_.data(), 4 * (1 + batch.count));
    if (!batch.rows.empty()) {
      device_->upload(input_->as<float>(), batch.rows.data(), 4 * std::ssize(batch.rows));
    }

    const Stage& last = stages_.back();
    const int64_t rows = last.outputs_only ? batch.outputs : batch.count;
    const bool replays = replay_token_ && batch.count == 1 && rows == 1;
    std::swap(launch_counts_, device_->launch_counts());
    if (replays) {
      replay_token_();
    } else {
      launch_all(batch.count, batch.outputs);
    }
    std::swap(launch_counts_, device_->launch_counts());
    ++runs_;
    replays_ += replays ? 1 : 0;

    if (rows > 0)
      device_->download(results_.get(), result(stages_.size() - 1), 4 * rows * last.width);
    device_->finish();
    return {reinterpret_cast<const float*>(results_.get()), static_cast<size_t>(rows * last.width)};
  }

  Memory memory() const override { return memory_; }

  std::string activity() const override {
    int64_t total = 0;
    std::string list;
    for (const auto& [name, count] : launch_counts_) {
      if (count == 0) continue;
      total += count;
      list += concat(list.empty() ? "" : ", ", name, ' ', count);
    }
    return concat(total, " kernel launches in ", runs_, " runs, of which ", replays_,
                  " replayed a CUDA graph: ", list);
  }

 private:
  struct Stage {
    Step step;
    std::vector<NodeId> inputs;
    int64_t width;
    bool outputs_only;
  };

  float* result(size_t id) const {
    if (!stages_[id].step) return input_->as<float>();
    return arena_->as<float>() + plan_.offsets[id] / sizeof(float);
  }

  void launch_all(int64_t count, int64_t outputs) {
    Quantized quantized;
    for (size_t id = 0; id < stages_.size(); ++id) {
      const Stage& stage = stages_[id];
      Pass pass{*device_,  multiplier_,
                quantized, state_->as<int32_t>(),
                count,     stage.outputs_only ? outputs : count,
                {},        result(id)};
      if (!stage.step || pass.rows == 0) continue;
      for (size_t i = 0; i < stage.inputs.size(); ++i) pass.in[i] = result(stage.inputs[i]);
      stage.step(pass);
    }
  }

  std::shared_ptr<Device> device_;
  BatchCheck check_;
  MemoryPlan plan_;
  Multiplier multiplier_;
  std::vector<Stage> stages_;
  std::shared_ptr<const Reservation> input_;
  std::shared_ptr<const Reservation> state_;
  std::shared_ptr<const Reservation> arena_;
  std::vector<int32_t> host_state_;
  Allocation results_;
  std::function<void()> replay_token_;
  Memory memory_;
  LaunchCounts launch_counts_;
  int64_t runs_ = 0;
  int64_t replays_ = 0;
};

}  // namespace

std::unique_ptr<Program> compile(std::shared_ptr<Device> device, const Graph& graph,
                                 const Limits& limits, const Choices& choices, int threads) {
  return std::make_unique<CudaProgram>(std::move(device), graph, limits, choices, threads);
}

}  // namespace tileq::cuda
