// The shapes here come from counting instructions and bytes. None has been timed on a GPU.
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
  const int room = device.shared_bytes - layout.book_bytes();
  while (2 * stage_bytes(split, layout, method) > room) {
    (split.depth_warps > 1 ? split.depth_warps : split.row_warps) /= 2;
  }
  split.stages = std::min(4, room / stage_bytes(split, layout, method));
}

// Partial sums cost memory traffic, so an even split of the patches is taken if it keeps nine
// multiprocessors in ten busy. One block adds up all the parts of a patch, so they must be few.
int most_parts(const WorkSplit& split) { return split.patch_tokens <= kFewTokens ? 16 : 4; }

int count_blocks(const WorkSplit& split, int multiprocessors) {
  const int64_t patches = split.patches;
  if (10 * patches >= 9 * round_up(patches, multiprocessors)) return split.patches;
  const int64_t even = multiprocessors / patches * patches;
  const int64_t wanted = 10 * even >= int64_t{9} * multiprocessors ? even : multiprocessors;
  const int64_t worthwhile = std::max(patches, patches * split.patch_steps / 2);
  return static_cast<int>(std::min({wanted, worthwhile, patches * most_parts(split)}));
}

// Into patches of up to `most` tokens, as equal as whole strides can be.
void cut_tokens(int64_t tokens, int most, int stride, WorkSplit& split) {
  split.patch_tokens = static_cast<int>(round_up(ceil_div(tokens, ceil_div(tokens, most)), stride));
  split.token_patches = ceil_div32(tokens, split.patch_tokens);
}

int64_t count_patches(const MatrixView& matrix, const WorkSplit& split) {
  return ceil_div(matrix.rows, split.patch_rows()) * split.token_patches;
}

void deal_steps(const MatrixView& matrix, int64_t tokens, const DeviceInfo& device,
                WorkSplit& split) {
  split.patch_steps = ceil_div32(matrix.tile_columns, split.depth_warps);
  if (count_patches(matrix, split) * split.patch_steps > INT32_MAX) {
    fail(tokens, " tokens at once are too many for a matrix of ", matrix.rows, " x ",
         matrix.columns);
  }
  split.patches = static_cast<int>(count_patches(matrix, split));
  split.deal(count_blocks(split, device.multiprocessors));
}

bool suits_gemv(const Layout& layout, const MatrixView& matrix, int64_t tokens, Method method,
                const DeviceInfo& device, const Choices& choices) {
  if (method != (layout.is_coded() ? Method::kDirect : Method::kFloat)) return false;
  const GemvShared shared{layout.book_bytes(), kGemvMostTiles, matrix.tile_columns,
                          layout.is_coded()};
  if (shared.record_at(tokens > 1 ? kGemvTokens : 1, 0) > device.shared_bytes) return false;
  // Without a kernel of its own, the direct method takes gemv for each two tokens.
  return tokens <= choices.thresholds_for(layout).gemv_tokens ||
         (layout.is_coded() && !layout.has_wide_direct_kernel());
}

int wgmma_stages(const Layout& layout, const DeviceInfo& device) {
  const WgmmaShared shared{layout.book_bytes(), layout.tile_bytes()};
  return std::min((device.shared_bytes - shared.stage_at(0)) / shared.stage_bytes(),
                  +WgmmaShared::kMostStages);
}

MatmulPlan plan_wgmma(const Layout& layout, const MatrixView& matrix, int64_t tokens, Method method,
                      const DeviceInfo& device, bool is_stack, bool is_on_trial) {
  WorkSplit split{};
  split.row_warps = kWgmmaRowPanels;
  split.depth_warps = 1;
  split.stages = wgmma_stages(layout, device);
  // Unpacking costs as much as 170 tokens do, so patches are wide unless that leaves too few.
  for (int most = kWgmmaMostTokens; most >= kWgmmaTokens; most /= 2) {
    cut_tokens(is_stack ? std::min<int64_t>(tokens + 8, most) : tokens, most, kWgmmaTokens, split);
    if (is_stack || is_on_trial ||
        count_patches(matrix, split) * most_parts(split) >= device.multiprocessors * 9 / 10)
      break;
  }
  deal_steps(matrix, tokens, device, split);
  if (is_on_trial) split.deal(std::min(split.blocks, 2));
  const WgmmaShared shared{layout.book_bytes(), layout.tile_bytes()};
  return {method,
          MatmulPlan::Kind::kWgmma,
          {{split.blocks}, kWgmmaThreads, shared.stage_at(split.stages)},
          split};
}

