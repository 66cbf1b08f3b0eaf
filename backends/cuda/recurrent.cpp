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

}  // namespace

Step step_for(const op::Convolution& convolution, const Node& node, Builder& builder) {
  const auto history = static_cast<int>(convolution.weights->columns()) - 1;
  return [history, width = static_cast<int>(node.width),
          weights = builder.floats(convolution.by_tap()),
          state = builder.add_state<DeviceState>(history * node.width)](const Pass& pass) {
    const ConvolutionArguments a{.x = pass.in[0],
                                 .weights = weights->as<float>(),
                                 .state = pass.state<DeviceState>(state).of(0),
                                 .batch = pass.batch,
                                 .out = pass.out,
                                 .width = width,
                                 .history = history};
    pass.device.launch(pass.device.kernels().convolve, plan_each_value(pass.rows, width), a);
    pass.device.launch(pass.device.kernels().keep_history, plan_each_value(pass.parts, width), a);
  };
}

Step step_for(const op::DeltaRule& rule, const Node& /*node*/, Builder& builder) {
  const DeltaHeads heads = rule.heads;
  const size_t state =
      builder.add_state<DeviceState>(int64_t{heads.value_heads} * heads.matrix_floats());
  return [heads, state, rates = builder.vector(rule.rates),
          bias = builder.vector(rule.bias)](const Pass& pass) {
    const Grid grid{pass.parts, heads.value_heads, ceil_div(heads.value_size, kDeltaBlockColumns)};
    pass.device.launch(pass.device.kernels().delta_rule(heads.key_size),
                       {grid, kDeltaBlockColumns * kDeltaColumnLanes},
                       {pass.in[0], pass.in[1], pass.in[2], rates->as<float>(), bias->as<float>(),
                        pass.state<DeviceState>(state).of(0), pass.batch, pass.out, heads});
  };
}

}  // namespace tileq::cuda
