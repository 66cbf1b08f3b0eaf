// Everything that is compiled once for each instruction set. Kernels hold no state, allocate
// nothing and start no threads. Outputs need no alignment, and overlap no input, though `add` and
// `map` may work in place.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "backends/cpu/activations.h"
#include "backends/cpu/bit_moves.h"
#include "backends/cpu/kernels/bfloats.h"
#include "backends/cpu/kernels/delta_kernels.h"
#include "backends/cpu/kernels/packed.h"
#include "backends/cpu/panel.h"
#include "backends/outliers.h"
#include "base/cpu.h"
#include "base/half.h"
#include "ggml/function.h"
#include "quants/e4m3.h"

namespace tileq::cpu {

inline constexpr int kSpanSteps = kSpanWeights / kStepWeights;

// One span of a block, a byte for each weight, four to a lane. It has a scale for each piece.
//
//   copied:              weight = scale * (value - Levels::offset), a piece to a chain
//   folded:              weight ~ scale * (value - kTileOffset), with the group scale rounded in
//   folded, split sums:  weight = scale * multiplier * (value - Levels::offset)
//   uniform groups:      weight = scale * (value - Levels::offset), the zero point in the value
//
// Minimums come off those, but folded values take theirs in unless sums are split. AVX2 has to
// widen its 16-bit sums after every chain, and multiplies while it does so for free.
struct alignas(64) Tile {
  uint8_t values[kSpanSteps][kBlockRows * kStepWeights];
  float scales[kMaxSpanGroups][kBlockRows];
  float biases[kMaxSpanGroups][kBlockRows];  // -kBias * scale, exactly.
  float negated_minimums[kMaxSpanGroups][kBlockRows];
  int32_t multipliers[kMaxSpanGroups][kBlockRows];
};

inline constexpr int kTileOffset = 128;
inline constexpr int kSplitTileChain = 16;
inline constexpr int kSplitTileScaleWeights = 128;

inline constexpr int kMatrixRowBytes = 64;  // The matrix unit sums this many columns at once.

// It would cost 8-bit codes as much as their own rounding did. Split sums have no room for the
// range of float groups or of powers of two.
constexpr bool can_fold(const PanelLayout& layout, bool split_sums) {
  return (layout.code_bits < 8 || layout.has_codewords()) &&
         !(split_sums && (layout.has_float_groups() || layout.has_power_scales()));
}

// With split sums, the chains of wide levels are too short to end in floats.
constexpr bool can_copy(const PanelLayout& layout, bool split_sums) {
  return !split_sums || direct_chain_weights(layout, true) == kSliceWeights;
}

// The most tokens that do not repay filling a tile, on Ice Lake at 4096 x 4096. Codewords take so
// long to unpack that storing them adds little.
constexpr int few_tokens(const PanelLayout& layout) { return layout.has_codewords() ? 4 : 8; }

// With the room that float groups usually take.
constexpr int usual_panel_bytes(const PanelLayout& layout) {
  return layout.panel_bytes(kSpanSlices, layout.has_float_groups() ? 256 : 0);
}

constexpr int group_piece_weights(const Coding& coding) {
  return std::min(coding.get<FloatScales>().weights, 128);
}

// The kernels that know a layout. `sums` has kBlockRows floats for each token.
struct Unpackers {
  // Adds the products of the span that starts at column `first` to the sums, for at most
  // direct_tokens tokens. It fetches as much of `lookahead` as it reads.
  void (*multiply_direct)(const Block& block, int64_t first, const ActivationSpan* x, int tokens,
                          float* sums, const Lookahead& lookahead);
  int direct_tokens;
  int one_token_distance;  // How far ahead in each stream it should then fetch, in bytes.
  // Both fill a tile with the span that starts at column `first`. Null where they cannot.
  void (*copy)(const Block& block, int64_t first, Tile& tile);
  void (*fold)(const Block& block, int64_t first, Tile& tile);
  // Writes that span as kBlockRows floats for each column. They equal decode_row's.
  void (*to_floats)(const Block& block, int64_t first, float* out);
  // The same for the four columns of one of its steps alone, in at least the block's rows from
  // first_row to end_row. `out` is still the whole span's.
  void (*step_to_floats)(const Block& block, int64_t first, int step, float* out);
};

// Adds the products of a tile's first `count` columns with x[0] to x[tokens - 1] to their sums,
// but for the minimums.
struct TileProduct {
  const Tile& tile;
  int count;
  const ActivationSpec& spec;
  const ActivationSpan* x;
  int64_t tokens;
  float* sums;
  Lookahead lookahead{};
};

// out[t][i] += sum over k < depth of x[t][k] * w.at(k, i), for i < width, a multiple of 16. The
// order of each sum depends on depth alone. Strides count elements.
template <class Element>
struct FloatProduct {
  FloatColumns<Element> w;
  const float* x;
  int64_t x_stride;
  float* out;
  int64_t out_stride;
  int64_t tokens;
  int64_t width;
  int64_t depth;
  const Half* scales = nullptr;  // Only for int8: unless null, a factor for each i.
  // Unless it is null, it takes a step for each kFetchBytes of w, and has no end.
  Lookahead lookahead{};

