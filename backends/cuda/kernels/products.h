// A product holds one tile column of a warp's row panel in registers, unpacked as the A operands of
// mma instructions, and adds its part to the sums of eight tokens at a time. The compiler starts
// all mma between two branches early, so registers limit how many tokens, kSweep, may lie between
// them.
#pragma once

#include "backends/cuda/kernels/fold.h"

namespace tileq::cuda::TILEQ_TARGET {

using RowPanelSums = float[kRowPanelTiles][4];

// An int32 sum below 2^22 that starts from these bits reads as the float kSumBias + sum. Scales of
// activations leave their last two bits clear, so that scale * kSumBias is exact, and one
// multiply-add both converts the sum and scales it.
inline constexpr float kSumBias = 0x1.8p23F;
inline constexpr uint32_t kSumBiasBits = 0x4B400000;

TILEQ_DEVICE float scaled_sum(uint32_t biased, float scale) {
  return fmaf(as_float(biased), scale, -kSumBias * scale);
}

// Of the first of the lane's two tokens, or the second.
TILEQ_DEVICE const uint8_t* scales_of_token(const uint8_t* records, Method method, int which) {
  return records + (2 * lane_column() + which) * record_bytes(method) + record_values_bytes(method);
}

// Weights stay exact, and each group of 16 or 32 is an mma of its own.
template <class L>
class DirectProduct {
 public:
  using Source = L;
  static constexpr Method kMethod = Method::kDirect;
  static constexpr const char* kName = "direct";
  static constexpr bool kRoundsToBytes = false;
  static constexpr int kSweep = L::layout().slice_groups() > 1 || L::layout().has_minimums ? 8 : 16;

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
  static constexpr int kGroups = L::layout().slice_groups();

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
    constexpr bool kMinimums = L::layout().has_minimums;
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

// Codewords come as whole slices, so here each mma has three lanes in four masked out. That is good
// enough for the outliers of a folded kernel, and nothing else uses it.
template <class... Layouts>
class DirectProduct<AnyCodewords<Layouts...>> {
 public:
  TILEQ_DEVICE void unpack(const Tile<AnyCodewords<Layouts...>>& tile, int index) {
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      tile.own_slice(h, quads_[index][h]);
      TILEQ_UNROLLED
      for (int group = 0; group < 2; ++group) {
        scales_[index][group][h] = tile.own_scales().scale[h][group];
      }
    }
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
    // The signs are masked too, or the compiler would keep a signed copy of all the weights.
    const uint32_t mask = to_owner == 0 ? ~0U : 0;
    uint32_t chain[4] = {kSumBiasBits, kSumBiasBits, kSumBiasBits, kSumBiasBits};
    TILEQ_UNROLLED
    for (int q = 0; q < 4; q += 2) {
      Words<4> a;
      TILEQ_UNROLLED
      for (int r = 0; r < 4; ++r) {
        a.at[r] = quads_[index][r % 2][4 * group + q + r / 2] ^ (mask & 128 * kEachByte);
      }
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

// Group scales are in the int8 values, so four mma run with no rescaling between them, whatever the
// size of a group. The order of columns in an mma is then free, and lane t supplies slice t.
template <class L>
class FoldedProduct {
 public:
  using Source = L;
  static constexpr Method kMethod = Method::kFolded;
  static constexpr const char* kName = "folded";
  // With one scale for the whole tile column, there is nothing to round.
  static constexpr bool kRoundsToBytes = L::layout().scale_slices != kTileSlices;
  static constexpr int kSweep = 32;

  TILEQ_DEVICE void unpack(const Tile<L>& tile, int index) {
    if constexpr (!kRoundsToBytes) {
      const SliceScales<L> scales(tile.bytes, 0);
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        uint32_t quads[8];
        tile.own_slice(h, quads);
        TILEQ_UNROLLED
        for (int q = 0; q < 8; ++q) {
          values_[index][q / 2].at[q % 2 * 2 + h] =
              Unpacker<L>::to_signed(quads[q], scales.shifted[h][0]);
        }
        scales_[index][h] = scales.scale[h][0];
      }
    } else {
      // fp16 numbers around 1536 are integers, whose low byte is the difference as an int8.
      fold_codes(tile, 1536, scales_[index], [&](int h, int q, uint32_t first, uint32_t second) {
        values_[index][q / 2].at[q % 2 * 2 + h] = permute(first, second, 0x6420);
      });
    }
  }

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
        mma_int8_k32(values_[index][k], {{x[k / 2].at[k % 2 * 2], x[k / 2].at[k % 2 * 2 + 1]}},
                     chain);
      }
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) {
        sums[index][i] =
            fmaf(scaled_sum(chain[i], x_scale[i % 2]), scales_[index][i / 2], sums[index][i]);
      }
    }
  }

 private:
  Words<4> values_[kRowPanelTiles][4];
  float scales_[kRowPanelTiles][2];
};

// Where quad q of a slice lies in an fp16 record, so that lanes read 16 bytes each without
// conflicts.
constexpr int half_quad_at(int slice, int q) { return q / 4 * 128 + slice * 32 + q % 4 * 8; }

// Folded likewise, but into fp16. Both operands are scaled to fit its range.
template <class L>
class HalfProduct {
 public:
  using Source = L;
  static constexpr Method kMethod = Method::kFloat;
  static constexpr const char* kName = "fp16";
  static constexpr bool kRoundsToBytes = false;
  static constexpr int kSweep = 16;

  TILEQ_DEVICE void unpack(const Tile<L>& tile, int index) {
    fold_to_halves(tile, scales_[index], [&](int h, int q, uint32_t first, uint32_t second) {
      values_[index][q].at[h] = first;
      values_[index][q].at[2 + h] = second;
    });
  }

  template <bool kInSharedMemory>
  TILEQ_DEVICE void add(const uint8_t* records, RowPanelSums& sums) const {
    const uint8_t* own = records + lane_row() * record_bytes(kMethod);
    RowPanelSums chains = {};
    TILEQ_UNROLLED
    for (int q = 0; q < 8; q += 2) {
      const auto x = load<Words<4>>(own + half_quad_at(lane_column(), q));
      TILEQ_UNROLLED
      for (int index = 0; index < kRowPanelTiles; ++index) {
        mma_halves(values_[index][q], {{x.at[0], x.at[1]}}, chains[index]);
        mma_halves(values_[index][q + 1], {{x.at[2], x.at[3]}}, chains[index]);
      }
    }
    const float x_scale[2] = {load<float>(scales_of_token(records, kMethod, 0)),
                              load<float>(scales_of_token(records, kMethod, 1))};
    TILEQ_UNROLLED
    for (int i = 0; i < 4 * kRowPanelTiles; ++i) {
      float& sum = sums[i / 4][i % 4];
      sum = fmaf(chains[i / 4][i % 4] * x_scale[i % 2], scales_[i / 4][i % 4 / 2], sum);
    }
  }

 private:
  Words<4> values_[kRowPanelTiles][8];
  float scales_[kRowPanelTiles][2];
};

}  // namespace tileq::cuda::TILEQ_TARGET
