// The kernels of attention with many queries to each key. Their operands are packed into 32-bit
// words, which are either floats or pairs of int16. Both kinds are held in arrays of float.
//
// Each query has a lane to itself, and keys and values are broadcast to all lanes. So a softmax
// needs no sum across lanes, and the cache is never transposed.
#pragma once

#include <cstdint>

namespace tileq::cpu {

inline constexpr int kBlockLanes = 64;

// Memory that will be needed soon, for a kernel to ask for bit by bit.
struct Upcoming {
  const uint8_t* next = nullptr;
  const uint8_t* end = nullptr;
};

// out[r][i] = row_scales[r] * lane_scales[i] * (sum over steps s of x[r][s] . w[s][i]), for
// an even number of rows and i < lanes, a multiple of 16. Each step of w is kBlockLanes words.
// Strides count words.
struct PackedProduct {
  const float* x;
  int64_t row_stride;
  int64_t step_stride;
  const float* row_scales;  // Null for ones.
  const float* w;
  const float* lane_scales;
  float* out;
  int64_t out_stride;
  int64_t rows;
  int64_t lanes;
  int64_t steps;
  bool adds;  // To what `out` holds.
};

// One more tile of a running softmax in each lane. Every row here is kBlockLanes long.
struct SoftmaxTile {
  float* scores;  // A row for each slot, with -infinity where it is not seen. They are overwritten.
  int64_t slots;  // Even.
  int64_t lanes;
  const float* value_scales;  // Of each slot.

  float* reference;  // A score that none so far is much above.
  float* totals;     // Of exp(score - reference).
  float* sums;       // Of values with those weights. They are rescaled if the reference moves.
  int64_t sum_rows;

  // The results: each weight times its value's scale, as the w of a PackedProduct.
  float* weights;
  float* lane_scales;
};

// Counts are multiples of 32, but for pack's, which is one of 16.
struct PackedKernels {
  int word_values;  // 1 or 2.

  // `count` halves, or codes with a scale for each kCacheGroup, times `factor`.
  void (*widen_halves)(const void* halves, int64_t count, float factor, float* out);
  void (*widen_codes)(const void* codes, const void* scales, int64_t count, float factor,
                      float* out);
  // What a vector is divided by to be packed. No product of two such vectors overflows an int32.
  float (*scale_of)(const float* x, int64_t count);
  // Packs a[i] / a_scale with b[i] / b_scale into words[i]. Floats take a word each, and b's go to
  // words[apart + i].
  void (*pack)(const float* a, float a_scale, const float* b, float b_scale, int64_t count,
               float* words, int64_t apart);
  // Packs each of the kBlockLanes columns of x as a vector of `count`, with the steps `stride`
  // apart. The values must be within the range of fp16.
  void (*pack_columns)(const float* x, int64_t count, float* words, int64_t stride, float* scales);
  void (*multiply)(const PackedProduct& product, Upcoming& upcoming);
  void (*weigh)(const SoftmaxTile& tile);
  // The ceiling: independent multiply-adds, which it counts.
  int64_t (*spin)(int64_t rounds);
};

}  // namespace tileq::cpu