MatmulPlan plan_mma(const Layout& layout, const MatrixView& matrix, int64_t tokens, Method method,
                    const DeviceInfo& device) {
  if (method == Method::kDirect && !layout.has_wide_direct_kernel()) method = Method::kFloat;
  const bool few =
      tokens <= kFewTokens &&
      (method == Method::kDirect ? layout.has_narrow_direct_kernel() : method == Method::kFloat);
  const int most = few ? kFewTokens : most_tokens(method);
  WorkSplit split{};
  cut_tokens(tokens, most, token_stride(most), split);
  shape_patch(layout, matrix, method, device, split);
  deal_steps(matrix, tokens, device, split);

  const int handed_over = (split.depth_warps - 1) * split.patch_rows() * split.patch_tokens * 4;
  return {method,
          few ? MatmulPlan::Kind::kFew : MatmulPlan::Kind::kMany,
          {{split.blocks},
           split.row_warps * split.depth_warps * kWarpLanes,
           layout.book_bytes() +
               std::max(split.stages * stage_bytes(split, layout, method), handed_over)},
          split};
}

bool wants_wgmma(const Layout& layout, int64_t tokens, const Choices& choices) {
  return choices.paths.wgmma && tokens > choices.thresholds_for(layout).mma_tokens;
}

MatmulPlan plan_any(const Layout& layout, const MatrixView& matrix, int64_t tokens, Method method,
                    const DeviceInfo& device, const Choices& choices, bool is_stack) {
  if (suits_gemv(layout, matrix, tokens, method, device, choices))
    return {method, MatmulPlan::Kind::kGemv};
  if (method != Method::kDirect && wants_wgmma(layout, tokens, choices) &&
      wgmma_stages(layout, device) >= 2)
    return plan_wgmma(layout, matrix, tokens, method, device, is_stack, choices.is_on_trial);
  return plan_mma(layout, matrix, tokens, method, device);
}

}  // namespace

Method choose_method(const Layout& layout, const Choices& choices, int64_t tokens, bool sensitive) {
  const Thresholds& thresholds = choices.thresholds_for(layout);
  Method fast = Method::kDirect;
  if (tokens > kFewTokens) {
    if (thresholds.many_as_halves || wants_wgmma(layout, tokens, choices)) fast = Method::kFloat;
    if (layout.folds && !sensitive) fast = Method::kFolded;
  } else if (tokens > thresholds.gemv_tokens) {
    if (thresholds.few_as_halves || !layout.has_narrow_direct_kernel()) fast = Method::kFloat;
  }
  // Making fp16 takes a zero point off 8-bit codes for nothing. In int8 it is another mma.
  if (tokens > thresholds.gemv_tokens && layout.has_zeros && layout.has_minimums)
    fast = Method::kFloat;
  const Method wanted =
      choices.method.value_or(choices.precision == Precision::kExact ? Method::kFloat : fast);
  if (!layout.is_coded() || wanted == Method::kFloat) return Method::kFloat;
  if (wanted == Method::kFolded && layout.folds) return Method::kFolded;
  return tokens <= kFewTokens || layout.has_wide_direct_kernel() ? Method::kDirect : Method::kFloat;
}

int64_t MatmulPlan::workspace_bytes() const {
  if (kind == Kind::kGemv || !split.splits_patches()) return 0;
  return int64_t{sizeof(float)} * 2 * split.blocks * split.patch_tokens * split.patch_rows();
}

