#include "backends/cpu/backend.h"

#include "backends/cpu/step.h"
#include "base/error.h"
#include "ggml/fusion.h"
#include "ggml/memory_plan.h"

namespace tileq::cpu {
namespace {

class CpuProgram final : public Program {
 public:
  CpuProgram(const Graph& graph, const Limits& limits, const Options& options)
      : check_(graph, limits), team_(options.threads), scratch_(options.threads * kScratchBytes) {
    const std::vector<Node> nodes =
        fuse(graph, {.gated_gelu = true, .finished_matmul = true, .gated_matmuls = true});
    plan_ = plan_memory(nodes, limits);
    arena_ = Buffer(plan_.bytes);
    Builder builder{nodes, limits, options, kernels_for(options.isa)};
    for (const Node& node : nodes) {
      Step step = std::visit([&](const auto& op) { return make_step(op, node, builder); }, node.op);
      stages_.push_back({std::move(step), node.inputs, node.width, node.outputs_only});
    }
    common_ = Buffer(builder.common_bytes);
    room_bytes_ = builder.room_bytes;
    rooms_ = Buffer(checked_product(options.threads, room_bytes_));
    memory_ = builder.memory;
    memory_.buffers = arena_.size() + scratch_.size() + rooms_.size() + common_.size();
  }

  std::span<const float> run(const Batch& batch) override {
    check_(batch);
    team_.run([&](Team::Worker& worker) {
      Thread thread{worker, scratch_.data() + worker.index() * kScratchBytes,
                    rooms_.data() + worker.index() * room_bytes_, common_.data()};
      for (size_t id = 0; id < stages_.size(); ++id) {
        const Stage& stage = stages_[id];
        Pass pass{thread, batch, stage.rows(batch), {}, place(id)};
        if (!stage.step || pass.rows == 0) continue;
        for (size_t i = 0; i < stage.inputs.size(); ++i) {
          pass.in[i] = result(stage.inputs[i], batch);
        }
        stage.step(pass);
      }
    });
    const Stage& last = stages_.back();
    return {result(stages_.size() - 1, batch), static_cast<size_t>(last.rows(batch) * last.width)};
  }

  Memory memory() const override { return memory_; }

 private:
  struct Stage {
    Step step;
    std::vector<NodeId> inputs;
    int64_t width;
    bool outputs_only;

    int64_t rows(const Batch& batch) const { return outputs_only ? batch.outputs : batch.count; }
  };

  float* place(size_t id) const { return arena_.data<float>() + plan_.offsets[id] / sizeof(float); }
  const float* result(size_t id, const Batch& batch) const {
    return stages_[id].step ? place(id) : batch.rows.data();
  }

  BatchCheck check_;
  MemoryPlan plan_;
  Team team_;
  Buffer arena_;
  Buffer scratch_;
  Buffer rooms_;
  int64_t room_bytes_ = 0;
  Buffer common_;
  std::vector<Stage> stages_;
  Memory memory_;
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

  std::unique_ptr<Program> compile(const Graph& graph, const Limits& limits) const override {
    return std::make_unique<CpuProgram>(graph, limits, options_);
  }

 private:
  Options options_;
};

}  // namespace

std::shared_ptr<const Matrix> Builder::matrix(const Tensor& tensor) {
  std::shared_ptr<const Matrix>& held = matrices[&tensor];
  if (!held) {
    held = std::make_shared<const Matrix>(tensor, options.isa, options.threads, options.repack);
    memory.weights += held->bytes();
  }
  return held;
}

std::vector<float> Builder::vector(const Tensor* tensor) {
  std::vector<float> values = finite_vector(tensor);
  memory.weights += std::ssize(values) * int64_t{sizeof(float)};
  return values;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (!can_run(options.isa)) fail("this CPU cannot run ", isa_name(options.isa));
  check_threads(options.threads);
  return std::make_unique<CpuBackend>(options);
}

}  // namespace tileq::cpu
