// A product holds one tile column of a warp's row panel in registers, unpacked as the A operands of
// mma instructions, and adds its part to the sums of eight tokens at a time. The compiler starts
// all mma between two branches early, so registers limit how many tokens, kSweep, may lie between
// them.
#pragma once

#include "backends/cuda/kernels/operands.h"
#include "backends/cuda/kernels/records.h"

namespace tileq::cuda::TILEQ_TARGET {

using RowPanelSums = float[kRowPanelTiles][4];

TILEQ_DEVICE float scaled_sum(uint32_t biased, float scale) {
  return fmaf(as_float(biased), scale, -kSumBias * scale);
}

// Of the first of the lane's two tokens, or the second.
TILEQ_DEVICE const uint8_t* scales_of_token(const uint8_t* records, Method method, int which) {
  return records + (2 * lane_column() + which) * record_bytes(method) + record_values_bytes(method);
}

// Weights stay exact, and each group of 16 or 32 is an mma of its own.
template <int kGroups, bool kMinimums>
class DirectProduct {
 public:
  static constexpr Method kMethod = Method::kDirect;
  static constexpr const char* kName = "direct";
  static constexpr int kSweep = kGroups > 1 || kMinimums ? 8 : 16;
  static constexpr bool serves(const Layout& layout) {
    return layout.has_wide_direct_kernel() && layout.slice_groups() == kGroups &&
           layout.has_minimums == kMinimums;
  }

  template <class L>
  TILEQ_DEVICE void unpack(const Tile<L>& tile, int index) {
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      const SliceScales<L> scales(tile.bytes, slice);
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        const Words<2> quads =
            tile.unpacker.octet(tile.bytes, lane_row() + 8 * h, slice, lane_column());
        TILEQ_UNROLLED
        for (int half = 0; half < 2; ++half) {
          const int group = half % kGroups;
          values_[index][slice].at[2 * half + h] =
              Unpacker<L>::to_signed(quads.at[half], scales.shifted[h][group]);
          scales_[index][slice][group][h] = scales.scale[h][group];
          minimums_[index][slice][group][h] = scales.minimum[h][group];
        }
      }
    }
  }

  template <bool kInSharedMemory>
  TILEQ_DEVICE void add(const uint8_t* records, RowPanelSums& sums) const {
    const Words<4> x_scales[2] = {load<Words<4>>(scales_of_token(records, kMethod, 0)),
                                  load<Words<4>>(scales_of_token(records, kMethod, 1))};
    TILEQ_UNROLLED
    for (int pair = 0; pair < kTileSlices; pair += 2) {
      const Words<4> x = two_slices<kInSharedMemory>(records + pair * kSliceColumns);
      TILEQ_UNROLLED
      for (int i = 0; i < 2; ++i) {
        const float x_scale[2] = {as_float(x_scales[0].at[pair + i]),
                                  as_float(x_scales[1].at[pair + i])};
        add_slice(pair + i, {{x.at[2 * i], x.at[2 * i + 1]}}, x_scale, sums);
      }
    }
  }

 private:
  template <bool kInSharedMemory>
  static TILEQ_DEVICE Words<4> two_slices(const uint8_t* values) {
    constexpr int kPitch = record_bytes(kMethod);
    if constexpr (kInSharedMemory) {
      return load_matrices(values + lane_index() % 8 * kPitch + lane_index() / 8 * 16);
    } else {
      const uint8_t* own = values + lane_row() * kPitch + 4 * lane_column();
      return {{load<uint32_t>(own), load<uint32_t>(own + 16), load<uint32_t>(own + 32),
               load<uint32_t>(own + 48)}};
    }
  }

  static TILEQ_DEVICE void group_sums(Words<4> a, Words<2> x, int group, const float (&x_scale)[2],
                                      float (&out)[4]) {
    uint32_t sums[4] = {kSumBiasBits, kSumBiasBits, kSumBiasBits, kSumBiasBits};
    if constexpr (kGroups == 1) {
      mma_int8_k32(a, x, sums);
    } else {
      mma_int8_k16({{a.at[2 * group], a.at[2 * group + 1]}}, x.at[group], sums);
    }
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i) out[i] = scaled_sum(sums[i], x_scale[i % 2]);
  }

  TILEQ_DEVICE void add_slice(int slice, Words<2> x, const float (&x_scale)[2],
                              RowPanelSums& sums) const {
    TILEQ_UNROLLED
    for (int group = 0; group < kGroups; ++group) {
      // Minimums multiply the sum of the activations, which a row of ones yields.
      float totals[4] = {};
      if constexpr (kMinimums) {
        group_sums({{kEachByte, kEachByte, kEachByte, kEachByte}}, x, group, x_scale, totals);
      }
      TILEQ_UNROLLED
      for (int index = 0; index < kRowPanelTiles; ++index) {
        float products[4];
        group_sums(values_[index][slice], x, group, x_scale, products);
        TILEQ_UNROLLED
        for (int i = 0; i < 4; ++i) {
          float& sum = sums[index][i];
          sum = fmaf(products[i], scales_[index][slice][group][i / 2], sum);
          if (kMinimums) sum = fmaf(-totals[i % 2], minimums_[index][slice][group][i / 2], sum);
        }
      }
    }
  }

  Words<4> values_[kRowPanelTiles][kTileSlices];
  float scales_[kRowPanelTiles][kTileSlices][kGroups][2];
  float minimums_[kRowPanelTiles][kTileSlices][kGroups][2];
};

// Exact weights, for the outliers of the folded kernel. A lane has a whole slice, so each mma has
// three lanes in four masked out.
class SliceProduct {
 public:
  static constexpr bool serves(const Layout& layout) { return layout.folds; }

