// How a matrix lies on the device. It is cut without loss into tiles of 16 rows by 128 columns, and
// padded with zeros. Two tiles, one above the other, are a warp's work and lie together:
//
//   matrix:     row panel of 32 rows, ...
//   row panel:  upper tile, lower tile, upper, lower, ...
//   tile:       low plane  [high plane]  group scales  [minimums or zero points]  [fp16 scales]
//               [shift bits]
//
// A slice is 32 columns of a row. Its octet t is columns 4t to 4t + 3 and the four 16 further on,
// which is what lane t of a row gives to one mma. A plane of b bits has b words for each slice. The
// eight fields of octet t lie in word t % b, one in each nibble, from bit t / b * b of it.
//
// Codewords take the place of those two planes:
//
//   planes of 8, 4, 2 or 1 bits of each code, lowest first  [signs]  group scales  [fp16 scales]
//
// Lane 4g + t has slice t of rows g and g + 8, and the planes are in the order of the lanes. Four
// consecutive codes are a quartet, whose fields lie in the four bytes of one word. The signs of a
// slice are one word.
//
// A lane serves rows g and g + 8, so their scales lie side by side.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/method.h"
#include "backends/scale_packing.h"
#include "quants/format.h"

namespace tileq::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 128;
inline constexpr int kSliceColumns = 32;
inline constexpr int kTileSlices = kTileColumns / kSliceColumns;
inline constexpr int kRowPanelTiles = 2;
inline constexpr int kRowPanelHeight = kRowPanelTiles * kTileRows;

// What unpackers are compiled for: the shape of a format, without its table. Offsets are in bytes
// from the start of a tile.
struct Layout {
  Element element = Element::kCoded;
  int code_bits = 0;
  int group_weights = 0;
  int offset = 0;         // Added to every level, to make it an unsigned byte.
  int largest_level = 0;  // A bound on |level + shift|.
  int shift = 0;
  ScaleKind scale_kind = ScaleKind::kHalfPerGroup;
  bool has_table = false;
  bool has_minimums = false;
  bool folds = false;
  int scale_slices = 1;  // How many slices share a scale.
  bool has_zeros = false;
  bool has_nibble_scales = false;  // They and their minimums are then kept as codes...
  int first_scale = 0;             // ...which count from this.
  int scale_step = 1;
  float unit = 1;  // See IntegerScales.
  bool has_shifts_in_scales = false;
  int code_weights = 1;  // Or a codeword of 4 or 8.
  bool is_trellis = false;
  bool has_signs = false;

  static constexpr Layout of(const Format& format) {
    if (format.element == Element::kFloat8) return {Element::kFloat16};  // Widened as it is packed.
    if (!format.is_coded()) return {format.element};
    const Coding& coding = format.coding;
    if (coding.has<FloatScales>()) return of_grouped(coding);
    if (coding.has_codewords()) return of_codewords(coding);
    const bool tabled = coding.has_table();
    return {.code_bits = coding.code_bits(),
            .group_weights = coding.group_weights(),
            .offset = tabled ? 128 : coding.zero_code(),
            .largest_level = coding.largest_level(),
            .shift = coding.shift(),
            .scale_kind = coding.scale_kind(),
            .has_table = tabled,
            .has_minimums = coding.has_minimums(),
            .folds = folds_by_default(coding) && !coding.has_minimums(),
            .has_nibble_scales = tileq::has_nibble_scales(coding),
            .first_scale = tileq::has_nibble_scales(coding) ? coding.integer_scales().first : 0,
            .unit = coding.integer_scales().unit,
            .has_shifts_in_scales = tileq::has_shifts_in_scales(coding)};
  }
  // To keep the kernels few, scales are always fp32, uniform codes always have zero points, and
  // only the common sizes of float group are told apart. A narrow code's zero point is a shift of
  // (offset - zero point), and an 8-bit one's is a minimum. Codes of one bit are kept in two, times
  // their step.
  static constexpr Layout of_grouped(const Coding& coding) {
    const bool tabled = coding.has_table();
    const int bits = std::max(coding.code_bits(), 2);
    const bool narrow = bits < 8;
    int slices =
        std::min(coding.get<FloatScales>().weights / kSliceColumns, tabled ? 2 : kTileSlices);
    if (slices == 2 && bits != 4) slices = 1;
    const int offset = tabled || !narrow ? 128 : (1 << bits) - 1;
    return {.code_bits = bits,
            .group_weights = kSliceColumns,
            .offset = offset,
            .largest_level = tabled ? 127 : offset,
            .shift = narrow && !tabled ? 1 : 0,
            .scale_kind = coding.scale_kind(),
            .has_table = tabled,
            .has_minimums = !narrow,
            .folds = tabled ? slices > 1 : narrow && slices == kTileSlices,
            .scale_slices = slices,
            .has_zeros = !tabled};
  }
  // Two codes of pairs are joined into one, so that a look-up always yields a word. A shift that is
  // not in a scale is a further bit of each code.
  static constexpr Layout of_codewords(const Coding& coding) {
    const IntegerScales scales = coding.integer_scales();
    const int weights = std::max(coding.code_weights(), 4);
    const bool in_scales = coding.has<GroupShift>() && scales.first == 1 && scales.step == 2;
    const bool nibbles = !scales.has_table && scales.count <= (in_scales ? 8 : 16);
    const bool counts = nibbles && !in_scales;
    return {.code_bits = coding.code_bits() * weights / coding.code_weights() +
                         (coding.shift() != 0 && !in_scales ? 1 : 0),
            .group_weights = coding.group_weights(),
            .offset = 128,
            // With 127, folding leaves the group of the largest scale as it is.
            .largest_level = coding.has<Trellis>() ? 127 : coding.largest_level(),
            .shift = coding.shift(),
            .scale_kind = coding.scale_kind(),
            .folds = true,
            .has_nibble_scales = nibbles,
            .first_scale = counts ? scales.first : 0,
            .scale_step = counts ? scales.step : 1,
            .unit = scales.unit,
            .has_shifts_in_scales = in_scales,
            .code_weights = weights,
            .is_trellis = coding.has<Trellis>(),
            .has_signs = coding.has_signs()};
  }
  constexpr bool operator==(const Layout&) const = default;

