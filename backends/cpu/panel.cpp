#include "backends/cpu/panel.h"

#include <cmath>
#include <cstring>

#include "quants/decode.h"
#include "quants/encode.h"

namespace tileq::cpu {
namespace {

// `plane` is the first slice's. A row's lanes are made side by side, which vectorizes, and only
// then spread out.
template <int kBits>
void pack_plane(std::span<const Terms> rows, int code_bit, int64_t slices, int slice_bytes,
                uint8_t* plane) {
  constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x01010101U;
  constexpr int kSlots = 8 / kBits;
  std::array<std::array<uint32_t, size_t{kSpanSlices} * kBits>, kPanelRows> lanes;
  std::fill(lanes.begin() + std::ssize(rows), lanes.end(), typename decltype(lanes)::value_type{});
  for (size_t row = 0; row < rows.size(); ++row) {
    const uint8_t* codes = rows[row].codes.data();
#pragma omp simd
    for (size_t i = 0; i < lanes[row].size(); ++i) {
      uint32_t lane = 0;
      for (int slot = 0; slot < kSlots; ++slot) {
        // The inverse of plane_place.
        const size_t index =
            kBits == 4 ? i + (i & ~size_t{3}) + size_t{4} * slot : i * kSlots + slot;
        const auto step = load_as<uint32_t>(codes + index * kStepWeights);
        lane |= ((step >> code_bit) & kMask) << (slot * kBits);
      }
      lanes[row][i] = lane;
    }
  }
  for (int64_t i = 0; i < slices * kBits; ++i) {
    uint8_t* vector = plane + i / kBits * slice_bytes + i % kBits * kVectorBytes;
    for (int64_t row = 0; row < kPanelRows; ++row) store_as(vector + 4 * row, lanes[row][i]);
  }
}

template <class... Arguments>
void pack_plane(int bits, const Arguments&... arguments) {
  if (bits == 1) pack_plane<1>(arguments...);
  if (bits == 2) pack_plane<2>(arguments...);
  if (bits == 4) pack_plane<4>(arguments...);
  if (bits == 8) pack_plane<8>(arguments...);
}

using GroupBytes = std::array<uint8_t, kMaxSpanGroups>;

// `to` is one row's place in the first group.
void spread(GroupBytes bytes, const PanelLayout& layout, uint8_t* to) {
  for (size_t u = 0; layout.has_nibble_scales() && u < kSpanSlices; ++u) {
    bytes[u] = static_cast<uint8_t>(bytes[2 * u] | bytes[2 * u + 1] << 4);
  }
  for (int64_t first = 0; first < layout.scale_bytes(); first += 4) {
    for (int64_t g = first; g < first + 4; ++g) to[g * kPanelRows] = bytes[g];
  }
}

uint8_t group_field(const PanelLayout& layout, const uint8_t* from, int64_t group) {
  if (!layout.has_nibble_scales()) return from[group * kPanelRows];
  return from[group / 2 * kPanelRows] >> (group % 2 * 4) & 15;
}

void pack_integer_scales(const Levels& levels, std::span<const Terms> rows, uint8_t* panel) {
  const PanelLayout layout = levels.layout;
  const IntegerScales scales = levels.coding.integer_scales();
  std::array<uint16_t, kSpanOctets> shifts{};
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const Terms& terms = rows[row];
    GroupBytes values;
    for (int g = 0; g < kMaxSpanGroups; ++g) {
      values[g] = static_cast<uint8_t>(scales.value(terms.scale_codes[g]));
      if (layout.has_shifts_in_scales) values[g] ^= terms.shifted[g] ^ 1;
    }
    for (int i = 0; i < kSpanOctets; ++i) shifts[i] |= terms.shifted[i] << row;
    spread(layout.has_nibble_scales() ? terms.scale_codes : values, layout,
           panel + layout.scales_at() + row);
    if (layout.scale_kind == ScaleKind::kHalfPerSpan)
      store_as(panel + 2 * row, to_half(terms.scale));
    if (!layout.has_minimums) continue;
    store_as(panel + layout.minimum_scale_at() + 2 * row, to_half(terms.minimum_scale));
    spread(terms.minimums, layout, panel + layout.minimums_at() + row);
  }
  std::memcpy(panel + layout.shifts_at(), shifts.data(), size_t{2} * layout.shift_bits());
}

void pack_float_scales(const Levels& levels, const Terms& terms, int64_t row, int slices,
                       uint8_t* panel) {
  const FloatGroups& float_groups = levels.float_groups;
  if (levels.layout.has_power_scales()) {
    for (int64_t u = 0; u < slices; ++u)
      panel[levels.layout.scales_at() + u * kPanelRows + row] = power_field(terms.float_scales[u]);
    return;
  }
  if (levels.layout.has_e4m3_scales()) {
    for (int64_t g = 0; g < slices * kSliceWeights / E4m3Scales::kGroupWeights; ++g)
      panel[levels.layout.scales_at() + g * kPanelRows + row] = e4m3_field(terms.float_scales[g]);
    return;
  }
  if (!levels.layout.has_float_groups()) {
    const int64_t stride = levels.layout.slice_bytes();
    for (int u = 0; u < slices; ++u) {
      uint8_t* scale = panel + u * stride + 2 * row;
      store_as(scale, to_half(terms.float_scales[u]));
      if (levels.layout.has_minimums)
        store_as(scale + kHalvesBytes, to_half(terms.float_minimums[u]));
    }
    return;
  }
  for (int u = 0; u < slices; u += 1 << float_groups.slice_bits) {
    store_float(float_groups.scale_type, terms.float_scales[u],
                panel + float_groups.at(u) + row * element_bytes(float_groups.scale_type));
    if (float_groups.has_zeros)
      panel[float_groups.at(u) + float_groups.zeros_at + row] = terms.zeros[u];
  }
}

uint32_t read_step(int bits, const uint8_t* plane, int64_t step) {
  if (bits == 0) return 0;
  const auto [vector, bit] = plane_place(bits, static_cast<int>(step));
  const auto lane = load_as<uint32_t>(plane + int64_t{vector} * kVectorBytes);
  return (lane >> bit) & (((1U << bits) - 1) * 0x01010101U);
}

}  // namespace

