// A panel is a span of 16 rows of a quantized matrix, interleaved without loss so that a 32-bit
// lane is a row. A row panel is those rows from end to end, and a row block is four row panels.
// Kernels read the four side by side, since a core fetches several streams faster than one: by 22%
// on Ice Lake. Each stream runs on from one block into the next, since Zen 5 is slow to start one.
//
//   matrix:       stream x 4
//   stream:       row panel  row panel ...   (one of each block)
//   row panel:    [fp32 scale x 16]  panel  panel ...
//   panel:        [fp16 scale x 16] [fp16 minimum scale x 16] [16 shift bits x shifts]
//                 [int8 scale x 16 x groups] [minimum x 16 x groups] [float group ...] slice x 8
//   float group:  float scale x 16  [zero point x 16]
//   slice:        [fp16 scale x 16] [fp16 minimum x 16]  low plane  [high plane]
//
// Bracketed parts exist where the coding has them. Integer scales and minimums of four bits are
// kept as codes, two groups' in one byte. Floats of one byte lie where int8 scales would. A slice
// is 32 weights of each row, in 8 steps of 4. A plane is vectors of 64 bytes, in which byte 4 r + j
// serves weight j of a step of row r. One byte holds the fields of consecutive steps, from the
// lowest bits up. But a 4-bit plane pairs the halves of the slice, as most files do:
//
//   vector 0:  step 4 | step 0     vector 1:  step 5 | step 1     ...
//
// Slices of codewords differ: see codeword_slices.h. A row panel of floats is simply its 16 values
// for each column in turn.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>

#include "backends/cpu/codeword_slices.h"
#include "backends/scale_packing.h"
#include "base/half.h"
#include "base/simd/target.h"
#include "quants/e4m3.h"
#include "quants/format.h"

namespace tileq::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockRowPanels = 4;
inline constexpr int kBlockRows = kBlockRowPanels * kPanelRows;
inline constexpr int kStepWeights = 4;
inline constexpr int kSliceSteps = kSliceWeights / kStepWeights;
inline constexpr int kHalvesBytes = 2 * kPanelRows;
inline constexpr int kVectorBytes = kPanelRows * kStepWeights;

// Where a step's fields lie in a plane of that many bits.
struct PlanePlace {
  int vector;
  int bit;
};
constexpr PlanePlace plane_place(int bits, int step) {
  if (bits == 4) return {step & 3, step & 4};
  return {step * bits / 8, step * bits % 8};
}

// What kernels are compiled for: the shape of a coding, without its table or its float groups.
// Offsets are in bytes.
struct PanelLayout {
  int code_bits = 0;
  int code_weights = 1;
  int level_step = 1;
  int group_weights = 0;
  int shift_weights = 0;  // How many share a shift, if there are any.
  int nibble_step = 0;    // From one scale to the next, if they are kept as codes.
  int largest_level = 0;  // A bound on |level + shift|.
  ScaleKind scale_kind = ScaleKind::kHalfPerGroup;
  bool has_table = false;
  bool has_book = false;  // Other codewords are a trellis's.
  bool has_buckets = false;
  bool has_signs = false;
  bool has_unit = false;
  bool has_minimums = false;
  bool has_shifts_in_scales = false;
  bool folds_exactly = false;  // Every weight is its span's scale times one of -127 to 128.

