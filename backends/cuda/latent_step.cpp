#include "backends/cuda/latent_step.h"

#include <numbers>

#include "backends/latent_cache.h"

namespace tileq::cuda {
namespace {

static_assert(LatentCache::kSlotMultiple % kLatentPositions == 0);
static_assert(kMaxLatentSize >= tileq::kMaxHeadSize);

constexpr int64_t kMostSplits = 32;

class DeviceLatentCache final : public LatentCache {
 public:
  // Only measures it.
  DeviceLatentCache(std::shared_ptr<Device> device, const LatentShape& shape, const Limits& limits)
      : LatentCache(shape, limits), device_(std::move(device)) {}

  void allocate() override {
    memory_ = device_->allocate(bytes());
    device_->clear(memory_.get(), bytes());
  }
  uint8_t* memory_of(int64_t sequence) const { return memory_.get() + sequence * sequence_bytes(); }

  void copy(int64_t from, int64_t to, Extent extent) override {
    if (extent.length == 0) return;
    const auto turn = device_->take_turn();
    device_->copy(memory_of(to), memory_of(from), saved_bytes(extent));
  }
  void save(int64_t sequence, Extent extent, uint8_t* out) const override {
    if (extent.length == 0) return;
    const auto turn = device_->take_turn();
    device_->download(out, memory_of(sequence), saved_bytes(extent));
    device_->finish();
  }
  void load(int64_t sequence, Extent extent, const uint8_t* saved) override {
    if (extent.length == 0) return;
    const auto turn = device_->take_turn();
    device_->upload(memory_of(sequence), saved, saved_bytes(extent));
  }

 private:
  std::shared_ptr<Device> device_;
  Allocation memory_;
};

// Positions are split until there are this many blocks.
int64_t enough_blocks(const DeviceInfo& device) { return int64_t{2} * device.multiprocessors; }

void launch(const Pass& pass, LatentArguments a, int64_t slots) {
  const int64_t part_blocks = ceil_div(pass.longest_part * a.heads, kLatentQueries);
  const int64_t blocks = pass.parts * part_blocks;
  a.part_blocks = static_cast<int>(part_blocks);
  a.splits = static_cast<int>(std::clamp<int64_t>(enough_blocks(pass.device.info()) / blocks, 1,
                                                  std::min(kMostSplits, slots / kLatentPositions)));
  const KernelTable& kernels = pass.device.kernels();
  pass.device.launch(kernels.store_latent, {{pass.rows}, kWarpLanes}, a);
  pass.device.launch(
      kernels.attend_to_latents,
      {{blocks, 1, a.splits}, kLatentWarps * kWarpLanes, LatentShared(a.record).bytes()}, a);
  if (a.splits == 1) return;
  AttentionArguments merged{};
  merged.out = a.out;
  merged.workspace = a.workspace;
  merged.tokens = a.tokens;
  merged.heads = a.heads;
  merged.head_size = a.record.latent_size;
  merged.splits = a.splits;
  pass.device.launch(kernels.merge_attention,
                     plan_each_value(pass.rows * a.heads, merged.head_size), merged);
}

}  // namespace

Step step_for(const op::LatentAttention& attention, const Node& node, Builder& builder) {
  const LatentRecord sizes{builder.width(node.inputs[2]), builder.width(node.inputs[3]), false};
  builder.need([sizes](Workspace& workspace) {
    const DeviceInfo& device = workspace.device->info();
    if (LatentShared(sizes).bytes() > device.shared_bytes) {
      fail("a latent of ", sizes.latent_size, " with a turned key of ", sizes.turned_size,
           " does not fit the shared memory of ", device.name);
    }
    workspace.scratch_bytes =
        std::max(workspace.scratch_bytes,
                 enough_blocks(device) * kLatentQueries * (sizes.latent_size + 2) * 4);
  });
  const size_t index =
      builder.add_state<DeviceLatentCache>(LatentShape{sizes.latent_size, sizes.turned_size});
  return [index, heads = builder.width(node.inputs[0]) / sizes.latent_size,
          scale = attention.scale * std::numbers::log2e_v<float>](const Pass& pass) {
    const auto& cache = pass.state<DeviceLatentCache>(index);
    launch(pass,
           {.queries = pass.in[0],
            .turned_queries = pass.in[1],
            .latents = pass.in[2],
            .turned_keys = pass.in[3],
            .cache = cache.memory_of(0),
            .sequence_bytes = cache.sequence_bytes(),
            .record = cache.record(),
            .batch = pass.batch,
            .out = pass.out,
            .workspace = pass.scratch,
            .tokens = static_cast<int>(pass.rows),
            .heads = heads,
            .part_blocks = 0,
            .splits = 0,
            .score_scale = scale},
           cache.slots());
  };
}

Step step_for(const op::EveryExpert& every, const Node& node, Builder& builder) {
  return [route = builder.floats(every.route()),
          width = static_cast<int>(node.width)](const Pass& pass) {
    pass.device.launch(pass.device.kernels().copy, plan_each_value(pass.rows, width),
                       {route->as<float>(), pass.out, width, 0});
  };
}

}  // namespace tileq::cuda
