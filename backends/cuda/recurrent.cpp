// The steps of a gated delta net.
#include "backends/cuda/step.h"
#include "backends/recurrent_state.h"

namespace tileq::cuda {
namespace {

class DeviceState final : public RecurrentState {
 public:
  DeviceState(std::shared_ptr<Device> device, int64_t count, const Limits& limits)
      : RecurrentState(count, limits), device_(std::move(device)) {}

  // Cleared, since padding that no kernel writes is saved too.
  void allocate() override {
    memory_ = device_->allocate(bytes());
    device_->clear(memory_.get(), bytes());
  }

  float* of(int64_t sequence) const {
    return reinterpret_cast<float*>(memory_.get()) + sequence * floats();
  }

  void copy(int64_t from, int64_t to, Extent extent) override {
    if (extent.length == 0) return;
    const auto turn = device_->take_turn();
    device_->copy(of(to), of(from), saved_bytes(extent));
  }
  void save(int64_t sequence, Extent extent, uint8_t* out) const override {
    if (extent.length == 0) return;
    const auto turn = device_->take_turn();
    device_->download(out, of(sequence), saved_bytes(extent));
    device_->finish();
  }
  void load(int64_t sequence, Extent extent, const uint8_t* saved) override {
    if (extent.length == 0) return;
    const auto turn = device_->take_turn();
    device_->upload(of(sequence), saved, saved_bytes(extent));
  }

 private:
  std::shared_ptr<Device> device_;
  Allocation memory_;
};

// The fewest tokens of one sequence that go in chunks. With exact precision none do, so that the
// bits do not depend on the batch.
int least_chunked(const DeltaHeads& heads, Precision precision) {
  const bool may_chunk = precision != Precision::kExact && heads.key_size <= DeltaChunks::kKeySize;
  return may_chunk ? DeltaChunks::kTokens : INT32_MAX;
}

void launch_delta_rule(const Pass& pass, const DeltaRuleArguments& a) {
  const KernelTable& kernels = pass.device.kernels();
  const DeltaHeads& heads = a.heads;
  const auto scan_grid = [&](int block_columns) {
    return Grid{pass.parts, heads.value_heads, ceil_div(heads.value_size, block_columns)};
  };
  // No part can be shorter than that.
  if (pass.rows - (pass.parts - 1) * pass.longest_part < a.least_chunked) {
    pass.device.launch(kernels.delta_rule(heads.key_size),
                       {scan_grid(kDeltaBlockColumns), kDeltaBlockColumns * kDeltaColumnLanes}, a);
  }
  if (pass.longest_part < a.least_chunked) return;
  pass.device.launch(kernels.prepare_delta_chunks,
                     {{pass.parts * a.chunks.of_longest_part, heads.key_heads},
                      DeltaChunks::kThreads,
                      DeltaChunks::kVectorBytes + DeltaChunks::kOverlapBytes},
                     a);
  pass.device.launch(
      kernels.scan_delta_chunks,
      {scan_grid(16 * DeltaChunks::kWarps), DeltaChunks::kThreads, 2 * DeltaChunks::kStageBytes},
      a);
}

}  // namespace

Step step_for(const op::Convolution& convolution, const Node& node, Builder& builder) {
  const auto history = static_cast<int>(convolution.weights->columns()) - 1;
  return [history, x = builder.source(node, 0), width = static_cast<int>(node.width),
          weights = builder.floats(convolution.by_tap()),
          state = builder.add_state<DeviceState>(history * node.width)](const Pass& pass) {
    const ConvolutionArguments a{.x = x.rows(pass),
                                 .weights = weights->as<float>(),
                                 .state = pass.state<DeviceState>(state).of(0),
                                 .batch = pass.batch,
                                 .out = pass.out,
                                 .width = width,
                                 .history = history,
                                 .keeps = pass.longest_part == 1};
    pass.device.launch(pass.device.kernels().convolve, plan_each_value(pass.rows, width), a);
    if (!a.keeps)
      pass.device.launch(pass.device.kernels().keep_history, plan_each_value(pass.parts, width), a);
  };
}

Step step_for(const op::DeltaRule& rule, const Node& node, Builder& builder) {
  const DeltaHeads heads = rule.heads;
  const size_t state =
      builder.add_state<DeviceState>(int64_t{heads.value_heads} * heads.matrix_floats());
  const int least = least_chunked(heads, builder.precision());
  builder.need([heads, least](Workspace& workspace) {
    const Limits& limits = workspace.limits;
    if (limits.batch < least) return;
    workspace.scratch_bytes =
        std::max(workspace.scratch_bytes,
                 DeltaChunks::bytes(heads, limits.batch, std::min(limits.batch, limits.sequences)));
  });
  return
      [heads, state, least, forgetting = builder.source(node, 1), writing = builder.source(node, 2),
       rates = builder.vector(rule.rates), bias = builder.vector(rule.bias)](const Pass& pass) {
        const auto chunks = static_cast<int>(ceil_div(pass.longest_part, DeltaChunks::kTokens));
        launch_delta_rule(pass, {.x = pass.in[0],
                                 .forgetting = forgetting.rows(pass),
                                 .writing = writing.rows(pass),
                                 .rates = rates->as<float>(),
                                 .bias = bias->as<float>(),
                                 .state = pass.state<DeviceState>(state).of(0),
                                 .batch = pass.batch,
                                 .out = pass.out,
                                 .heads = heads,
                                 .least_chunked = least,
                                 .chunks = {reinterpret_cast<uint8_t*>(pass.scratch), chunks}});
      };
}

}  // namespace tileq::cuda
