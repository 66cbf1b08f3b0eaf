// The thresholds here come from counting instructions and bytes. None has been timed on a GPU.
#include "backends/cuda/plan.h"

#include <bit>

#include "base/arithmetic.h"

namespace tileq::cuda {
namespace {

int ceil_div32(int64_t value, int64_t step) { return static_cast<int>(ceil_div(value, step)); }
int power_of_two_above(int value) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(value)));
}

int stage_bytes(const WorkSplit& split, const Layout& layout, Method method) {
  return split.depth_warps * split.column_bytes(layout.row_panel_bytes(), method);
}

// Row panels share the activations that a block fetches, so more tokens call for more row panels.
// So does a tall matrix, since a block that changes patches has to refill its pipeline.
void shape_patch(const Layout& layout, const MatrixView& matrix, Method method,
                 const DeviceInfo& device, WorkSplit& split) {
  const int row_panels = ceil_div32(matrix.rows, kRowPanelHeight);
  const int for_tokens = split.patch_tokens <= kFewTokens ? split.patch_tokens / 8
                         : split.patch_tokens <= 64 && split.token_patches == 1 ? 4
                                                                                : kTileKernelWarps;
  const int for_rows = ceil_div32(row_panels, device.multiprocessors);
  split.row_warps =
      power_of_two_above(std::min({std::max(for_tokens, for_rows), row_panels, kTileKernelWarps}));
  split.depth_warps = std::min(kTileKernelWarps / split.row_warps, matrix.tile_columns);
  const int room = device.shared_bytes - table_bytes(layout);
  while (2 * stage_bytes(split, layout, method) > room) {
    (split.depth_warps > 1 ? split.depth_warps : split.row_warps) /= 2;
  }
  split.stages = std::min(4, room / stage_bytes(split, layout, method));
}

// Partial sums cost memory traffic and a launch, so an even split of the patches is taken if it
// keeps nine multiprocessors in ten busy.
int count_blocks(const WorkSplit& split, int multiprocessors) {
  const int64_t patches = split.patches;
  if (10 * patches >= 9 * round_up(patches, multiprocessors)) return split.patches;
  const int64_t even = multiprocessors / patches * patches;
  const int64_t wanted = 10 * even >= int64_t{9} * multiprocessors ? even : multiprocessors;
  const int64_t worthwhile = std::max(patches, patches * split.patch_steps / 2);
  return static_cast<int>(std::min(wanted, worthwhile));
}

}  // namespace

Method choose_method(const Layout& layout, const Choices& choices, int64_t tokens, bool sensitive) {
  Method fast = tokens > kFewTokens && !sensitive ? Method::kFolded : Method::kDirect;
  if (tokens > kGemvTokens && tokens <= kFewTokens && !layout.has_narrow_direct_kernel())
    fast = Method::kFloat;
  // Making fp16 takes a zero point off 8-bit codes for nothing. In int8 it is another mma.
  if (tokens > kGemvTokens && layout.has_zeros && layout.has_minimums) fast = Method::kFloat;
  const Method wanted =
      choices.method.value_or(choices.precision == Precision::kExact ? Method::kFloat : fast);
  if (!layout.is_coded() || wanted == Method::kFloat) return Method::kFloat;
  if (wanted == Method::kFolded && layout.folds) return Method::kFolded;
  return tokens <= kFewTokens || layout.has_wide_direct_kernel() ? Method::kDirect : Method::kFloat;
}

int64_t MatmulPlan::workspace_bytes() const {
  if (!needs_second_pass()) return 0;
  return int64_t{sizeof(float)} * 2 * split.blocks * split.patch_tokens * split.patch_rows();
}