FloatGroups::FloatGroups(const Coding& coding) {
  if (!coding.has<FloatScales>()) return;
  const auto scales = coding.get<FloatScales>();
  scale_type = scales.type;
  has_zeros = coding.has<ZeroPoints>();
  slice_bits = std::countr_zero(static_cast<unsigned>(scales.weights / kSliceWeights));
  zeros_at = kPanelRows * element_bytes(scale_type);
  stride = zeros_at + (has_zeros ? kPanelRows : 0);
  bytes = at(kSpanSlices);
}

Levels::Levels(const Coding& source, bool split_sums)
    : offset(offset_of(source)),
      table_scale(table_scale_of(source, split_sums)),
      shift(source.shift()),
      first_scale(source.integer_scales().first),
      unit(source.integer_scales().unit),
      exact(source.get<RealLevels>().exact.data()),
      book(source.has<Codebook>() ? std::make_unique<BookTables>(source, offset) : nullptr),
      coding(source),
      layout(PanelLayout::of(source)),
      float_groups(source),
      panel_bytes(
          source.group_weights() == 0 ? 0 : layout.panel_bytes(kSpanSlices, float_groups.bytes)) {
  for (int code = 0; code < std::ssize(nibble_scales); ++code)
    nibble_scales[code] = static_cast<float>(first_scale + layout.nibble_step * code);
  for (int i = 0; i < std::ssize(table); ++i) {
    const int code = i & coding.last_code();
    const int64_t level =
        exact == nullptr ? coding.level(code) : std::lround(exact[code] * table_scale);
    table[i] = static_cast<uint8_t>(level + offset);
  }
  for (int odd = 0; odd < 2; ++odd) {
    for (int i = 0; i < std::ssize(table); ++i)
      two_step_tables[odd][i] = table[(i >> (2 * odd) & 3) | (i >> (4 + odd) & 1) << 2];
  }
}

void pack_panel(const Levels& levels, std::span<const Terms> rows, int64_t first, int64_t columns,
                uint8_t* row_panel) {
  const PanelLayout& layout = levels.layout;
  const int groups_bytes = levels.float_groups.bytes;
  const int slices = span_weights(columns, first) / kSliceWeights;
  uint8_t* panel = row_panel + levels.panel_at(first);
  if (layout.has_integer_scales()) pack_integer_scales(levels, rows, panel);
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    if (layout.scale_kind == ScaleKind::kFloatPerRow) store_as(row_panel + 4 * r, rows[r].scale);
    if (!layout.has_integer_scales()) pack_float_scales(levels, rows[r], r, slices, panel);
  }
  uint8_t* slice = panel + groups_bytes + layout.slices_at();
  if (layout.has_codewords()) return pack_codewords(levels, rows, slices, slice);
  pack_plane(layout.low_bits(), rows, 0, slices, layout.slice_bytes(),
             slice + layout.low_plane_at());
  pack_plane(layout.high_bits(), rows, layout.low_bits(), slices, layout.slice_bytes(),
             slice + layout.high_plane_at());
}

