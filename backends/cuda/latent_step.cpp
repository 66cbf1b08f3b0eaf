#include <numbers>

#include "backends/cuda/step.h"
#include "backends/latent_cache.h"

namespace tileq::cuda {
namespace {

static_assert(LatentCache::kSlotMultiple % kLatentPositions == 0);
static_assert(kMaxLatentSize >= tileq::kMaxHeadSize);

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
  const auto splits = static_cast<int>(
      std::clamp<int64_t>(enough_blocks(pass.device.info()) / blocks, 1,
                          std::min<int64_t>(kMostSplits, slots / kLatentPositions)));
  a.sums = {pass.out, pass.scratch, pass.rows * a.heads, a.record.latent_size, splits};
  a.stores = pass.longest_part == 1;
  const KernelTable& kernels = pass.device.kernels();
  if (!a.stores) pass.device.launch(kernels.store_latent, {{pass.rows}, kWarpLanes}, a);
  pass.device.launch(
      kernels.attend_to_latents,
      {{blocks, 1, splits}, kLatentWarps * kWarpLanes, LatentShared(a.record).bytes()}, a);
  if (splits > 1) pass.device.launch(kernels.merge_attention, plan_merge(a.sums), a.sums);
}

}  // namespace

Step step_for(const op::LatentAttention& attention, const Node& node, Builder& builder) {
  const std::array sources = {builder.source(node, 0), builder.source(node, 1),
                              builder.source(node, 2), builder.source(node, 3)};
  const LatentRecord sizes{sources[2].width, sources[3].width, false};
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
  return
      [index, sources, scale = attention.scale * std::numbers::log2e_v<float>](const Pass& pass) {
        const auto& cache = pass.state<DeviceLatentCache>(index);
        LatentArguments a{};
        a.queries = sources[0].vectors(pass);
        a.turned_queries = sources[1].vectors(pass);
        a.latents = sources[2].vectors(pass);
        a.turned_keys = sources[3].vectors(pass);
        a.cache = cache.memory_of(0);
        a.sequence_bytes = cache.sequence_bytes();
        a.record = cache.record();
        a.batch = pass.batch;
        a.heads = sources[0].width / sources[2].width;
        a.score_scale = scale;
        launch(pass, a, cache.slots());
      };
}

}  // namespace tileq::cuda
