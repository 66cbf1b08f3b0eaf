#include "backends/cpu/backend.h"

#include "backends/cpu/gram.h"
#include "backends/cpu/step.h"
#include "base/error.h"
#include "ggml/fusion.h"

namespace tileq::cpu {

// What programs share. The steps hold the weights.
struct LoadedGraph {
  LoadedGraph(const Graph& graph, const Options& chosen)
      : LoadedGraph(fuse(graph, {.gated_gelu = true,
                                 .finished_matmul = true,
                                 .gated_matmuls = true,
                                 .latent_heads = true}),
                    chosen) {}

  LoadedGraph(std::span<const Node> nodes, Options chosen)
      : outline(nodes), options(std::move(chosen)) {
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
  Options options;
  std::vector<Step> steps;
  Needs needs;
  std::vector<MakeState> states;
  int64_t weight_bytes;
};

namespace {

// Working memory that is enough for any one of some graphs.
struct Buffers {
  Buffers(std::span<const std::shared_ptr<const LoadedGraph>> graphs, const Limits& limits) {
    const auto grow = [](Buffer& buffer, int64_t bytes) {
      if (bytes > buffer.size()) buffer = Buffer(bytes);
    };
    for (const auto& graph : graphs) {
      const Needs& needs = graph->needs;
      grow(arena, plan_memory(graph->outline, limits).bytes);
      grow(scratch, graph->options.threads * kScratchBytes);
      grow(rooms, checked_product(graph->options.threads, needs.room_bytes));
      grow(common,
           std::max({checked_product(limits.batch, needs.token_bytes),
                     checked_product(limits.context, needs.position_bytes), needs.common_bytes}));
    }
  }

  int64_t bytes() const { return arena.size() + scratch.size() + rooms.size() + common.size(); }

  Buffer arena;
  Buffer scratch;
  Buffer rooms;
  Buffer common;
};

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const std::shared_ptr<const LoadedGraph>& graph, const Limits& limits)
      : CpuExecutor(graph, limits, std::make_shared<Buffers>(std::span(&graph, 1), limits)) {}

  CpuExecutor(std::shared_ptr<const LoadedGraph> graph, const Limits& limits,
              std::shared_ptr<const Buffers> buffers)
      : graph_(std::move(graph)),
        schedule_(graph_->outline, limits),
        team_(graph_->options),
        buffers_(std::move(buffers)),
        sorting_memory_(Sorting::bytes(graph_->needs.experts, most_pairs(limits))),
        sorting_(sorting_memory_.data(), graph_->needs.experts, most_pairs(limits)) {
    schedule_.use_arena(buffers_->arena.data<float>());
    for (const MakeState& make : graph_->states) states_.push_back(make(limits));
  }

  std::span<const float> run(const CheckedBatch& batch) override {
    for (size_t i = 0; i < batch.inputs.size(); ++i)
      schedule_.point_to_input(i, batch.inputs[i].data());
    team_.run([&](Team::Worker& worker) {
      Thread thread{worker, buffers_->scratch.data() + worker.index() * kScratchBytes,
                    buffers_->rooms.data() + worker.index() * graph_->needs.room_bytes,
                    buffers_->common.data(), sorting_};
      schedule_.for_each_node(batch.count(), batch.outputs(), [&](size_t id, const NodeRows& rows) {
        graph_->steps[id]({rows, thread, batch, states_});
      });
    });
    return schedule_.result(batch.count(), batch.outputs());
  }

  std::unique_ptr<Executor> share(const Limits& limits) const override {
    return std::make_unique<CpuExecutor>(graph_, limits);
  }

  int64_t barriers() const { return team_.barriers(); }
  LayerStates layer_states() const override { return states_; }

  Memory memory() const override {
    Memory memory{.weights = graph_->weight_bytes, .buffers = buffers_->bytes()};
    for (const auto& state : states_) memory.cache += state->bytes();
    return memory;
  }

 private:
  int64_t most_pairs(const Limits& limits) const {
    return limits.batch * graph_->needs.experts_used;
  }

  std::shared_ptr<const LoadedGraph> graph_;
  Schedule schedule_;
  Team team_;
  std::shared_ptr<const Buffers> buffers_;
  Buffer sorting_memory_;
  Sorting sorting_;
  LayerStates states_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(Options options) : options_(std::move(options)) {}

  std::string description() const override {
    return concat(cpu_name(), ", ", isa_name(options_.isa), " kernels, ", options_.threads,
                  options_.threads == 1 ? " thread, " : " threads, ",
                  options_.precision == Precision::kExact ? "exact" : "fast", " precision",
                  options_.repack ? "" : ", mapped files used in place", numa_text());
  }

  std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const override {
    return std::make_unique<CpuExecutor>(std::make_shared<const LoadedGraph>(graph, options_),
                                         limits);
  }

  std::unique_ptr<Gram> gram(int64_t width) const override {
    return std::make_unique<GramMatrix>(width, options_.isa, options_.precision);
  }

 private:
  std::string numa_text() const {
    const int nodes = options_.shares().nodes;
    return options_.numa ? concat(", bound to ", nodes, nodes == 1 ? " NUMA node" : " NUMA nodes")
                         : "";
  }

  Options options_;
};

}  // namespace

std::shared_ptr<const Matrix> Builder::matrix(const Tensor& tensor) {
  std::shared_ptr<const Matrix>& held = matrices[&tensor];
  if (!held) {
    held = std::make_shared<const Matrix>(tensor, options);
    weight_bytes += held->bytes();
  }
  return held;
}

std::vector<float> Builder::vector(const Tensor* tensor) {
  std::vector<float> values = finite_vector(tensor);
  weight_bytes += std::ssize(values) * int64_t{sizeof(float)};
  return values;
}

int64_t barriers_of(const Executor& executor) {
  return dynamic_cast<const CpuExecutor&>(executor).barriers();
}

void GraphSet::add(const Graph& graph, const Options& options) {
  graphs_.push_back(std::make_shared<const LoadedGraph>(graph, options));
}

std::vector<std::unique_ptr<Executor>> GraphSet::start(const Limits& limits) const {
  const auto buffers = std::make_shared<const Buffers>(graphs_, limits);
  std::vector<std::unique_ptr<Executor>> executors;
  for (const auto& graph : graphs_)
    executors.push_back(std::make_unique<CpuExecutor>(graph, limits, buffers));
  return executors;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (!can_run(options.isa)) fail("this CPU cannot run ", isa_name(options.isa));
  check_threads(options.threads);
  return std::make_unique<CpuBackend>(options);
}

}  // namespace tileq::cpu
