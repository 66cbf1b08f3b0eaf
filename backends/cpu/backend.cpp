#include "backends/cpu/backend.h"

#include "backends/cpu/step.h"
#include "base/error.h"
#include "ggml/fusion.h"

namespace tileq::cpu {
namespace {

constexpr Fusions kFusions = {
    .gated_gelu = true, .finished_matmul = true, .gated_matmuls = true, .latent_heads = true};

// What programs share. The steps hold the weights.
struct LoadedGraph {
  LoadedGraph(std::span<const Node> nodes, const Options& options)
      : outline(nodes), threads(options.threads) {
    Builder builder{nodes, options, kernels_for(options.isa)};
    for (const Node& node : nodes) {
      steps.push_back(
          std::visit([&](const auto& op) { return make_step(op, node, builder); }, node.op));
    }
    needs = builder.needs;
    states = std::move(builder.states);
    weight_bytes = builder.weight_bytes;
  }

  Outline outline;
  int threads;
  std::vector<Step> steps;
  Needs needs;
  std::vector<MakeState> states;
  int64_t weight_bytes;
};

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(std::shared_ptr<const LoadedGraph> graph, const Limits& limits)
      : graph_(std::move(graph)),
        schedule_(graph_->outline, limits),
        team_(graph_->threads),
        arena_(schedule_.arena_bytes()),
        scratch_(graph_->threads * kScratchBytes),
        rooms_(checked_product(graph_->threads, graph_->needs.room_bytes)),
        common_(std::max(checked_product(limits.batch, graph_->needs.token_bytes),
                         graph_->needs.common_bytes)),
        sorting_(graph_->needs, limits) {
    schedule_.use_arena(arena_.data<float>());
    for (const MakeState& make : graph_->states) states_.push_back(make(limits));
  }

  std::span<const float> run(const CheckedBatch& batch) override {
    for (size_t i = 0; i < batch.inputs.size(); ++i)
      schedule_.point_to_input(i, batch.inputs[i].data());
    team_.run([&](Team::Worker& worker) {
      Thread thread{worker, scratch_.data() + worker.index() * kScratchBytes,
                    rooms_.data() + worker.index() * graph_->needs.room_bytes, common_.data(),
                    sorting_};
      schedule_.for_each_node(batch.count(), batch.outputs(), [&](size_t id, const NodeRows& rows) {
        graph_->steps[id]({rows, thread, batch, states_});
      });
    });
    return schedule_.result(batch.count(), batch.outputs());
  }

  std::unique_ptr<Executor> share(const Limits& limits) const override {
    return std::make_unique<CpuExecutor>(graph_, limits);
  }

  LayerStates layer_states() const override { return states_; }

  Memory memory() const override {
    Memory memory{.weights = graph_->weight_bytes,
                  .buffers = arena_.size() + scratch_.size() + rooms_.size() + common_.size()};
    for (const auto& state : states_) memory.cache += state->bytes();
    return memory;
  }

 private:
  std::shared_ptr<const LoadedGraph> graph_;
  Schedule schedule_;
  Team team_;
  Buffer arena_;
  Buffer scratch_;
  Buffer rooms_;
  Buffer common_;
  Sorting sorting_;
  LayerStates states_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Options& options) : options_(options) {}

  std::string description() const override {
    return concat(cpu_name(), ", ", isa_name(options_.isa), " kernels, ", options_.threads,
                  options_.threads == 1 ? " thread, " : " threads, ",
                  options_.precision == Precision::kExact ? "exact" : "fast", " precision",
                  options_.repack ? "" : ", mapped files used in place");
  }

  std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const override {
    return std::make_unique<CpuExecutor>(
        std::make_shared<const LoadedGraph>(fuse(graph, kFusions), options_), limits);
  }

 private:
  Options options_;
};

}  // namespace

std::shared_ptr<const Matrix> Builder::matrix(const Tensor& tensor) {
  std::shared_ptr<const Matrix>& held = matrices[&tensor];
  if (!held) {
    held = std::make_shared<const Matrix>(tensor, options.isa, options.threads, options.repack);
    weight_bytes += held->bytes();
  }
  return held;
}

std::vector<float> Builder::vector(const Tensor* tensor) {
  std::vector<float> values = finite_vector(tensor);
  weight_bytes += std::ssize(values) * int64_t{sizeof(float)};
  return values;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (!can_run(options.isa)) fail("this CPU cannot run ", isa_name(options.isa));
  check_threads(options.threads);
  return std::make_unique<CpuBackend>(options);
}

}  // namespace tileq::cpu