  static constexpr int kFetchBytes = 64 * kBlockRowPanels;

  // Where the lookahead has got to after that many elements.
  const uint8_t* fetched_after(int64_t elements) const {
    return lookahead.next + elements * int64_t{sizeof(Element)} * lookahead.step / kFetchBytes;
  }
};

inline constexpr int kScoreTile = 64;

// A softmax that is taken a tile at a time: the largest score so far, and the sum of exp(score -
// that).
struct Softmax {
  float largest;
  float sum;
};

inline constexpr Softmax kEmptySoftmax = {std::numeric_limits<float>::lowest(), 0};

struct SpanSizes {
  float largest = 0;
  float crest = 0;       // The largest size over the mean size.
  BlockPowers powers{};  // Scaled to keep them within range.
};

struct FloatKernels {
  void (*multiply_f32)(const FloatProduct<float>& product);
  void (*multiply_f16)(const FloatProduct<Half>& product);
  void (*multiply_bf16)(const FloatProduct<Bfloat>& product);
  void (*multiply_e4m3)(const FloatProduct<E4m3>& product);
  void (*multiply_i8)(const FloatProduct<int8_t>& product);

  // They write kBlockRows floats for each of `count` columns.
  void (*widen_f32)(const FloatColumns<float>& from, int64_t count, float* to);
  void (*widen_f16)(const FloatColumns<Half>& from, int64_t count, float* to);
  void (*widen_bf16)(const FloatColumns<Bfloat>& from, int64_t count, float* to);
  void (*widen_e4m3)(const FloatColumns<E4m3>& from, int64_t count, float* to);

  // `bias` may be null.
  void (*normalize)(const float* x, const float* gain, const float* bias, int64_t count,
                    float epsilon, bool centered, float* out);
  void (*add)(const float* a, const float* b, int64_t count, float* out);
  float (*dot)(const float* a, const float* b, int64_t count);
  DeltaKernels delta;
  // For a function of one value, `b` is `a`.
  void (*map)(Function function, float parameter, const float* a, const float* b, int64_t count,
              float* out);
  // One head, by `pairs` cosines followed by as many sines.
  void (*rotate)(const float* x, const float* angles, int64_t pairs, bool adjacent, float* out);
  // Both store a vector of the KV cache, and return its exponent: see backends/half_range.h. The
  // scales of its groups lie kScoreTile apart.
  int (*to_halves)(const float* x, int64_t count, Half* out);
  int (*to_codes)(const float* x, int64_t count, int8_t* codes, Half* scales);
  // Makes floats of one group of a tile's keys: `depth` rows of kScoreTile, with a scale for each
  // slot.
  void (*unpack_keys)(const int8_t* codes, const Half* scales, int64_t depth, float* out);
  // Of whole slices of activations that are to be rounded to `scales`. All is zero if the largest
  // scale is zero, subnormal or infinite.
  SpanSizes (*measure_span)(const float* x, const float* energies, int count, const float* scales,
                            int scale_weights);
  // Adds the values above `limit` in size to the list, and copies x with zeros in their places to
  // `rest`, which may be x.
  void (*take_outliers)(const float* x, int count, float limit, float* rest, OutlierList& list);
  // The same for the few largest, of those above `crest` times the mean size. It says if there were
  // any, and otherwise leaves `rest` alone.
  bool (*take_peaks)(const float* x, int count, float crest, float* rest, OutlierList& list);
  // For each t in `tokens`, adds the outliers of lists[t] times their columns of `w`, which is as
  // to_floats leaves it, to that token's sums.
  void (*add_outliers)(const float* w, const OutlierList* lists, std::span<const uint16_t> tokens,
                       float* sums);
  // Turns the first `valid` of a tile's scores into unnormalized probabilities, and the rest into
  // zeros. Rescales `out`, of `width` (a multiple of 16), to match.
  void (*softmax_step)(float* scores, int valid, Softmax& state, float* out, int64_t width);