MatmulPlan plan_matmul(const Layout& layout, const MatrixView& matrix, int64_t tokens,
                       Method method, const DeviceInfo& device, const Choices& choices) {
  return plan_any(layout, matrix, tokens, method, device, choices, false);
}

Launch plan_gemv(GemvArguments& a, int parts, int blocks) {
  const int block_tokens = a.x.routes != nullptr ? 1 : std::min(a.tokens, kGemvTokens);
  const int height = ceil_div32(a.tokens, block_tokens);
  const auto deal = [&] {
    int width = 0;
    for (GemvArguments::Part& part : std::span(a.parts, parts)) {
      part.first_block = width;
      width += kRowPanelTiles * ceil_div32(part.matrix.rows, int64_t{a.tiles} * kRowPanelHeight);
    }
    return width;
  };
  a.tiles = 1;
  while (a.tiles < kGemvMostTiles && deal() > std::max(blocks / height, kRowPanelTiles * parts))
    ++a.tiles;

  const int columns = a.parts[0].matrix.tile_columns;
  Launch launch{{deal(), height},
                std::min(kGemvWarps, ceil_div32(int64_t{a.tiles} * columns, 2)) * kWarpLanes};
  for (const GemvArguments::Part& part : std::span(a.parts, parts)) {
    const GemvShared shared{part.matrix.book_bytes, a.tiles, columns,
                            part.matrix.energies != nullptr};
    launch.shared_bytes = std::max(launch.shared_bytes, shared.record_at(block_tokens, 0));
  }
  return launch;
}

MatmulPlan plan_experts(const Layout& layout, const MatrixView& matrix, const Routing& routing,
                        Method method, const DeviceInfo& device, const Choices& choices) {
  constexpr int64_t kMostHeight = 65535;  // Of a grid.
  MatmulPlan plan =
      plan_any(layout, matrix, routing.expected_tokens(), method, device, choices, true);
  if (plan.kind == MatmulPlan::Kind::kGemv && routing.pairs() <= kMostHeight) return plan;
  if (plan.kind == MatmulPlan::Kind::kGemv)
    plan = plan_mma(layout, matrix, routing.expected_tokens(), method, device);
  const int64_t busy = std::min<int64_t>(routing.experts, routing.pairs());
  const int64_t segments = busy + (routing.pairs() - busy) / plan.segment_tokens();
  WorkSplit& split = plan.split;
  const int64_t patches = segments * ceil_div(matrix.rows, split.patch_rows());
  if (std::max(routing.pairs(), patches * split.patch_steps) > INT32_MAX / 2) {
    fail(routing.tokens, " tokens at once are too many for experts of ", matrix.rows, " x ",
         matrix.columns);
  }
  plan.most_segments = split.token_patches = static_cast<int>(segments);
  split.patches = static_cast<int>(patches);
  split.deal(split.patches);
  plan.launch.grid.x = patches;
  return plan;
}

Launch plan_each_value(int64_t rows, int64_t width) {
  return {{rows, ceil_div(width, kPieceColumns)}, kPieceThreads};
}

Launch plan_dequantize(const MatrixView& matrix) {
  return {{ceil_div(matrix.rows, kTileRows), ceil_div(matrix.tile_columns, kDequantizeWarps)},
          kDequantizeWarps * kWarpLanes,
          matrix.book_bytes};
}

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

Launch plan_merge(const SplitSums& sums) {
  return {{sums.heads}, ceil_div32(sums.size, int64_t{4} * kWarpLanes) * kWarpLanes};
}

int64_t attention_workspace_bytes(const AttentionArguments& shape, int64_t tokens,
                                  const DeviceInfo& device) {
  // A launch that is split has at most two blocks for each multiprocessor.
  const int64_t queries = std::min(kMostSplits * tokens * shape.heads,
                                   int64_t{2} * device.multiprocessors * 16 * kAttentionWarps);
  return queries * (shape.head_size + 2) * 4;
}

}  // namespace tileq::cuda