  template <class L>
  TILEQ_DEVICE void unpack(const Tile<L>& tile, int index) {
    const SliceScales<L> scales = tile.own_scales();
    tile.signed_slices(scales, quads_[index]);
    TILEQ_UNROLLED
    for (int i = 0; i < 4; ++i)
      scales_[index][i % 2][i / 2] = scales.scale[i / 2][i % 2 % SliceScales<L>::kGroups];
  }

  template <bool kInSharedMemory>
  TILEQ_DEVICE void add(const uint8_t* records, RowPanelSums& sums) const {
    const uint8_t* own =
        records + lane_row() * record_bytes(Method::kFolded) + lane_column() * kSliceColumns;
    const Words<4> x[2] = {load<Words<4>>(own), load<Words<4>>(own + 16)};
    const float x_scale[2] = {load<float>(scales_of_token(records, Method::kFolded, 0)),
                              load<float>(scales_of_token(records, Method::kFolded, 1))};
    TILEQ_ROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      const int to_owner = lane_column() ^ slice;
      TILEQ_UNROLLED
      for (int i = 0; i < 2 * kRowPanelTiles; ++i) {
        add_group(i / 2, i % 2, to_owner, x[i % 2], x_scale, sums[i / 2]);
      }
    }
  }

 private:
  TILEQ_DEVICE void add_group(int index, int group, int to_owner, const Words<4>& x,
                              const float (&x_scale)[2], float (&sums)[4]) const {
    const uint32_t mask = to_owner == 0 ? ~0U : 0;
    uint32_t chain[4] = {kSumBiasBits, kSumBiasBits, kSumBiasBits, kSumBiasBits};
    TILEQ_UNROLLED
    for (int q = 0; q < 4; q += 2) {
      Words<4> a;
      TILEQ_UNROLLED
      for (int r = 0; r < 4; ++r) a.at[r] = quads_[index][r % 2][4 * group + q + r / 2];
      mma_int8_k32(a, {{x.at[q] & mask, x.at[q + 1] & mask}}, chain);
    }
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const float scale = as_float(shuffle_xor(as_bits(scales_[index][group][h]), to_owner));
      TILEQ_UNROLLED
      for (int i = 2 * h; i < 2 * h + 2; ++i) {
        sums[i] = fmaf(scaled_sum(chain[i], x_scale[i % 2]), scale, sums[i]);
      }
    }
  }

  uint32_t quads_[kRowPanelTiles][2][8];
  float scales_[kRowPanelTiles][2][2];
};

// A row panel of either operand.
template <class Operand>
class OperandPair {
 public:
  static constexpr bool serves(const Layout& layout) { return Operand::serves(layout); }

  template <class L>
  TILEQ_DEVICE void unpack(const Tile<L>& tile, int index) {
    tiles_[index].unpack(tile);
  }

 protected:
  Operand tiles_[kRowPanelTiles];
};

// Four mma run with no rescaling between them.
class FoldedProduct : public OperandPair<ByteOperand> {
 public:
  static constexpr Method kMethod = Method::kFolded;
  static constexpr const char* kName = "folded";
  static constexpr int kSweep = 32;

  template <bool kInSharedMemory>
  TILEQ_DEVICE void add(const uint8_t* records, RowPanelSums& sums) const {
    const uint8_t* own =
        records + lane_row() * record_bytes(kMethod) + lane_column() * kSliceColumns;
    const Words<4> x[2] = {load<Words<4>>(own), load<Words<4>>(own + 16)};
    const float x_scale[2] = {load<float>(scales_of_token(records, kMethod, 0)),
                              load<float>(scales_of_token(records, kMethod, 1))};
    TILEQ_UNROLLED
    for (int index = 0; index < kRowPanelTiles; ++index) {
      uint32_t chain[4] = {kSumBiasBits, kSumBiasBits, kSumBiasBits, kSumBiasBits};
      TILEQ_UNROLLED
      for (int k = 0; k < 4; ++k) {
        mma_int8_k32(tiles_[index].values[k],
                     {{x[k / 2].at[k % 2 * 2], x[k / 2].at[k % 2 * 2 + 1]}}, chain);
      }
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) {
        sums[index][i] =
            fmaf(scaled_sum(chain[i], x_scale[i % 2]), tiles_[index].scales[i / 2], sums[index][i]);
      }
    }
  }
};

class HalfProduct : public OperandPair<HalfOperand> {
 public:
  static constexpr Method kMethod = Method::kFloat;
  static constexpr const char* kName = "fp16";
  static constexpr int kSweep = 16;

  template <bool kInSharedMemory>
  TILEQ_DEVICE void add(const uint8_t* records, RowPanelSums& sums) const {
    const uint8_t* own = records + lane_row() * record_bytes(kMethod);
    RowPanelSums chains = {};
    TILEQ_UNROLLED
    for (int q = 0; q < 8; q += 2) {
      const auto x = load<Words<4>>(own + half_quad_at(lane_column(), q));
      TILEQ_UNROLLED
      for (int index = 0; index < kRowPanelTiles; ++index) {
        mma_halves(tiles_[index].values[q], {{x.at[0], x.at[1]}}, chains[index]);
        mma_halves(tiles_[index].values[q + 1], {{x.at[2], x.at[3]}}, chains[index]);
      }
    }
    const float x_scale[2] = {load<float>(scales_of_token(records, kMethod, 0)),
                              load<float>(scales_of_token(records, kMethod, 1))};
    TILEQ_UNROLLED
    for (int i = 0; i < 4 * kRowPanelTiles; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(chains[i / 4][i % 4] * x_scale[i % 2], tiles_[i / 4].scales[i % 4 / 2], sum);
    }
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