  // Rounded up, so that similar tables share their kernels.
  static constexpr int table_bound(const Coding& coding) {
    return (1 << std::bit_width(static_cast<unsigned>(coding.largest_level()))) - 1;
  }
  static constexpr PanelLayout of(const Coding& coding) {
    const bool tabled = coding.has_table();
    // Only one table has E4m3Scales, and folding is finer under a tight bound.
    const int largest = tabled && !coding.has<E4m3Scales>() ? table_bound(coding)
                        : coding.has<FloatScales>()
                            ? std::min(coding.level_step() * coding.last_code(), 128)
                            : coding.largest_level();
    const IntegerScales scales = coding.integer_scales();
    const auto [least, most] =
        std::minmax({coding.level(0) * scales.first, coding.level(0) * scales.last(),
                     coding.level(coding.last_code()) * scales.first,
                     coding.level(coding.last_code()) * scales.last()});
    const bool nibbles = tileq::has_nibble_scales(coding) ||
                         (coding.has<Codebook>() && scales.count <= 16 && !scales.has_table);
    const bool shifts = coding.has<GroupShift>() || coding.has<OctetShift>();
    return {.code_bits = coding.code_bits(),
            .code_weights = coding.code_weights(),
            .level_step = coding.level_step(),
            .group_weights = coding.group_weights(),
            .shift_weights = shifts ? coding.shift_weights() : 0,
            .nibble_step = nibbles ? scales.step : 0,
            .largest_level = largest,
            .scale_kind = coding.scale_kind(),
            .has_table = tabled,
            .has_book = coding.has<Codebook>(),
            .has_buckets = BookTables::has_buckets(coding),
            .has_signs = coding.has_signs(),
            .has_unit = scales.unit != 1,
            .has_minimums = coding.has_minimums(),
            .has_shifts_in_scales = tileq::has_shifts_in_scales(coding),
            .folds_exactly = coding.has_integer_scales() && !tabled && !coding.has_codewords() &&
                             !coding.has_minimums() && least >= -127 && most <= 128};
  }
  constexpr bool operator==(const PanelLayout&) const = default;

  constexpr bool has_codewords() const { return code_weights > 1; }
  constexpr bool looks_up() const { return has_table || has_book; }
  constexpr bool has_shifts() const { return shift_weights != 0; }
  constexpr bool has_nibble_scales() const { return nibble_step != 0; }
  constexpr bool has_integer_scales() const { return tileq::has_integer_scales(scale_kind); }
  constexpr bool has_float_groups() const { return scale_kind == ScaleKind::kFloatPerGroup; }
  constexpr bool has_power_scales() const { return scale_kind == ScaleKind::kPowerPerGroup; }
  constexpr bool has_e4m3_scales() const { return scale_kind == ScaleKind::kE4m3PerGroup; }
  constexpr bool has_real_levels() const { return has_float_groups() && has_table; }
  // A tile takes these unrounded, a piece to a float group.
  constexpr bool has_uniform_groups() const { return has_float_groups() && !has_table; }
  constexpr int groups() const { return kSpanWeights / group_weights; }
  constexpr bool has_shift_bits() const { return has_shifts() && !has_shifts_in_scales; }
  constexpr int shift_bits() const { return has_shift_bits() ? kSpanWeights / shift_weights : 0; }
  constexpr bool has_integer_minimums() const { return has_minimums && has_integer_scales(); }
  constexpr int scale_bytes() const { return has_nibble_scales() ? groups() / 2 : groups(); }
  constexpr int low_bits() const {
    return std::min(8, static_cast<int>(std::bit_floor(static_cast<unsigned>(code_bits))));
  }
  constexpr int high_bits() const { return code_bits - low_bits(); }

  constexpr int minimum_scale_at() const {
    return scale_kind == ScaleKind::kHalfPerSpan ? kHalvesBytes : 0;
  }
  constexpr int shifts_at() const {
    return minimum_scale_at() + (has_integer_minimums() ? kHalvesBytes : 0);
  }
  constexpr int scales_at() const { return shifts_at() + 2 * shift_bits(); }
  constexpr int minimums_at() const {
    return scales_at() + (has_integer_scales() || has_power_scales() || has_e4m3_scales()
                              ? kPanelRows * scale_bytes()
                              : 0);
  }
  constexpr int slices_at() const {
    return minimums_at() + (has_integer_minimums() ? kPanelRows * scale_bytes() : 0);
  }