Terms unpack_span(const Block& block, int row, int64_t first) {
  const Coding& coding = block.levels->coding;
  const PanelLayout layout = block.levels->layout;
  const int64_t lane = row % kPanelRows;
  const FloatGroups& float_groups = block.levels->float_groups;
  const int slices = span_weights(block.columns, first) / kSliceWeights;
  const uint8_t* panel = block.row_panel(row) + block.levels->panel_at(first);
  const auto half_of = [&](const uint8_t* halves) {
    return to_float(load_as<Half>(halves + 2 * lane));
  };
  Terms terms;
  if (layout.scale_kind == ScaleKind::kFloatPerRow) {
    terms.scale = load_as<float>(block.row_panel(row) + 4 * lane);
  }
  if (layout.scale_kind == ScaleKind::kHalfPerSpan) terms.scale = half_of(panel);
  if (layout.has_integer_minimums())
    terms.minimum_scale = half_of(panel + layout.minimum_scale_at());
  for (int64_t i = 0; i < layout.shift_bits(); ++i)
    terms.shifted[i] = (panel[layout.shifts_at() + 2 * i + lane / 8] >> (lane % 8)) & 1;
  for (int64_t g = 0; layout.has_integer_scales() && g < layout.groups(); ++g) {
    uint8_t scale = group_field(layout, panel + layout.scales_at() + lane, g);
    if (layout.has_shifts_in_scales) {
      terms.shifted[g] = scale & 1;
      scale |= 1;
    }
    terms.scale_codes[g] = layout.has_nibble_scales()
                               ? scale
                               : coding.integer_scales().code(static_cast<int8_t>(scale));
    if (layout.has_minimums)
      terms.minimums[g] = group_field(layout, panel + layout.minimums_at() + lane, g);
  }
  for (int64_t g = 0; layout.has_e4m3_scales() && g < slices * kSliceWeights / layout.group_weights;
       ++g) {
    terms.float_scales[g] =
        kE4m3[group_field(layout, panel + layout.scales_at() + lane, g)] * E4m3Scales::kUnit;
  }
  if (layout.has_codewords()) {
    unpack_codewords(*block.levels, panel + layout.slices_at(), slices, lane, terms);
    return terms;
  }
  for (int64_t u = 0; u < slices; ++u) {
    const uint8_t* slice =
        panel + float_groups.bytes + layout.slices_at() + u * layout.slice_bytes();
    if (layout.scale_kind == ScaleKind::kHalfPerGroup) terms.float_scales[u] = half_of(slice);
    if (layout.has_power_scales()) {
      const uint32_t field = group_field(layout, panel + layout.scales_at() + lane, u);
      terms.float_scales[u] = std::bit_cast<float>(field << 23) * kPowerUnit;
    }
    if (coding.has<HalfMinimums>()) terms.float_minimums[u] = half_of(slice + kHalvesBytes);
    if (layout.has_float_groups()) {
      const uint8_t* float_group = panel + float_groups.at(static_cast<int>(u));
      terms.float_scales[u] = load_float(
          float_groups.scale_type, float_group + lane * element_bytes(float_groups.scale_type));
      terms.zeros[u] = float_groups.has_zeros ? float_group[float_groups.zeros_at + lane]
                                              : static_cast<uint8_t>(coding.zero_code());
    }
    for (int64_t step = 0; step < kSliceSteps; ++step) {
      const uint32_t low =
          read_step(layout.low_bits(), slice + layout.low_plane_at() + 4 * lane, step);
      const uint32_t high =
          read_step(layout.high_bits(), slice + layout.high_plane_at() + 4 * lane, step);
      store_as(&terms.codes[u * kSliceWeights + step * kStepWeights],
               low | high << layout.low_bits());
    }
  }
  return terms;
}

}  // namespace tileq::cpu
