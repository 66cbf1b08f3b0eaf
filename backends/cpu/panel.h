// A panel is a span of 16 rows of a quantized matrix, interleaved without loss so that a 32-bit
// lane is a row. A strip is those rows from end to end, and a block is four strips. Kernels read
// the four side by side, since a core fetches several streams faster than one: by 22% on Ice Lake.
//
//   block:  [fp32 scale x 64]  strip x 4
//   strip:  panel  panel ...
//   panel:  [fp16 scale x 16] [fp16 minimum scale x 16] [16 shift bits x groups]
//           [int8 scale x 16 x groups] [minimum x 16 x groups]  [run ...]  unit x 8
//   run:    float scale x 16  [zero point x 16]
//   unit:   [fp16 scale x 16] [fp16 minimum x 16]  low plane  [high plane]
//
// Bracketed parts exist where the coding has them. Integer scales and minimums of four bits are
// kept as codes, a unit's two in one byte. A unit is 32 weights of each row, in 8 steps of
// 4. A plane is vectors of 64 bytes, in which byte 4 r + j serves weight j of a step of row r. One
// byte holds the fields of consecutive steps, from the lowest bits up. With a 4-bit plane:
//
//   vector 0:  step 1 | step 0     vector 1:  step 3 | step 2     ...
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "base/cpu.h"
#include "base/simd/target.h"
#include "quants/format.h"

namespace tileq::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockStrips = 4;
inline constexpr int kBlockRows = kBlockStrips * kPanelRows;
inline constexpr int kStepWeights = 4;
inline constexpr int kUnitSteps = kUnitWeights / kStepWeights;
inline constexpr int kHalvesBytes = 2 * kPanelRows;
inline constexpr int kVectorBytes = kPanelRows * kStepWeights;

// What kernels are compiled for: the shape of a coding, without its table or its runs of scales.
// Offsets are in bytes.
struct PanelLayout {
  int code_bits = 0;
  int group_weights = 0;
  int largest_level = 0;  // A bound on |level + shift|.
  ScaleKind scale_kind = ScaleKind::kHalfPerGroup;
  bool has_table = false;
  bool has_shifts = false;
  bool has_minimums = false;
  bool has_nibble_scales = false;
  bool has_shifts_in_scales = false;
  bool folds_exactly = false;  // Every level times every group scale is within -127 to 128.

  // Rounded up, so that similar tables share their kernels.
  static constexpr int table_bound(const Coding& coding) {
    return (1 << std::bit_width(static_cast<unsigned>(coding.largest_level()))) - 1;
  }
  static constexpr PanelLayout of(const Coding& coding) {
    const bool tabled = !coding.table.empty();
    const int largest = tabled                ? table_bound(coding)
                        : coding.is_grouped() ? std::min(coding.last_code(), 128)
                                              : coding.largest_level();
    const auto [least, most] =
        std::minmax({coding.level(0) * coding.scales.first, coding.level(0) * coding.scales.last(),
                     coding.level(coding.last_code()) * coding.scales.first,
                     coding.level(coding.last_code()) * coding.scales.last()});
    return {.code_bits = coding.code_bits,
            .group_weights = coding.group_weights,
            .largest_level = largest,
            .scale_kind = coding.scale_kind,
            .has_table = tabled,
            .has_shifts = coding.shift != 0,
            .has_minimums = coding.has_minimums(),
            .has_nibble_scales = coding.has_nibble_scales(),
            .has_shifts_in_scales = coding.has_shifts_in_scales(),
            .folds_exactly = coding.has_integer_scales() && !tabled && coding.shift == 0 &&
                             least >= -127 && most <= 128};
  }
  constexpr bool operator==(const PanelLayout&) const = default;

  constexpr bool has_integer_scales() const { return tileq::has_integer_scales(scale_kind); }
  constexpr bool has_runs() const { return scale_kind == ScaleKind::kFloatPerGroup; }
  constexpr bool has_real_levels() const { return has_runs() && has_table; }
  // A tile takes these unrounded, a piece to a run.
  constexpr bool has_uniform_runs() const { return has_runs() && !has_table; }
  constexpr int groups() const { return kSpanWeights / group_weights; }
  constexpr bool has_shift_bits() const { return has_shifts && !has_shifts_in_scales; }
  constexpr bool has_integer_minimums() const { return has_minimums && has_integer_scales(); }
  constexpr int scale_bytes() const { return has_nibble_scales ? groups() / 2 : groups(); }
  constexpr int low_bits() const {
    return static_cast<int>(std::bit_floor(static_cast<unsigned>(code_bits)));
  }
  constexpr int high_bits() const { return code_bits - low_bits(); }