  constexpr int low_plane_at() const {
    return scale_kind == ScaleKind::kHalfPerGroup ? (has_minimums ? 2 : 1) * kHalvesBytes : 0;
  }
  constexpr int high_plane_at() const { return low_plane_at() + plane_bytes(low_bits()); }
  constexpr int sign_plane_at() const { return low_plane_at() + plane_bytes(code_bits); }
  constexpr int slice_bytes() const { return sign_plane_at() + (has_signs ? kVectorBytes : 0); }
  constexpr int plane_bytes(int bits) const { return bits * kVectorBytes / code_weights; }
  // These two are for codewords.
  constexpr int code_vectors() const { return kSliceWeights / code_weights / kVectorCodes; }
  constexpr int64_t high_bits_at(int64_t vector) const {
    return high_plane_at() + vector * high_bits() * kMaskBytes;
  }

  constexpr bool has_whole_spans() const { return has_integer_scales() && !has_book; }
  constexpr int panel_bytes(int slices, int groups_bytes) const {
    return slices == 0 ? 0 : groups_bytes + slices_at() + slices * slice_bytes();
  }
  constexpr int panels_at() const {
    return scale_kind == ScaleKind::kFloatPerRow ? 4 * kPanelRows : 0;
  }
  constexpr int64_t row_panel_bytes(int64_t columns, int groups_bytes) const {
    return panel_at(columns, groups_bytes) +
           panel_bytes(static_cast<int>(columns % kSpanWeights / kSliceWeights), groups_bytes);
  }
  // In a row panel, the panel that holds a column.
  constexpr int64_t panel_at(int64_t column, int groups_bytes) const {
    return panels_at() + column / kSpanWeights * panel_bytes(kSpanSlices, groups_bytes);
  }
  // Whether level + offset can be 128 or more.
  constexpr bool has_wide_values() const {
    return has_table || has_codewords() ? largest_level > 63 : code_bits == 8;
  }
};

// Where FloatScales lie in a panel. Other codings have no float groups.
struct FloatGroups {
  explicit FloatGroups(const Coding& coding);

  int at(int slice) const { return (slice >> slice_bits) * stride; }

  Element scale_type = Element::kFloat16;
  bool has_zeros = false;
  int slice_bits = 0;  // A float group is 2^this slices.
  int zeros_at = 0;
  int stride = 0;
  int bytes = 0;
};

// Unpackers yield level + shift + offset as an unsigned byte, which is what the multiply-add
// instructions take. Without a table or codewords, that is the code times its step, and zero points
// are left to the kernels.
struct Levels {
  Levels(const Coding& source, bool split_sums);
  static int offset_of(const Coding& source) {
    if (source.has_table() || source.has<Codebook>()) return PanelLayout::table_bound(source) + 1;
    if (source.has<Trellis>()) return Trellis::kMiddle;
    // So that a tile can add offset - zero point to a code, and stay positive.
    return source.has<ZeroPoints>() ? std::min(source.last_code(), 128) : source.zero_code();
  }
  // What real levels are multiplied by, or 1. See direct_chain_weights.
  static float table_scale_of(const Coding& source, bool split_sums) {
    const auto real = source.get<RealLevels>();
    return split_sums ? real.narrow_scale : real.scale;
  }

  // As PanelLayout::panel_at, which is slow unless the layout is a constant.
  TILEQ_INLINE int64_t panel_at(int64_t column) const {
    return layout.panels_at() + column / kSpanWeights * panel_bytes;
  }

  alignas(64) std::array<uint8_t, 64> table{};  // Repeated to fill it.
  // For even and odd steps of 2 or 3 bits. The index has both steps' low fields, then their high.
  std::array<std::array<uint8_t, 64>, 2> two_step_tables{};
  std::array<float, 16> nibble_scales{};
  int offset;
  float table_scale;
  // The coding's parts, where the kernels can read them without a branch.
  int shift;
  int first_scale;
  float unit;
  const float* exact;
  std::unique_ptr<const BookTables> book;

