// Rounds activations into the records of matmul_arguments.h. Eight lanes make one, and a warp four.
#pragma once

#include <cfloat>

#include "backends/cuda/kernels/vectors.h"
#include "backends/outliers.h"

namespace tileq::cuda::TILEQ_TARGET {

// An int32 sum below 2^22 that starts from these bits reads as the float kSumBias + sum. Scales of
// activations leave their last two bits clear, so that scale * kSumBias is exact, and one
// multiply-add both converts the sum and scales it.
inline constexpr float kSumBias = 0x1.8p23F;
inline constexpr uint32_t kSumBiasBits = 0x4B400000;

// Where quad q of a slice lies in an fp16 record, so that lanes read 16 bytes each without
// conflicts.
constexpr int half_quad_at(int slice, int q) { return q / 4 * 128 + slice * 32 + q % 4 * 8; }
// The same for the floats that gemv keeps.
constexpr int float_quad_at(int slice, int q) { return (q * kTileSlices + slice) * 16; }

inline constexpr int kRecordLanes = kWarpLanes / kWarpRecords;
TILEQ_DEVICE int own_quad() { return lane_index() % kRecordLanes; }

// A lane's part of one tile column of a vector: its own quad of each slice.
struct Quads {
  float at[kTileSlices][4];
  int column;
  int first;  // The lane's first value,
  int left;   // and how many the vector has from there on.

  TILEQ_DEVICE Quads(const float* vector, int columns, int tile_column)
      : column(tile_column), first(column * kTileColumns + 4 * own_quad()), left(columns - first) {
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) load_like(vector, slice, at[slice]);
  }

  // Of the tile column's values.
  TILEQ_DEVICE int count() const { return std::min(left + first % kTileColumns, +kTileColumns); }
  TILEQ_DEVICE bool exists() const { return count() > 0; }

  // The same place of another vector.
  TILEQ_DEVICE void load_like(const float* vector, int slice, float (&x)[4]) const {
    load_quad(vector + first + slice * kSliceColumns, left - slice * kSliceColumns, x);
  }

  // Past the end, the gains are zero.
  TILEQ_DEVICE void normalize(const NormView& norm, const Normalizer& normalizer) {
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      float gains[4];
      float biases[4] = {};
      load_like(norm.gain, slice, gains);
      if (norm.bias != nullptr) load_like(norm.bias, slice, biases);
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i)
        at[slice][i] = normalizer.apply(at[slice][i], gains[i], biases[i]);
    }
  }

  // Of each slice, or of them all. A NaN counts as infinite, which spoils the token's results as it
  // should.
  TILEQ_DEVICE void find_largest(bool of_all, float (&largest)[kTileSlices]) const {
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      largest[slice] = 0;
      TILEQ_UNROLLED
      for (const float value : at[slice])
        largest[slice] = fmaxf(largest[slice], fminf(fabsf(value), INFINITY));
    }
    if (of_all) {
      const float one = max_of_lanes(greatest(largest), kRecordLanes);
      TILEQ_UNROLLED
      for (float& each : largest) each = one;
    } else {
      TILEQ_UNROLLED
      for (float& each : largest) each = max_of_lanes(each, kRecordLanes);
    }
  }

  static TILEQ_DEVICE float greatest(const float (&x)[kTileSlices]) {
    return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]));
  }
};

// For a whole block: calls make(Quads) for each tile column of a vector, once it is normalized. All
// the lanes of a warp call it together.
template <class Make>
TILEQ_DEVICE void for_each_record(const NormView& norm, const float* vector, int columns,
                                  uint8_t* norm_sums, const Make& make) {
  Normalizer normalizer;
  if (norm.gain != nullptr) normalizer = Normalizer::of_block(norm, vector, columns, norm_sums);
  TILEQ_ROLLED
  for (int first = kWarpRecords * uniform(warp_index()); first * kTileColumns < columns;
       first += kWarpRecords * block_warps()) {
    Quads x(vector, columns, first + lane_index() / kRecordLanes);
    if (norm.gain != nullptr) x.normalize(norm, normalizer);
    make(x);
  }
}

// Quads as fp16, under a power of two that brings the largest between 2^14 and 2^15.
struct RoundedToHalves {
  Words<4> pairs[2];  // The first two values of each slice's quad, and the other two.
  float scale;

  TILEQ_DEVICE explicit RoundedToHalves(const Quads& x) {
    float largest[kTileSlices];
    x.find_largest(true, largest);
    scale = as_float(as_bits(fmaxf(largest[0], 0x1p-112F)) & 0x7F800000) * 0x1p-14F;
    const float inverse = 1 / scale;
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kTileSlices; ++i) {
      const float* two = &x.at[i / 2][i % 2 * 2];
      pairs[i % 2].at[i / 2] = pack_halves(two[0] * inverse, two[1] * inverse);
    }
  }

  TILEQ_DEVICE void store_in(uint8_t* record) const {
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      store(record + half_quad_at(slice, own_quad()),
            Words<2>{{pairs[0].at[slice], pairs[1].at[slice]}});
    }
    if (own_quad() == 0) store(record + record_values_bytes(Method::kFloat), scale);
  }
};

