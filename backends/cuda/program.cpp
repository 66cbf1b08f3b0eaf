#include "backends/cuda/program.h"

#include <numeric>

#include "backends/cuda/errors.h"
#include "backends/cuda/step.h"
#include "base/arithmetic.h"
#include "ggml/fusion.h"
#include "ggml/schedule.h"

namespace tileq::cuda {
namespace {

constexpr int64_t kMaxWidth = 1 << 24;

// What programs share. The steps hold the weights.
struct LoadedGraph {
  std::shared_ptr<Device> device;
  Choices choices;
  Outline outline;
  std::vector<Step> steps{};
  std::vector<Need> needs{};
  int64_t weight_bytes = 0;
  bool stops_for_host = false;
  cpu::GraphSet on_host{};
};

// A batch goes to the device in one piece: its parts, and then a list for each pointer of
// BatchView. Their places depend only on the counts, so one recording serves every single token.
class BatchUpload {
 public:
  explicit BatchUpload(const Limits& limits)
      : words_(kPartWords * std::min(limits.batch, limits.sequences) + kLists * limits.batch) {}

  int64_t bytes() const { return 4 * std::ssize(words_); }
  void allocate(Device& device) { memory_ = device.allocate(bytes()); }

  BatchView view(int64_t tokens, int64_t parts) const {
    const int32_t* lists = reinterpret_cast<const int32_t*>(memory_.get()) + kPartWords * parts;
    return {reinterpret_cast<const PartView*>(memory_.get()),
            lists,
            lists + tokens,
            lists + 2 * tokens,
            lists + 3 * tokens,
            lists + 4 * tokens};
  }

  void send(const CheckedBatch& batch, Device& device) {
    auto to = words_.begin();
    for (const SequencePart& part : batch.parts)
      to = std::ranges::copy(std::array{part.sequence, part.position, part.first, part.count}, to)
               .out;
    for (const auto list :
         {batch.tokens, batch.sequences, batch.positions, batch.output_tokens, batch.order}) {
      to = std::fill_n(std::ranges::copy(list, to).out, batch.count() - std::ssize(list), 0);
    }
    device.upload(memory_.get(), words_.data(), 4 * (to - words_.begin()));
  }

 private:
  static constexpr int64_t kPartWords = sizeof(PartView) / 4;
  static constexpr int64_t kLists = 5;

  std::vector<int32_t> words_;
  Allocation memory_;
};

class CudaExecutor final : public Executor {
 public:
  // Takes its own memory, unless that and the weights that are still to be loaded do not fit.
  CudaExecutor(std::shared_ptr<const LoadedGraph> graph, const Limits& limits,
               std::span<const int64_t> weight_sizes)
      : graph_(std::move(graph)),
        device_(*graph_->device),
        schedule_(graph_->outline, limits),
        multiplier_(device_, graph_->choices),
        batch_(limits) {
    Workspace workspace{limits, graph_->device, multiplier_, states_};
    for (const Need& need : graph_->needs) need(workspace);
    add_up_memory(weight_sizes, workspace.scratch_bytes + 4 * workspace.counters);

    multiplier_.allocate();
    batch_.allocate(device_);
    for (const auto& state : states_) state->allocate();
    if (workspace.scratch_bytes > 0) scratch_ = device_.allocate(workspace.scratch_bytes);
    if (workspace.counters > 0) {
      counters_ = device_.allocate(4 * workspace.counters);
      device_.clear(counters_.get(), 4 * workspace.counters);
    }
    if (workspace.host_bytes > 0) host_.rows = device_.allocate_on_host(workspace.host_bytes);
    arena_ = device_.allocate(schedule_.arena_bytes());
    schedule_.use_arena(reinterpret_cast<float*>(arena_.get()));
    results_ = device_.allocate_on_host(node_bytes(graph_->outline.nodes.back(), limits));
  }

  // Once the weights are loaded.
  void start(Limits limits) {
    limits.batch = std::max(limits.batch, limits.outputs);
    host_.executors = graph_->on_host.start(limits);
    for (const auto& executor : host_.executors) memory_.weights += executor->memory().weights;
    device_.finish();
    if (graph_->choices.paths.graphs && !graph_->stops_for_host)
      replay_token_ = device_.record([&] { launch_all(1, 1, 1, 1); });
  }

  std::span<const float> run(const CheckedBatch& batch) override {
    const auto turn = device_.take_turn();
    host_.batch = &batch;
    batch_.send(batch, device_);
    for (size_t i = 0; i < batch.inputs.size(); ++i) {
      device_.upload(schedule_.input_place(i), batch.inputs[i].data(),
                     4 * std::ssize(batch.inputs[i]));
    }

    const std::span<const float> result = schedule_.result(batch.count(), batch.outputs());
    const bool replays = replay_token_ && batch.count() == 1 && !result.empty();
    std::swap(launch_counts_, device_.launch_counts());
    if (replays) {
      replay_token_();
    } else {
      launch_all(batch.count(), batch.outputs(), std::ssize(batch.parts),
                 std::ranges::max(batch.parts, {}, &SequencePart::count).count);
    }
    std::swap(launch_counts_, device_.launch_counts());
    ++runs_;
    replays_ += replays ? 1 : 0;

    if (!result.empty()) device_.download(results_.get(), result.data(), 4 * std::ssize(result));
    device_.finish();
    return {reinterpret_cast<const float*>(results_.get()), result.size()};
  }

