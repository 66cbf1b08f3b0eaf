#include "backends/cpu/panel.h"

#include <cmath>

#include "quants/decode.h"
#include "quants/encode.h"

namespace tileq::cpu {
namespace {

// `plane` points at one row's lane. Works on the four codes of a step at once.
template <int kBits>
void pack_plane(const uint8_t* codes, int code_bit, uint8_t* plane) {
  constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x01010101U;
  constexpr int kSlots = 8 / kBits;
  for (int64_t vector = 0; vector < kBits; ++vector) {
    uint32_t lane = 0;
    for (int slot = 0; slot < kSlots; ++slot) {
      const auto step = load_as<uint32_t>(codes + (vector * kSlots + slot) * kStepWeights);
      lane |= ((step >> code_bit) & kMask) << (slot * kBits);
    }
    store_as(plane + vector * kVectorBytes, lane);
  }
}

void pack_plane(int bits, const uint8_t* codes, int code_bit, uint8_t* plane) {
  if (bits == 1) pack_plane<1>(codes, code_bit, plane);
  if (bits == 2) pack_plane<2>(codes, code_bit, plane);
  if (bits == 4) pack_plane<4>(codes, code_bit, plane);
  if (bits == 8) pack_plane<8>(codes, code_bit, plane);
}

uint32_t read_step(int bits, const uint8_t* plane, int64_t step) {
  if (bits == 0) return 0;
  const auto lane = load_as<uint32_t>(plane + step * bits / 8 * kVectorBytes);
  return (lane >> (step * bits % 8)) & (((1U << bits) - 1) * 0x01010101U);
}

}  // namespace

Runs::Runs(const Coding& coding) {
  if (!coding.is_grouped()) return;
  unit_bits = std::countr_zero(static_cast<unsigned>(coding.scale_weights / kUnitWeights));
  zeros_at = kPanelRows * element_bytes(coding.scale_type);
  stride = zeros_at + (coding.has_zeros ? kPanelRows : 0);
  bytes = at(kSpanUnits);
}

Levels::Levels(const Coding& source, Isa isa)
    : offset(offset_of(source)),
      unit(isa == Isa::kAvx2 ? source.narrow_table_unit : source.table_unit),
      coding(source),
      runs(source) {
  for (int i = 0; i < std::ssize(table); ++i) {
    const int code = i & coding.last_code();
    const int64_t level = coding.exact_table.empty() ? coding.level(code)
                                                     : std::lround(coding.exact_table[code] * unit);
    table[i] = static_cast<uint8_t>(level + offset);
  }
}

void pack_span(const Levels& levels, const Terms& terms, int row, int64_t first, int count,
               uint8_t* panel) {
  const Coding& coding = levels.coding;
  const Runs& runs = levels.runs;
  const PanelLayout layout = PanelLayout::of(coding);
  const int64_t lane = row;
  uint8_t* span = panel + layout.span_at(first, runs.bytes);
  if (layout.scale_kind == ScaleKind::kFloatPerRow) store_as(panel + 4 * lane, terms.scale);
  if (layout.scale_kind == ScaleKind::kHalfPerSpan) store_as(span + 2 * lane, to_half(terms.scale));
  if (layout.has_minimums) {
    store_as(span + layout.minimum_scale_at() + 2 * lane, to_half(terms.minimum_scale));
  }
  for (int64_t g = 0; layout.has_integer_scales() && g < layout.groups(); ++g) {
    if (layout.has_shifts) {
      span[layout.shifts_at() + 2 * g + row / 8] |= terms.shifted[g] << (row % 8);
    }
    span[layout.scales_at() + g * kPanelRows + row] =
        static_cast<uint8_t>(coding.scales.value(terms.scale_codes[g]));
    if (layout.has_minimums) span[layout.minimums_at() + g * kPanelRows + row] = terms.minimums[g];
  }
  for (int u = 0; layout.has_runs() && u < count / kUnitWeights; u += 1 << runs.unit_bits) {
    store_float(coding.scale_type, terms.float_scales[u],
                span + runs.at(u) + lane * element_bytes(coding.scale_type));
    if (coding.has_zeros) span[runs.at(u) + runs.zeros_at + row] = terms.zeros[u];
  }
  for (int64_t u = 0; u < count / kUnitWeights; ++u) {
    uint8_t* unit = span + runs.bytes + layout.units_at() + u * layout.unit_bytes();
    const uint8_t* codes = &terms.codes[u * kUnitWeights];
    if (layout.scale_kind == ScaleKind::kHalfPerGroup)
      store_as(unit + 2 * lane, to_half(terms.float_scales[u]));
    pack_plane(layout.low_bits(), codes, 0, unit + layout.low_plane_at() + 4 * lane);
    pack_plane(layout.high_bits(), codes, layout.low_bits(),
               unit + layout.high_plane_at() + 4 * lane);
  }
}

Terms unpack_span(const Panel& panel, int row, int64_t first) {
  const Coding& coding = panel.levels->coding;
  const PanelLayout layout = PanelLayout::of(coding);
  const int64_t lane = row;
  const Runs& runs = panel.levels->runs;
  const uint8_t* span = panel.bytes + layout.span_at(first, runs.bytes);
  const auto half_of = [&](const uint8_t* halves) {
    return to_float(load_as<Half>(halves + 2 * lane));
  };
  Terms terms;
  if (layout.scale_kind == ScaleKind::kFloatPerRow) {
    terms.scale = load_as<float>(panel.bytes + 4 * lane);
  }
  if (layout.scale_kind == ScaleKind::kHalfPerSpan) terms.scale = half_of(span);
  if (layout.has_minimums) terms.minimum_scale = half_of(span + layout.minimum_scale_at());
  for (int64_t g = 0; layout.has_integer_scales() && g < layout.groups(); ++g) {
    if (layout.has_shifts) {
      terms.shifted[g] = (span[layout.shifts_at() + 2 * g + row / 8] >> (row % 8)) & 1;
    }
    const auto scale = load_as<int8_t>(span + layout.scales_at() + g * kPanelRows + row);
    terms.scale_codes[g] = static_cast<uint8_t>(coding.scales.code(scale));
    if (layout.has_minimums) terms.minimums[g] = span[layout.minimums_at() + g * kPanelRows + row];
  }
  for (int64_t u = 0; u < span_weights(panel.columns, first) / kUnitWeights; ++u) {
    const uint8_t* unit = span + runs.bytes + layout.units_at() + u * layout.unit_bytes();
    if (layout.scale_kind == ScaleKind::kHalfPerGroup) terms.float_scales[u] = half_of(unit);
    if (layout.has_runs()) {
      const uint8_t* run = span + runs.at(static_cast<int>(u));
      terms.float_scales[u] =
          load_float(coding.scale_type, run + lane * element_bytes(coding.scale_type));
      terms.zeros[u] =
          coding.has_zeros ? run[runs.zeros_at + row] : static_cast<uint8_t>(coding.zero_code);
    }
    for (int64_t step = 0; step < kUnitSteps; ++step) {
      const uint32_t low =
          read_step(layout.low_bits(), unit + layout.low_plane_at() + 4 * lane, step);
      const uint32_t high =
          read_step(layout.high_bits(), unit + layout.high_plane_at() + 4 * lane, step);
      store_as(&terms.codes[u * kUnitWeights + step * kStepWeights],
               low | high << layout.low_bits());
    }
  }
  return terms;
}

}  // namespace tileq::cpu