struct RoundedToBytes {
  Words<kTileSlices> quads;
  float scales[kTileSlices];

  // Leaves in x what rounding has lost.
  TILEQ_DEVICE RoundedToBytes(Quads& x, const float (&largest)[kTileSlices], bool marked) {
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      const float size = as_float(as_bits(fmaxf(largest[slice] * (1.0F / 127), FLT_MIN)) & ~3U);
      scales[slice] = marked ? -size : size;
      const float inverse = reciprocal(scales[slice]);
      uint32_t biased[4];
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) {
        float& value = x.at[slice][i];
        biased[i] = as_bits(fmaf(value, inverse, kSumBias));
        value = fmaf(kSumBias - as_float(biased[i]), scales[slice], value);
      }
      quads.at[slice] =
          permute(permute(biased[0], biased[1], 0x40), permute(biased[2], biased[3], 0x40), 0x5410);
    }
  }

  TILEQ_DEVICE void store_in(uint8_t* record) const {
    Words<kTileSlices> bits;
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      store(record + slice * kSliceColumns + 4 * own_quad(), quads.at[slice]);
      bits.at[slice] = as_bits(scales[slice]);
    }
    if (own_quad() == 0) store(record + kTileColumns, bits);
  }
};

// Whether one rounding to int8 is good enough for a record: see backends/outliers.h.
class Verdict {
 public:
  TILEQ_DEVICE Verdict(const Quads& x, const float* energies, bool folded)
      : energies_(energies), weight_step_(folded ? 1.0F / 127 : 0) {
    x.find_largest(folded, largest);
    inverse_ = reciprocal(fmaxf(Quads::greatest(largest), FLT_MIN));
    float total = 0;
    BlockPowers own;
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      float energy[4];
      x.load_like(energies, slice, energy);
      const float step = largest[slice] * inverse_ * (1.0F / 127);
      own.steps = fmaf(energy[0] + energy[1] + energy[2] + energy[3], step * step, own.steps);
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) {
        const float size = fabsf(x.at[slice][i]) * inverse_;
        total += size;
        own.signal = fmaf(energy[i], size * size, own.signal);
        own.squares += size * size;
      }
    }
    powers_ = {sum_of_lanes(own.signal, kRecordLanes), sum_of_lanes(own.steps, kRecordLanes),
               sum_of_lanes(own.squares, kRecordLanes)};
    total = sum_of_lanes(total, kRecordLanes);
    has_outliers = powers_.has_outliers(
        total > 0 ? static_cast<float>(x.count()) * reciprocal(total) : 0, weight_step_);
  }

  // Whether folded weights will do, once two records have made the activations as good as exact.
  TILEQ_DEVICE bool folds_well() const {
    return !BlockPowers{powers_.signal, 0, powers_.squares}.is_too_coarse(weight_step_);
  }

  // What outliers leave behind can still dwarf their neighbours. That is dropped where its weights
  // are so small that it hardly counts.
  TILEQ_DEVICE void drop_idle_remainders(Quads& x) const {
    constexpr float kLarge = 3;          // Times the size of a typical activation.
    constexpr float kIdle = 1.0F / 250;  // Of the product. Rounding leaves up to 1/254 of a value.
    float energy[kTileSlices][4];
    float all_energy = 0;
    TILEQ_UNROLLED
    for (int slice = 0; slice < kTileSlices; ++slice) {
      x.load_like(energies_, slice, energy[slice]);
      all_energy += energy[slice][0] + energy[slice][1] + energy[slice][2] + energy[slice][3];
    }
    all_energy = sum_of_lanes(all_energy, kRecordLanes);
    TILEQ_UNROLLED
    for (int i = 0; i < 4 * kTileSlices; ++i) {
      float& value = x.at[i / 4][i % 4];
      const float square = (value * inverse_) * (value * inverse_);
      if (square * all_energy > kLarge * kLarge * powers_.signal &&
          square * energy[i / 4][i % 4] <= kIdle * kIdle * powers_.signal) {
        value = 0;
      }
    }
  }

  float largest[kTileSlices];
  bool has_outliers;

 private:
  const float* energies_;
  float weight_step_;
  float inverse_;  // Of the largest value, which is the unit of the powers.
  BlockPowers powers_;
};

TILEQ_DEVICE void round_to_records(Quads& x, const float* energies, bool folded, uint8_t* record,
                                   uint8_t* outliers) {
  const Verdict verdict(x, energies, folded);
  const RoundedToBytes first(x, verdict.largest, false);
  if (x.exists()) first.store_in(verdict.has_outliers ? outliers : record);
  // It may be swept beside a token that has some.
  if (x.exists() && !verdict.has_outliers && own_quad() == 0)
    store(outliers + kTileColumns, Words<kTileSlices>{});
  if (ballot(verdict.has_outliers) == 0) return;

  verdict.drop_idle_remainders(x);
  float largest[kTileSlices];
  x.find_largest(folded, largest);
  RoundedToBytes rest(x, largest, true);
  if (folded && verdict.folds_well()) rest.scales[1] = -rest.scales[1];
  if (x.exists() && verdict.has_outliers) rest.store_in(record);
}

}  // namespace tileq::cuda::TILEQ_TARGET
