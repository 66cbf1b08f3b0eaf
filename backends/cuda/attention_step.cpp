#include <cmath>
#include <numbers>

#include "backends/cuda/device_cache.h"
#include "backends/cuda/step.h"
#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

// The arguments that are the same in every run.
AttentionArguments shape_of(const op::Attention& attention, std::span<const Source, 3> sources) {
  static_assert(kMaxHeadSize >= tileq::kMaxHeadSize);
  AttentionArguments shape{};
  shape.head_size = static_cast<int>(attention.head_size);
  shape.heads = sources[0].width / shape.head_size;
  shape.key_heads = sources[1].width / shape.head_size;
  shape.padded_size = padded_head_size(shape.head_size);
  const double scale = attention.scale != 0 ? attention.scale : 1 / std::sqrt(shape.head_size);
  shape.score_scale = static_cast<float>(std::numbers::log2e * scale);
  shape.soft_cap = std::numbers::log2e_v<float> * std::min(attention.soft_cap, 1e30F);  // Finite.
  shape.chunked = attention.chunked;
  shape.temperature = attention.temperature;
  return shape;
}

}  // namespace

Step step_for(const op::Attention& attention, const Node& node, Builder& builder) {
  const std::array sources = {builder.source(node, 0), builder.source(node, 1),
                              builder.source(node, 2)};
  const AttentionArguments shape = shape_of(attention, sources);
  std::vector<float> sinks = finite_vector(attention.sinks);
  for (float& sink : sinks) sink *= std::numbers::log2e_v<float>;
  builder.need([shape](Workspace& workspace) {
    workspace.scratch_bytes = std::max(
        workspace.scratch_bytes,
        attention_workspace_bytes(shape, workspace.limits.batch, workspace.device->info()));
    // A launch that is split has no more blocks in each split.
    workspace.counters =
        std::max<int64_t>(workspace.counters, workspace.device->info().multiprocessors);
  });
  const NamedStates::Use cache = builder.named_states.use(attention.cache_name, [&] {
    return builder.add_state<DeviceCache>(
        CacheShape{shape.key_heads, shape.head_size, attention.window, attention.cache_name});
  });
  return [shape, sources, sinks = builder.floats(sinks), cache](const Pass& pass) {
    AttentionArguments a = shape;
    a.queries = sources[0].vectors(pass);
    a.keys = sources[1].vectors(pass);
    a.values = sources[2].vectors(pass);
    a.cache = pass.state<DeviceCache>(cache.index).view();
    a.sinks = sinks->as<float>();
    a.batch = pass.batch;
    const AttentionPlan plan = plan_attention(a, pass.parts, pass.longest_part, pass.device.info());
    a.part_blocks = static_cast<int>(plan.launch.grid.x / pass.parts);
    a.query_tiles = plan.query_tiles;
    const auto splits = static_cast<int>(plan.launch.grid.z);
    a.sums = {pass.out, pass.scratch, pass.rows * a.heads, a.head_size, splits};
    a.stores = cache.is_first && pass.longest_part == 1;
    // One block would be slow to merge more queries than that.
    if (splits > 1 && pass.longest_part * a.heads <= int64_t{16} * a.key_heads)
      a.counters = pass.counters;
    const KernelTable& kernels = pass.device.kernels();
    if (cache.is_first && !a.stores) {
      pass.device.launch(
          kernels.store_in_cache(a.padded_size),
          {{pass.rows, ceil_div(a.key_heads, kStoreWarps)}, kStoreWarps * kWarpLanes}, a);
    }
    pass.device.launch(kernels.attend(a.padded_size), plan.launch, a);
    if (splits > 1 && a.counters == nullptr)
      pass.device.launch(kernels.merge_attention, plan_merge(a.sums), a.sums);
  };
}

}  // namespace tileq::cuda
