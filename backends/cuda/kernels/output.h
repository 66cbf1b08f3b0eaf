#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// The tokens of one of the patches, with a length of `patch_tokens`, that they are cut into.
TILEQ_DEVICE Segment segment_of(const MatmulArguments& a, int index, int patch_tokens) {
  if (a.segments != nullptr) return load<Segment>(a.segments + index);
  return {0, index * patch_tokens, std::min(patch_tokens, a.tokens - index * patch_tokens)};
}

TILEQ_DEVICE float* results_of(const MatmulArguments& a, int token) {
  return a.out +
         int64_t{a.pairs == nullptr ? token : load<int32_t>(a.pairs + token)} * a.matrix.rows;
}

// What turns a row's complete sums into results.
struct RowFinish {
  float scale = 1;
  float bias = 0;

  // A stack has no bias, and its rows are counted straight through.
  static TILEQ_DEVICE RowFinish of(const MatmulArguments& a, int row) {
    return {a.matrix.row_scales == nullptr ? 1 : load<float>(a.matrix.row_scales + row),
            a.bias == nullptr ? 0 : load<float>(a.bias + row)};
  }
  TILEQ_DEVICE float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// The second half of stream-k. Block (x, y) takes eight tokens of patch x, and adds what other
// blocks left, in the order of their columns.
struct AddPartialSums {
  using Arguments = MatmulArguments;
  static constexpr const char* kName = "add partial sums";
  static constexpr int kThreads = kTileKernelWarps * kRowPanelHeight;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    const WorkSplit& split = a.split;
    const int patch = block_x();
    const int first = split.owner(patch * split.patch_steps);
    const int last = split.owner((patch + 1) * split.patch_steps - 1);
    const int row = split.first_row(patch) + thread_index();
    if (first == last || row >= a.matrix.rows) return;
    const int first_place = 8 * block_y();
    const int first_token = split.first_token(patch) + first_place;
    float sums[8] = {};
    for (int block = first; block <= last; ++block) {
      const float* own = a.workspace + split.slot_at(block, patch) +
                         first_place * split.patch_rows() + thread_index();
      TILEQ_UNROLLED
      for (int i = 0; i < 8; ++i) {
        if (first_token + i < a.tokens) sums[i] += load<float>(own + i * split.patch_rows());
      }
    }
    const RowFinish finish = RowFinish::of(a, row);
    TILEQ_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const int64_t token = first_token + i;
      if (token < a.tokens) store(a.out + token * a.matrix.rows + row, finish(sums[i]));
    }
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
