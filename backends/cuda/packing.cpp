#include "backends/cuda/packing.h"

#include <bit>
#include <cmath>

#include "base/arithmetic.h"
#include "base/half.h"
#include "quants/decode.h"
#include "quants/e4m3.h"

namespace tileq::cuda {
namespace {

// One octet's fields, of up to four bits, each at the bottom of its nibble.
uint32_t octet_fields(const Layout& layout, const uint8_t* codes, int code_bit, int bits) {
  const auto quad = [&](int first) {
    const uint32_t bytes =
        load_as<uint32_t>(codes + first) >> code_bit & ((1U << bits) - 1) * 0x01010101U;
    if (!layout.has_selectors()) return bytes;
    const uint32_t pairs = (bytes | bytes >> 4) & 0x00FF00FF;
    return (pairs | pairs >> 8) & 0xFFFF;
  };
  return quad(0) | quad(16) << (4 * layout.nibble_of(4));
}

void pack_plane(const Layout& layout, const uint8_t* codes, int code_bit, int bits, uint8_t* to) {
  uint32_t words[4] = {};
  for (int t = 0; t < 4; ++t) {
    words[t & (bits - 1)] |= octet_fields(layout, codes + 4 * t, code_bit, bits) << (t & -bits);
  }
  for (int i = 0; i < bits; ++i) store_as(to + 4 * i, words[i]);
}

void pack_codes(const Layout& layout, const uint8_t* codes, int row, int slice, uint8_t* tile) {
  pack_plane(layout, codes, 0, layout.low_bits(), tile + layout.low_at(row, slice));
  if (layout.high_bits() > 0) {
    pack_plane(layout, codes, layout.low_bits(), layout.high_bits(),
               tile + layout.high_at(row, slice));
  }
}

// The slice at weight `first` of a span.
void pack_codewords(const Layout& layout, const Coding& coding, const Terms& terms, int first,
                    int row, uint8_t* tile) {
  const auto set_bits = [&](int at, int value) { tile[at / 8] |= value << (at % 8); };
  for (int j = first; j < first + kSliceColumns; j += layout.code_weights) {
    const int column = j % kTileColumns;
    const int index = j / coding.code_weights();
    int code = terms.wide_code(index);
    if (coding.code_weights() < layout.code_weights) {
      code |= terms.wide_code(index + 1) << coding.code_bits();
    }
    if (layout.has_octet_shifts()) {
      code |= terms.shifted[j / coding.shift_weights()] << layout.index_bits();
    }
    for (int bit = 0; bit < layout.code_bits; bit += layout.code_plane_bits(bit)) {
      set_bits(layout.code_field_at(bit, row, column),
               code >> bit & ((1 << layout.code_plane_bits(bit)) - 1));
    }
    if (!layout.has_signs) continue;
    // A tile's sign says whether to negate the trellis's level, so kernels need not find its size.
    uint32_t state = code + Trellis::kSeedOffset;
    for (int i = 0; i < layout.code_weights; ++i) {
      state *= Trellis::kMultiplier;
      const int negative = layout.is_trellis && Trellis::level(state) < 0 ? 1 : 0;
      const int sign = terms.signs[j / kOctetWeights] >> ((j + i) % kOctetWeights) & 1;
      set_bits(layout.sign_at(row, column + i), sign ^ negative);
    }
  }
}

// A group's scale, and its minimum or zero point, as a tile holds them.
std::pair<uint32_t, uint32_t> group_fields(const Layout& layout, const Coding& coding,
                                           const Terms& terms, int g) {
  if (layout.has_nibble_scales && !layout.has_shifts_in_scales) {
    return {terms.scale_codes[g], terms.minimums[g]};
  }
  if (layout.has_integer_scales()) {
    const int flip = layout.has_shifts_in_scales ? terms.shifted[g] ^ 1 : 0;
    return {static_cast<uint8_t>(coding.integer_scales().value(terms.scale_codes[g]) ^ flip),
            terms.minimums[g]};
  }
  if (layout.has_power_scales()) return {power_field(terms.float_scales[g]), 0};
  if (layout.has_e4m3_scales()) return {e4m3_field(terms.float_scales[g]), 0};
  if (layout.is_grouped()) {
    return {std::bit_cast<uint32_t>(terms.float_scales[g] / coding.get<RealLevels>().scale),
            terms.zeros[g]};
  }
  return {to_half(terms.float_scales[g]).bits, to_half(terms.float_minimums[g]).bits};
}

void set_field(uint8_t* fields, int slot, int bits, uint32_t value) {
  for (int bit = 0; bit < bits; bit += 8) {
    fields[(slot * bits + bit) / 8] |= static_cast<uint8_t>(value >> bit << (slot * bits % 8));
  }
}

// The `count` weights from `first` of a span, into one row of a zeroed tile.
void pack_terms(const Layout& layout, const Coding& coding, const Terms& terms, int first,
                int count, int row, uint8_t* tile) {
  const int paired = Layout::paired(row);
  if (layout.scale_kind == ScaleKind::kHalfPerSpan) {
    store_as(tile + layout.scales_at() + 2 * paired, to_half(terms.scale));
  }
  if (layout.has_minimum_scales()) {
    store_as(tile + layout.minimum_scales_at() + 2 * paired, to_half(terms.minimum_scale));
  }
  const int groups = layout.slice_groups();
  for (int slice = 0, g = first / layout.group_weights; slice < count / kSliceColumns; ++slice) {
    if (layout.has_codewords()) {
      pack_codewords(layout, coding, terms, first + slice * kSliceColumns, row, tile);
    } else {
      pack_codes(layout, &terms.codes[first + slice * kSliceColumns], row, slice, tile);
    }
    for (int group = 0; group < groups; ++group, ++g) {
      const int slot = layout.group_slot(row, slice, group);
      const auto [scale, minimum] = group_fields(layout, coding, terms, g);
      set_field(tile + layout.group_scales_at(), slot, layout.scale_bits(), scale);
      set_field(tile + layout.minimums_at(), slot, layout.minimum_bits(), minimum);
      if (layout.has_shift_bits()) {
        tile[layout.shifts_at() + paired] |= terms.shifted[g] << (slice * groups + group);
      }
    }
  }
}

template <class Element>
float normalizer(const uint8_t* values, int count) {
  float largest = 0x1p-100F;
  for (int j = 0; j < count; ++j) {
    largest =
        std::max(largest, std::fabs(to_float(load_as<Element>(values + j * sizeof(Element)))));
  }
  return std::ldexp(1.0F, std::ilogb(largest) - 14);
}

void pack_floats(const Layout& layout, const uint8_t* values, int count, int row, uint8_t* tile) {
  const int size = layout.element_bytes();
  for (int j = 0; j < count; j += 16 / size) {
    std::memcpy(tile + layout.element_at(row, j), values + j * size,
                std::min(16, (count - j) * size));
  }
  if (layout.element == Element::kFloat16) return;
  store_as(tile + layout.normalizers_at() + 4 * Layout::paired(row),
           size == 4 ? normalizer<float>(values, count) : normalizer<Bfloat>(values, count));
}

// An fp16 holds each exactly.
void pack_e4m3(const Layout& layout, const uint8_t* values, int count, int row, uint8_t* tile) {
  for (int j = 0; j < count; ++j)
    store_as(tile + layout.element_at(row, j), to_half(kE4m3[values[j]]));
}

}  // namespace

std::vector<uint32_t> pack_book(const Layout& layout, const Coding& coding) {
  const auto book = coding.get<Codebook>();
  const int weights = coding.code_weights();
  std::vector<uint32_t> entries(layout.book_bytes() / 4);
  for (int code = 0; code < layout.letters_at() / 4; ++code) {
    for (int j = 0; j < layout.code_weights; ++j) {
      const int part = code >> (j / weights * coding.code_bits()) & coding.last_code();
      const uint32_t digit = Codebook::digit(book.codewords[part], weights, j % weights);
      entries[code] |= layout.has_octet_book()
                           ? digit << (4 * j)
                           : static_cast<uint32_t>(book.letters[digit] + layout.offset) << (8 * j);
    }
  }
  for (size_t i = 0; layout.has_octet_book() && i < book.letters.size(); ++i) {
    const int8_t letter = book.letters[i];
    const int other = layout.has_signs ? -letter : letter + layout.shift;
    entries[layout.letters_at() / 4] |= static_cast<uint32_t>(letter + layout.offset) << (8 * i);
    entries[layout.letters_at() / 4 + 1] |= static_cast<uint32_t>(other + layout.offset) << (8 * i);
  }
  return entries;
}

PackedRow pack_row(const Format& format, const uint8_t* source, int64_t columns, int64_t row,
                   uint8_t* tiles) {
  const Layout layout = Layout::of(format);
  const auto within = static_cast<int>(row % kTileRows);
  Terms terms;
  bool are_finite = true;
  for (int64_t first = 0; first < columns; first += kTileColumns) {
    const auto count = static_cast<int>(std::min<int64_t>(kTileColumns, columns - first));
    uint8_t* tile =
        tiles + layout.tile_at(row, first / kTileColumns, ceil_div(columns, kTileColumns));
    if (format.element == Element::kFloat8) {
      pack_e4m3(layout, source + first, count, within, tile);
      continue;
    }
    if (!format.is_coded()) {
      pack_floats(layout, source + first * layout.element_bytes(), count, within, tile);
      continue;
    }
    if (first % kSpanWeights == 0) {
      terms = format.read_terms(source, first, span_weights(columns, first));
      if (!is_finite(terms)) are_finite = false;
      if (const int step = format.coding.level_step(); step != 1) {
        for (uint8_t& code : terms.codes) code *= step;
      }
    }
    pack_terms(layout, format.coding, terms, static_cast<int>(first % kSpanWeights), count, within,
               tile);
  }
  return {terms.scale, are_finite};
}

}  // namespace tileq::cuda