  constexpr bool is_coded() const { return element == Element::kCoded; }
  constexpr int tile_bytes() const {
    if (is_coded()) return shifts_at() + (has_shift_bits() ? kTileRows : 0);
    return normalizers_at() + (element == Element::kFloat16 ? 0 : 4 * kTileRows);
  }
  constexpr int row_panel_bytes() const { return kRowPanelTiles * tile_bytes(); }
  static constexpr int64_t tile_index(int64_t row, int64_t tile_column, int64_t tile_columns) {
    return (row / kRowPanelHeight * tile_columns + tile_column) * kRowPanelTiles +
           row / kTileRows % kRowPanelTiles;
  }
  constexpr int64_t tile_at(int64_t row, int64_t tile_column, int64_t tile_columns) const {
    return tile_index(row, tile_column, tile_columns) * tile_bytes();
  }
  static constexpr int paired(int row) { return row % 8 * 2 + row / 8; }

  constexpr int low_bits() const { return code_bits < 4 ? 2 : 4; }
  constexpr int high_bits() const { return code_bits - low_bits(); }
  // Small tables are searched with byte permutes, whose selectors are consecutive nibbles.
  // Otherwise the halves of an octet alternate, so that a mask leaves four bytes.
  constexpr bool has_selectors() const { return has_table && code_bits <= 5; }
  constexpr int nibble_of(int field) const {
    return has_selectors() ? field : field % 4 * 2 + field / 4;
  }
  // Slices are shuffled so that eight rows' copies of one slice fall in different banks.
  static constexpr int slice_slot(int row, int slice) { return row * 4 + (slice ^ (row / 2 % 4)); }
  constexpr int low_at(int row, int slice) const { return slice_slot(row, slice) * 4 * low_bits(); }
  constexpr int high_at(int row, int slice) const {
    return plane_bytes(low_bits()) + slice_slot(row, slice) * 4 * high_bits();
  }