  std::unique_ptr<Executor> share(const Limits& limits) const override {
    const auto turn = device_.take_turn();
    auto other = std::make_unique<CudaExecutor>(graph_, limits, std::span<const int64_t>());
    other->start(limits);
    return other;
  }

  LayerStates layer_states() const override { return states_; }
  Memory memory() const override { return memory_; }

  int64_t launches() const override {
    int64_t total = 0;
    for (const auto& [name, count] : launch_counts_) total += count;
    return total;
  }

  std::string activity() const override {
    std::string list;
    for (const auto& [name, count] : launch_counts_) {
      if (count == 0) continue;
      list += concat(list.empty() ? "" : ", ", name, ' ', count);
    }
    return concat(launches(), " kernel launches in ", runs_, " runs, of which ", replays_,
                  " replayed a CUDA graph: ", list);
  }

 private:
  void add_up_memory(std::span<const int64_t> weight_sizes, int64_t scratch_bytes) {
    int64_t total = device_.info().reserved_bytes;
    const auto count = [&](int64_t& account, int64_t bytes) {
      account += bytes;
      total += device_.info().taken_by(bytes);
    };
    for (const int64_t bytes : weight_sizes) count(memory_.weights, bytes);
    for (const auto& state : states_) count(memory_.cache, state->bytes());
    for (const int64_t bytes :
         {multiplier_.bytes(), batch_.bytes(), scratch_bytes, schedule_.arena_bytes()}) {
      count(memory_.buffers, bytes);
    }
    if (const int64_t free = device_.free_bytes(); total > free) {
      const auto mebibytes = [](int64_t bytes) { return concat(ceil_div(bytes, 1 << 20), " MiB"); };
      throw OutOfMemory(concat(
          "this needs ", mebibytes(total), " on the GPU (weights ", mebibytes(memory_.weights),
          ", KV cache ", mebibytes(memory_.cache), ", buffers ", mebibytes(memory_.buffers),
          "), but ", device_.info().name, " has ", free >> 20,
          " MiB free; use fewer layers or experts on it, a shorter context or a smaller batch"));
    }
    memory_.weights = graph_->weight_bytes;
  }

  void launch_all(int64_t tokens, int64_t outputs, int64_t parts, int64_t longest_part) {
    multiplier_.forget();
    device_.overlap_launches(graph_->choices.paths.dependent_launch);
    const BatchView batch = batch_.view(tokens, parts);
    schedule_.for_each_node(tokens, outputs, [&](size_t id, const NodeRows& rows) {
      graph_->steps[id]({rows, device_, multiplier_, batch, parts, longest_part, states_,
                         reinterpret_cast<float*>(scratch_.get()),
                         reinterpret_cast<int32_t*>(counters_.get()), host_});
    });
  }

  std::shared_ptr<const LoadedGraph> graph_;
  Device& device_;
  Schedule schedule_;
  Multiplier multiplier_;
  BatchUpload batch_;
  LayerStates states_;
  Allocation scratch_;
  Allocation counters_;
  Host host_;
  Allocation arena_;
  Allocation results_;
  std::function<void()> replay_token_;
  Memory memory_;
  LaunchCounts launch_counts_;
  int64_t runs_ = 0;
  int64_t replays_ = 0;
};

}  // namespace

std::unique_ptr<Executor> load(const std::shared_ptr<Device>& device, const Graph& graph,
                               const Limits& limits, const Choices& choices,
                               const Placement& placement) {
  for (const Node& node : graph.nodes()) {
    if (node.width > kMaxWidth)
      fail("a row of ", node.width, " is above CUDA's limit of ", kMaxWidth);
  }
  const std::vector<Node> nodes = fuse(graph, {.gated_gelu = true,
                                               .gated_matmuls = true,
                                               .gated_halves = true,
                                               .sums = true,
                                               .gated_norm = true,
                                               .siblings = true,
                                               .preludes = true,
                                               .place = [&](const Tensor& matrix) {
                                                 return static_cast<int>(placement.of(&matrix));
                                               }});
  const auto loaded = std::make_shared<LoadedGraph>(LoadedGraph{device, choices, Outline(nodes)});
  Builder builder(nodes, limits, choices.precision, placement);
  for (const Node& node : nodes) loaded->steps.push_back(make_step(node, builder));
  loaded->needs = std::move(builder.needs);
  loaded->stops_for_host = builder.stops_for_host;
  const std::vector<int64_t> sizes = builder.weight_sizes();
  loaded->weight_bytes = std::reduce(sizes.begin(), sizes.end());
  auto executor = std::make_unique<CudaExecutor>(loaded, limits, sizes);
  loaded->on_host = builder.load(*device);
  executor->start(limits);
  return executor;
}

std::unique_ptr<Program> compile(const std::shared_ptr<Device>& device, const Graph& graph,
                                 const Limits& limits, const Choices& choices,
                                 const Placement& placement) {
  return std::make_unique<Program>(graph, limits,
                                   [&] { return load(device, graph, limits, choices, placement); });
}

}  // namespace tileq::cuda