MatmulPlan plan_matmul(const Layout& layout, const MatrixView& matrix, int64_t tokens,
                       Method method, const DeviceInfo& device) {
  // Without a kernel of its own, the direct method takes gemv for each two tokens.
  if (method == Method::kDirect && (tokens <= kGemvTokens || !layout.has_wide_direct_kernel())) {
    // Two tiles or more for each warp, and no more warps than fill the device twice over.
    const int blocks = ceil_div32(matrix.rows, kTileRows);
    const int filling = ceil_div32(int64_t{4} * kGemvWarps * device.multiprocessors, blocks);
    const int warps =
        std::min({kGemvWarps, power_of_two_above(filling), ceil_div32(matrix.tile_columns, 2)});
    return {method,
            MatmulPlan::Kind::kGemv,
            {{blocks, ceil_div(tokens, kGemvTokens)},
             warps * kWarpLanes,
             table_bytes(layout) + warps * kGemvTokens * kTileRows * 4}};
  }

  const bool few =
      tokens <= kFewTokens &&
      (method == Method::kDirect ? layout.has_narrow_direct_kernel() : method == Method::kFloat);
  const int most = few ? kFewTokens : most_tokens(method);
  WorkSplit split{};
  split.patch_tokens =
      static_cast<int>(round_up(ceil_div(tokens, ceil_div(tokens, most)), token_stride(most)));
  split.token_patches = ceil_div32(tokens, split.patch_tokens);
  shape_patch(layout, matrix, method, device, split);
  split.patch_steps = ceil_div32(matrix.tile_columns, split.depth_warps);
  const int64_t patches = ceil_div(matrix.rows, split.patch_rows()) * split.token_patches;
  if (patches * split.patch_steps > INT32_MAX) {
    fail(tokens, " tokens at once are too many for a matrix of ", matrix.rows, " x ",
         matrix.columns);
  }
  split.patches = static_cast<int>(patches);
  split.deal(count_blocks(split, device.multiprocessors));

  const int handed_over = (split.depth_warps - 1) * split.patch_rows() * split.patch_tokens * 4;
  return {method,
          few ? MatmulPlan::Kind::kFew : MatmulPlan::Kind::kMany,
          {{split.blocks},
           split.row_warps * split.depth_warps * kWarpLanes,
           table_bytes(layout) +
               std::max(split.stages * stage_bytes(split, layout, method), handed_over)},
          split};
}

MatmulPlan plan_experts(const Layout& layout, const MatrixView& matrix, const Routing& routing,
                        Method method, const DeviceInfo& device) {
  constexpr int64_t kMostSegments = 65535;  // The height of a grid.
  MatmulPlan plan = plan_matmul(layout, matrix, routing.expected_tokens(), method, device);
  const int64_t busy = std::min<int64_t>(routing.experts, routing.pairs());
  const int64_t segments = busy + (routing.pairs() - busy) / plan.segment_tokens();
  WorkSplit& split = plan.split;
  const bool is_gemv = plan.kind == MatmulPlan::Kind::kGemv;
  const int64_t patches = is_gemv ? 0 : segments * ceil_div(matrix.rows, split.patch_rows());
  const int64_t records_bytes = routing.pairs() * matrix.tile_columns * record_bytes(method);
  if (segments > kMostSegments ||
      (is_gemv ? records_bytes : patches * split.patch_steps) > INT32_MAX) {
    fail(routing.tokens, " tokens at once are too many for experts of ", matrix.rows, " x ",
         matrix.columns);
  }
  plan.most_segments = static_cast<int>(segments);
  if (is_gemv) {
    plan.launch.grid.y = segments;
    return plan;
  }
  split.token_patches = plan.most_segments;
  split.patches = static_cast<int>(patches);
  split.deal(split.patches);
  plan.launch.grid.x = patches;
  return plan;
}

Launch plan_each_value(int64_t rows, int64_t width) {
  return {{rows, ceil_div(width, kPieceColumns)}, kPieceThreads};
}

Launch plan_dequantize(const MatrixView& matrix) {
  return {{ceil_div(matrix.rows, kTileRows), ceil_div(matrix.tile_columns, kQuantizeWarps)},
          kQuantizeWarps * kWarpLanes,
          std::max(kTableBytes, matrix.book_bytes)};
}

constexpr int64_t kMostSplits = 32;

AttentionPlan plan_attention(const AttentionArguments& shape, int64_t parts, int64_t longest_part,
                             const DeviceInfo& device) {
  const int64_t queries = longest_part * (shape.heads / shape.key_heads);
  const int most = kAttentionWarps / warps_to_a_tile(shape.padded_size);
  int tiles = static_cast<int>(std::min<int64_t>(most, ceil_div(queries, 16)));
  while (attention_shared_bytes(shape.padded_size, tiles) > device.shared_bytes) --tiles;
  const int64_t blocks = parts * ceil_div(queries, int64_t{16} * tiles);
  const int64_t splits =
      std::clamp<int64_t>(int64_t{2} * device.multiprocessors / (blocks * shape.key_heads), 1,
                          std::min<int64_t>(kMostSplits, shape.cache.slots / kAttentionPositions));
  return {tiles,
          {{blocks, shape.key_heads, splits},
           kAttentionWarps * kWarpLanes,
           attention_shared_bytes(shape.padded_size, tiles)}};
}

int64_t attention_workspace_bytes(const AttentionArguments& shape, int64_t tokens,
                                  const DeviceInfo& device) {
  // A launch that is split has at most two blocks for each multiprocessor.
  const int64_t queries = std::min(kMostSplits * tokens * shape.heads,
                                   int64_t{2} * device.multiprocessors * 16 * kAttentionWarps);
  return queries * (shape.head_size + 2) * 4;
}

}  // namespace tileq::cuda