  constexpr bool has_codewords() const { return code_weights > 1; }
  constexpr bool has_octet_shifts() const {
    return has_codewords() && shift != 0 && !has_shifts_in_scales;
  }
  constexpr int index_bits() const { return code_bits - (has_octet_shifts() ? 1 : 0); }
  // An entry of a book is a word: four bytes of level + offset, or else eight nibbles that each
  // name a letter. Such a book ends with the letters: four of level + offset, then the same negated
  // or shifted, and padding.
  constexpr bool has_book() const { return has_codewords() && !is_trellis; }
  constexpr bool has_octet_book() const { return has_book() && code_weights == kOctetWeights; }
  constexpr int letters_at() const { return has_book() ? 4 << index_bits() : 0; }
  // Kernels copy a book to the start of shared memory. A table too large for permutes is one too.
  constexpr int book_bytes() const {
    if (has_table && !has_selectors()) return 1 << code_bits;
    return letters_at() + (has_octet_book() ? 16 : 0);
  }
  constexpr int slice_codes() const { return kSliceColumns / code_weights; }
  // Of the plane that starts at bit `first` of the codes.
  constexpr int code_plane_bits(int first) const {
    const int rest = code_bits - first;
    return rest >= 8 ? 8 : rest >= 4 ? 4 : rest >= 2 ? 2 : 1;
  }
  constexpr int code_plane_at(int first) const { return plane_bytes(first) / code_weights; }
  constexpr int signs_at() const { return code_plane_at(code_bits); }
  // These two count bits from the start of the tile. Signs lie where the unpacker's bytes or
  // selectors want them.
  constexpr int code_field_at(int first, int row, int column) const {
    const int code = lane_slot(row, column) * slice_codes() + column % kSliceColumns / code_weights;
    const int in_bytes = code / 4 * code_plane_bits(first);
    return 8 * (code_plane_at(first) + in_bytes / 8 * 4 + code % 4) + in_bytes % 8;
  }
  constexpr int sign_at(int row, int column) const {
    const int j = column % kSliceColumns;
    return 8 * signs_at() + 32 * lane_slot(row, column) +
           (has_octet_book() ? j % 8 * 4 + j / 8 : j % 4 * 8 + j / 4);
  }

  constexpr bool has_integer_scales() const { return tileq::has_integer_scales(scale_kind); }
  constexpr bool has_power_scales() const { return scale_kind == ScaleKind::kPowerPerGroup; }
  constexpr bool has_e4m3_scales() const { return scale_kind == ScaleKind::kE4m3PerGroup; }
  constexpr bool is_grouped() const { return scale_kind == ScaleKind::kFloatPerGroup; }
  constexpr bool has_shift_bits() const {
    return shift != 0 && !has_zeros && !has_shifts_in_scales && !has_codewords();
  }
  constexpr bool has_minimum_scales() const { return has_minimums && has_integer_scales(); }
  constexpr int slice_groups() const { return kSliceColumns / group_weights; }
  // For few tokens, rescaling every 16 weights takes a quarter more instructions than making fp16.
  // That also takes a zero point off 8-bit codes for nothing, where int8 needs another mma.
  constexpr bool has_narrow_direct_kernel() const {
    return is_coded() && !has_codewords() && slice_groups() == 1 && !(has_zeros && has_minimums);
  }
  // Two scales and two minimums for each slice leave no registers for many tokens' sums.
  constexpr bool has_wide_direct_kernel() const {
    return is_coded() && !has_codewords() && !(has_minimums && slice_groups() > 1);
  }
  constexpr int group_slot(int row, int slice, int group) const {
    return ((row % 8 * kTileSlices + slice) / scale_slices * 2 + row / 8) * slice_groups() + group;
  }
  constexpr int groups() const { return kTileRows * kTileSlices * slice_groups() / scale_slices; }
  constexpr int scale_bits() const {
    if (has_integer_scales()) return has_nibble_scales ? 4 : 8;
    if (has_power_scales() || has_e4m3_scales()) return 8;
    return is_grouped() ? 32 : 16;
  }
  constexpr int minimum_bits() const { return has_zeros ? 8 : has_minimums ? scale_bits() : 0; }
  constexpr int group_scales_at() const { return signs_at() + (has_signs ? plane_bytes(1) : 0); }
  constexpr int minimums_at() const { return group_scales_at() + groups() * scale_bits() / 8; }
  constexpr int scales_at() const { return minimums_at() + groups() * minimum_bits() / 8; }
  constexpr int minimum_scales_at() const {
    return scales_at() + (scale_kind == ScaleKind::kHalfPerSpan ? 2 * kTileRows : 0);
  }
  constexpr int shifts_at() const {
    return minimum_scales_at() + (has_minimum_scales() ? 2 * kTileRows : 0);
  }

  // A float tile is in the order in which lanes read it, 16 bytes at a time. BF16 and F32 add, for
  // each row, a power of two that brings it into the range of fp16.
  constexpr int element_bytes() const { return element == Element::kFloat32 ? 4 : 2; }
  constexpr int element_at(int row, int column) const {
    const int byte = column % kSliceColumns * element_bytes();
    const int lane = row % 8 * kTileSlices + column / kSliceColumns;
    return ((byte / 16 * 2 + row / 8) * kWarpLanes + lane) * 16 + byte % 16;
  }
  constexpr int normalizers_at() const { return plane_bytes(8 * element_bytes()); }

 private:
  static constexpr int lane_slot(int row, int column) {
    return (row % 8 * kTileSlices + column / kSliceColumns) * 2 + row / 8;
  }
  static constexpr int plane_bytes(int bits) { return kTileRows * kTileColumns * bits / 8; }
};

}  // namespace tileq::cuda
