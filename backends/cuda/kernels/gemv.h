// One or two tokens, with dp4a. A block takes 16 rows, and its warps take turns at the tile
// columns, reading them straight from global memory: a lane has one slice of two rows.
#pragma once

#include "backends/cuda/kernels/codewords.h"
#include "backends/cuda/kernels/output.h"

namespace tileq::cuda::TILEQ_TARGET {

template <class L>
struct Gemv {
  using Arguments = MatmulArguments;
  static constexpr const char* kName = "gemv";
  static constexpr int kThreads = kGemvWarps * kWarpLanes;
  static constexpr int kBlocks = 2;

  using OwnUnpacker =
      std::conditional_t<L::layout().has_codewords(), CodewordUnpacker<L>, Unpacker<L>>;
  static constexpr int kPartialSumsAt = table_bytes(L::layout());
  static constexpr int kGroups = L::layout().slice_groups();
  static constexpr int kTileBytes = L::layout().tile_bytes();
  static constexpr int kRowPanelBytes = L::layout().row_panel_bytes();

  // Returns whether the record has outliers.
  static TILEQ_DEVICE bool add(const uint32_t (&quads)[2][8], const SliceScales<L>& scales,
                               const uint8_t* record, float (&sums)[2]) {
    const uint8_t* own = record + lane_column() * kSliceColumns;
    const Words<4> x[2] = {load<Words<4>>(own), load<Words<4>>(own + 16)};
    const auto x_scale = load<float>(record + kTileColumns + 4 * lane_column());
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      float slice_sum = 0;
      TILEQ_UNROLLED
      for (int group = 0; group < kGroups; ++group) {
        int product = 0;
        int total = 0;
        TILEQ_UNROLLED
        for (int q = group * 8 / kGroups; q < (group + 1) * 8 / kGroups; ++q) {
          product = dot4(quads[h][q], x[q / 4].at[q % 4], product);
          if (L::layout().has_minimums) total = dot4(kEachByte, x[q / 4].at[q % 4], total);
        }
        // A zero point can cancel nearly all of the product, so it comes off in integers.
        if (L::layout().has_zeros) product += static_cast<int>(scales.shifted[h][group]) * total;
        slice_sum = fmaf(static_cast<float>(product), scales.scale[h][group], slice_sum);
        if (L::layout().has_minimums && !L::layout().has_zeros) {
          slice_sum = fmaf(static_cast<float>(-total), scales.minimum[h][group], slice_sum);
        }
      }
      sums[h] = fmaf(slice_sum, x_scale, sums[h]);
    }
    return x_scale < 0;
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const Segment own = segment_of(a, block_y(), kGemvTokens);
    if (own.tokens == 0) return;
    const int first_row = block_x() * kTileRows;
    const int columns = a.matrix.tile_columns;
    const uint8_t* tiles =
        a.matrix.tiles + L::layout().tile_at(own.first_row + first_row, 0, columns);
    const auto prefetch_column = [&](int column) {
      if (column < columns && 128 * lane_index() < kTileBytes) {
        prefetch(tiles + int64_t{column} * kRowPanelBytes + 128 * lane_index());
      }
    };
    if constexpr (L::layout().has_book()) prefetch_column(warp_index());  // While the book comes.
    const OwnUnpacker unpacker(a.matrix);
    float sums[kGemvTokens][2] = {};
    TILEQ_ROLLED
    for (int column = warp_index(); column < columns; column += block_warps()) {
      const uint8_t* tile = tiles + int64_t{column} * kRowPanelBytes;
      prefetch_column(column + block_warps());
      const SliceScales<L> scales(tile, lane_column());
      uint32_t quads[2][8];
      unpacker.signed_slices(tile, scales, quads);
      TILEQ_UNROLLED
      for (int token = 0; token < kGemvTokens; ++token) {
        if (token > 0 && token >= own.tokens) break;
        const int at =
            (column * a.tokens + own.first_token + token) * record_bytes(Method::kDirect);
        if (add(quads, scales, a.records + at, sums[token])) {
          add(quads, scales, a.outliers + at, sums[token]);
        }
      }
    }

    // Shared memory takes [warp][token][row].
    uint8_t* partial = shared_memory() + kPartialSumsAt;
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kGemvTokens; ++i) {
      const float sum = sum_of_lanes(sums[i / 2][i % 2], kTileSlices);
      if (lane_column() == 0) store(partial + 4 * (32 * warp_index() + 8 * i + lane_row()), sum);
    }
    sync_block();
    // Reading it again is cheaper than the registers to keep it.
    const Segment again = segment_of(a, block_y(), kGemvTokens);
    const int token = thread_index() / kTileRows;
    const int row = first_row + thread_index() % kTileRows;
    if (token >= again.tokens || row >= a.matrix.rows) return;
    float sum = 0;
    for (int warp = 0; warp < block_warps(); ++warp) {
      sum += load<float>(partial + 4 * (32 * warp + thread_index()));
    }
    store(results_of(a, again.first_token + token) + row,
          RowFinish::of(a, again.first_row + row)(sum));
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