  constexpr int minimum_scale_at() const {
    return scale_kind == ScaleKind::kHalfPerSpan ? kHalvesBytes : 0;
  }
  constexpr int shifts_at() const {
    return minimum_scale_at() + (has_integer_minimums() ? kHalvesBytes : 0);
  }
  constexpr int scales_at() const { return shifts_at() + (has_shift_bits() ? 2 * groups() : 0); }
  constexpr int minimums_at() const {
    return scales_at() + (has_integer_scales() ? kPanelRows * scale_bytes() : 0);
  }
  constexpr int units_at() const {
    return minimums_at() + (has_integer_minimums() ? kPanelRows * scale_bytes() : 0);
  }

  constexpr int low_plane_at() const {
    return scale_kind == ScaleKind::kHalfPerGroup ? (has_minimums ? 2 : 1) * kHalvesBytes : 0;
  }
  constexpr int high_plane_at() const { return low_plane_at() + low_bits() * kVectorBytes; }
  constexpr int unit_bytes() const { return low_plane_at() + code_bits * kVectorBytes; }

  // Only spans without integer scales can be short.
  constexpr int panel_bytes(int units, int runs_bytes) const {
    return units == 0 ? 0 : runs_bytes + units_at() + units * unit_bytes();
  }
  constexpr int strips_at() const {
    return scale_kind == ScaleKind::kFloatPerRow ? 4 * kBlockRows : 0;
  }
  constexpr int64_t strip_bytes(int64_t columns, int runs_bytes) const {
    return columns / kSpanWeights * panel_bytes(kSpanUnits, runs_bytes) +
           panel_bytes(static_cast<int>(columns % kSpanWeights / kUnitWeights), runs_bytes);
  }
  // The panel of a row, for the span that starts at column `first`.
  constexpr int64_t panel_at(int row, int64_t first, int64_t strip_bytes, int runs_bytes) const {
    return strips_at() + row / kPanelRows * strip_bytes +
           first / kSpanWeights * panel_bytes(kSpanUnits, runs_bytes);
  }
  // Whether level + offset can be 128 or more.
  constexpr bool has_wide_values() const {
    return (has_table && largest_level > 63) || code_bits == 8;
  }
};

// Where a grouped format's scales lie in a panel. Other formats have no runs.
struct Runs {
  explicit Runs(const Coding& coding);

  int at(int unit) const { return (unit >> unit_bits) * stride; }

  int unit_bits = 0;  // A run is 2^this units.
  int zeros_at = 0;
  int stride = 0;
  int bytes = 0;
};

// Unpackers yield level + shift + offset as an unsigned byte, which is what the multiply-add
// instructions take. Without a table, that is the code itself, and zero points are left to the
// kernels.
struct Levels {
  Levels(const Coding& source, Isa isa);
  static int offset_of(const Coding& source) {
    if (!source.table.empty()) return PanelLayout::table_bound(source) + 1;
    // So that a tile can add offset - zero point to a code, and stay positive.
    return source.has_zeros ? std::min(source.last_code(), 128) : source.zero_code;
  }

  alignas(64) std::array<uint8_t, 64> table{};  // Repeated to fill it.
  int offset;
  float unit;  // What real levels were multiplied by, or 1. See direct_chain_weights.
  Coding coding;
  PanelLayout layout;
  Runs runs;
};

// Four streams of memory that will be needed soon, to be asked for bit by bit while a kernel works.
// All at once, they would stall the core. It need not point at valid memory.
struct Lookahead {
  const uint8_t* next = nullptr;  // In the first stream, like `end`.
  const uint8_t* end = nullptr;
  int64_t stride = 0;  // From one stream to the next.
  int64_t step = 64;   // From one line of a stream to its next.

  TILEQ_INLINE void fetch_line() {
    for (int s = 0; s < kBlockStrips; ++s) __builtin_prefetch(next + s * stride);
    next += step;
  }
  // At least the next `bytes` of streams whose lines are adjacent.
  TILEQ_INLINE void fetch(int bytes) {
    for (int line = 0; line < bytes; line += 64) {
      for (int s = 0; s < kBlockStrips; ++s) __builtin_prefetch(next + s * stride + line);
    }
    next += bytes;
  }
};

struct Block {
  const uint8_t* bytes;
  int64_t columns;
  int64_t strip_bytes;
  const Levels* levels;

  // The span after the one that starts at column `first`, or else the next block's first.
  TILEQ_INLINE Lookahead after(int64_t first) const {
    const PanelLayout& layout = levels->layout;
    const int panel_bytes = layout.panel_bytes(kSpanUnits, levels->runs.bytes);
    const uint8_t* next = bytes + layout.strips_at() +
                          (first + kSpanWeights < columns ? (first / kSpanWeights + 1) * panel_bytes
                                                          : kBlockStrips * strip_bytes);
    return {next, next + panel_bytes, strip_bytes};
  }
};

// Fills the panel of the span at column `first`, from `row` on. Rows whose terms are missing must
// be zeroed already, and then decode to zero.
void pack_panel(const Levels& levels, std::span<const Terms> rows, int row, int64_t first,
                int64_t columns, uint8_t* block);
Terms unpack_span(const Block& block, int row, int64_t first);

}  // namespace tileq::cpu
