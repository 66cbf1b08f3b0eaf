// Products of bf16, which some CPUs have instructions for.
//
// A word is two bf16: word i of a slice has its columns i and i + 16, in both operands, so that
// packing takes no shuffles. A float is held in one part, rounded, or in two, of which the second
// is what the first lost. Words are kept in arrays of float. Short slices are padded with zeros.
#pragma once

#include <cstdint>

#include "backends/cpu/activations.h"
#include "base/half.h"

namespace tileq::cpu {

inline constexpr int kSliceWords = kSliceWeights / 2;
inline constexpr int kSpanWords = kSpanWeights / 2;

// One span of a block: kBlockRows words for each pair of columns.
struct alignas(64) BfloatTile {
  // AMX takes half of the rows at a time, which reach only half of the cache's sets. The padding
  // gives the second part the other half.
  float parts[2][kSpanWords * kBlockRows + kBlockRows / 2];
};

// Adds the products of a tile's first `slices` with x[0] to x[tokens - 1] to their sums. The
// product of the two second parts is too small to matter.
struct BfloatProduct {
  const BfloatTile& tile;
  int weight_parts;
  int slices;
  const FloatSpan* x;
  int activation_parts;  // At least weight_parts.
  int64_t tokens;
  float* sums;  // kBlockRows for each token.
};

struct BfloatKernels {
  // Up to a span. Each part takes kSpanWords of `out`.
  void (*pack)(const float* x, int count, int parts, FloatSpan& out);
  // `w` has kBlockRows rows and `count` columns.
  void (*fill_f32)(const FloatColumns<float>& w, int count, int parts, BfloatTile& tile);
  void (*fill_f16)(const FloatColumns<Half>& w, int count, int parts, BfloatTile& tile);
  void (*fill_bf16)(const FloatColumns<Bfloat>& w, int count, int parts, BfloatTile& tile);
  // Only a matrix unit takes two parts.
  void (*multiply)(const BfloatProduct& product);
  // The ceiling: independent multiply-adds, which it counts.
  int64_t (*spin)(int64_t rounds);

  void fill(const FloatColumns<float>& w, int count, int parts, BfloatTile& t) const {
    fill_f32(w, count, parts, t);
  }
  void fill(const FloatColumns<Half>& w, int count, int parts, BfloatTile& t) const {
    fill_f16(w, count, parts, t);
  }
  void fill(const FloatColumns<Bfloat>& w, int count, int parts, BfloatTile& t) const {
    fill_bf16(w, count, parts, t);
  }
};

}  // namespace tileq::cpu