  void widen(const FloatColumns<float>& from, int64_t count, float* to) const {
    widen_f32(from, count, to);
  }
  void widen(const FloatColumns<Half>& from, int64_t count, float* to) const {
    widen_f16(from, count, to);
  }
  void widen(const FloatColumns<Bfloat>& from, int64_t count, float* to) const {
    widen_bf16(from, count, to);
  }
  void widen(const FloatColumns<E4m3>& from, int64_t count, float* to) const {
    widen_e4m3(from, count, to);
  }
  void multiply(const FloatProduct<float>& product) const { multiply_f32(product); }
  void multiply(const FloatProduct<Half>& product) const { multiply_f16(product); }
  void multiply(const FloatProduct<Bfloat>& product) const { multiply_bf16(product); }
  void multiply(const FloatProduct<E4m3>& product) const { multiply_e4m3(product); }
  void multiply(const FloatProduct<int8_t>& product) const { multiply_i8(product); }
};

// What planning and packing have to know of an instruction set. Its SIMD wrapper says.
struct KernelTraits {
  bool is_vector = false;    // Otherwise nothing is copied to a tile, and no sum is biased.
  bool split_sums = false;   // A lane sums its products in two 16-bit halves.
  bool signed_dots = false;  // Weights go into a dot product as signed bytes.
  bool has_bfloat_dots = false;
  bool has_matrix_unit = false;

  int flip() const { return signed_dots ? 128 : 0; }  // See kFlip.
};

struct Kernels {
  FloatKernels floats;
  KernelTraits traits;

  // `count` is whole slices, at most a span. A NaN or infinity makes its scale infinite.
  void (*choose_scales)(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out);
  // Fills in the rest of the span, by those scales.
  void (*quantize)(const ActivationSpec& spec, const float* x, int count, ActivationSpan& out);
  Unpackers (*unpackers)(const PanelLayout& layout);
  void (*multiply_tile)(const TileProduct& product);
  void (*move_bits)(const BitMoves& moves, const BlockSpan& span);  // Null without vectors.
  PackedKernels packed;  // Of int16, unless floats are faster.
  PackedKernels exact_packed;

  // The ceilings: independent multiply-adds of int8 and of floats, which they count, and a read of
  // a multiple of 256 bytes.
  int64_t (*spin_multipliers)(int64_t rounds);
  int64_t (*spin_floats)(int64_t rounds);
  void (*read_memory)(const uint8_t* bytes, int64_t count);

  // Null unless the traits say that it has them.
  BfloatKernels bfloats{};
  void (*multiply_on_matrix_unit)(const TileProduct& product) = nullptr;
  int64_t (*spin_matrix_unit)(int64_t rounds) = nullptr;
};

struct MatrixUnitKernels {
  void (*multiply_tile)(const TileProduct& product);
  int64_t (*spin)(int64_t rounds);
  BfloatKernels bfloats;
};

constexpr Kernels with_matrix_unit(Kernels kernels, const MatrixUnitKernels& unit) {
  kernels.traits.has_bfloat_dots = kernels.traits.has_matrix_unit = true;
  kernels.bfloats = unit.bfloats;
  kernels.multiply_on_matrix_unit = unit.multiply_tile;
  kernels.spin_matrix_unit = unit.spin;
  return kernels;
}

constexpr Kernels with_floats(Kernels kernels, const FloatKernels& floats) {
  kernels.floats = floats;
  return kernels;
}

// Any CPU may ask for these, but only one that can run `isa` may call them.
const Kernels& kernels_for(Isa isa);

// Each row of base/simd/isa_table.h defines its own, in its source file, outside the target region.
template <Isa kIsa>
Kernels kernels_of();

}  // namespace tileq::cpu