  Coding coding;
  PanelLayout layout;
  FloatGroups float_groups;
  int panel_bytes;  // Of a whole span.
};

// Four streams of memory that will be needed soon, to be asked for bit by bit while a kernel works.
// All at once, they would stall the core. It need not point at valid memory.
struct Lookahead {
  const uint8_t* next = nullptr;  // In the first stream, like `end`.
  const uint8_t* end = nullptr;
  int64_t stride = 0;  // From one stream to the next.
  int64_t step = 64;   // From one line of a stream to its next.
  int slowness = 0;    // fetch() goes on by only 1 / 2^this of what it is asked for.

  TILEQ_INLINE void fetch_line() {
    for (int s = 0; s < kBlockRowPanels; ++s) __builtin_prefetch(next + s * stride);
    next += step;
  }
  // At least the next `bytes` of streams whose lines are adjacent.
  TILEQ_INLINE void fetch(int bytes) {
    for (int line = 0; line < bytes; line += 64) {
      for (int s = 0; s < kBlockRowPanels; ++s) __builtin_prefetch(next + s * stride + line);
    }
    next += bytes >> slowness;
  }
};

// Floats, with the rows of each column side by side, in runs of kPanelRows at least.
template <class Element>
struct FloatColumns {
  const Element* first;
  int64_t stride;                     // From a column to the next. Both count elements.
  int64_t panel_stride = kPanelRows;  // From a row to the one kPanelRows later.

  TILEQ_INLINE const Element* at(int64_t column, int64_t row) const {
    return first + column * stride + row / kPanelRows * panel_stride + row % kPanelRows;
  }
  TILEQ_INLINE FloatColumns from(int64_t column, int64_t row = 0) const {
    return {at(column, row), stride, panel_stride};
  }
};

struct Block {
  const uint8_t* bytes;  // Its first row panel.
  int64_t columns;
  int64_t stride;  // From one row panel to the next.
  const Levels* levels;
  // Direct products may be asked for one row panel alone.
  int first_row = 0;
  int end_row = kBlockRows;

  TILEQ_INLINE const uint8_t* row_panel(int row) const { return bytes + row / kPanelRows * stride; }

  // Calls use(FloatColumns), if the block holds floats of that type.
  template <class Use>
  void visit_floats(Element element, const Use& use) const {
    const auto as = [&]<class Float>(Float /*type*/) {
      use(FloatColumns<Float>{reinterpret_cast<const Float*>(bytes), kPanelRows,
                              stride / int64_t{sizeof(Float)}});
    };
    if (element == Element::kFloat32) as(float{});
    if (element == Element::kFloat16) as(Half{});
    if (element == Element::kBfloat16) as(Bfloat{});
    if (element == Element::kFloat8) as(E4m3{});
  }

  // What lies `distance` bytes on from the span that starts at column `first`, which may be in the
  // next block. Of one row panel, the four streams are the quarters of a later panel.
  TILEQ_INLINE Lookahead after(int64_t first, int64_t distance) const {
    const int64_t panel_bytes = levels->panel_bytes;
    const uint8_t* panel = row_panel(first_row) + levels->panel_at(first);
    if (end_row - first_row == kPanelRows) {
      const uint8_t* later = panel + 2 * panel_bytes;
      return {later, later + panel_bytes / 4, panel_bytes / 4};
    }
    return {panel + distance, panel + distance + panel_bytes, stride};
  }
};

// The span of a block that starts at column `first`, and what to fetch while it is multiplied.
struct PackedSpan {
  Block block;
  int64_t first;
  Lookahead after;

  int count() const { return span_weights(block.columns, first); }
};

// Fills the panel of the span at column `first`. Rows whose terms are missing must be zeroed
// already, and then decode to zero.
void pack_panel(const Levels& levels, std::span<const Terms> rows, int64_t first, int64_t columns,
                uint8_t* row_panel);
Terms unpack_span(const Block& block, int row, int64_t first);

}  // namespace tileq::cpu
