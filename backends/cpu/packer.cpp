#include "backends/cpu/packer.h"

#include <cstring>
#include <new>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "quants/decode.h"

namespace tileq::cpu {

Packer::Packer(const Format& format, int64_t columns, Isa isa, int64_t weights)
    : format_(format),
      columns_(columns),
      row_bytes_(format.row_bytes(columns)),
      span_bytes_(format.row_bytes(kSpanWeights) - format.row_header_bytes()),
      levels_(format.coding, kernels_for(isa).traits.split_sums),
      span_stride_(row_panel_bytes(kSpanWeights)),
      move_bits_(kernels_for(isa).move_bits) {
  // Fewer are packed in much less time than finding the moves takes.
  constexpr int64_t kLeastWeights = 1 << 17;
  if (move_bits_ == nullptr || weights < kLeastWeights) return;
  const auto rest = static_cast<int>(columns % kSpanWeights);
  if (columns >= kSpanWeights) whole_moves_ = find_bit_moves(format, kSpanWeights);
  if (rest != 0) last_moves_ = find_bit_moves(format, rest);
}

int64_t Packer::row_panel_bytes(int64_t columns) const {
  return format_.is_coded() ? levels_.layout.row_panel_bytes(columns, levels_.float_groups.bytes)
                            : kPanelRows * format_.row_bytes(columns);
}

Lookahead Packer::after(FileRows rows, int64_t first) const {
  const uint8_t* next =
      rows.bytes + kBlockRows * row_bytes_ + kPanelRows * (first / kSpanWeights) * span_bytes_;
  return {next, next + kPanelRows * span_bytes_, kPanelRows * row_bytes_};
}

const BitMoves* Packer::moves_for(FileRows rows, int64_t first) const {
  if (rows.count < kBlockRows) return nullptr;
  return first + kSpanWeights <= columns_ ? whole_moves_ : last_moves_;
}

bool Packer::pack_block(FileRows rows, const BlockPlace& block) const {
  bool finite = true;
  for (int64_t first = 0; first < columns_; first += kSpanWeights) {
    const Target target{block, columns_, first, after(rows, first)};
    const bool known = pack(rows, first, target);
    const BitMoves* moves = moves_for(rows, first);
    finite &= moves == nullptr ? known : has_finite_halves(*moves, target);
  }
  return finite;
}

PackedSpan Packer::pack_span(FileRows rows, int64_t first, uint8_t* room) const {
  const int count = span_weights(columns_, first);
  const int64_t stride = count == kSpanWeights ? span_stride_ : row_panel_bytes(count);
  if (rows.count < kBlockRows) std::memset(room, 0, kBlockRowPanels * stride);
  // Memory is kept busy throughout: half is fetched while packing, and half while multiplying.
  Lookahead now = after(rows, first);
  Lookahead later = now;
  now.end = later.next += kPanelRows / 2 * span_bytes_;
  later.slowness = 1;
  pack(rows, first, {{room, stride}, count, 0, now});
  return {{room, count, stride, &levels_}, 0, later};
}

bool Packer::pack(FileRows rows, int64_t first, const Target& target) const {
  if (const BitMoves* moves = moves_for(rows, first)) {
    move_bits(*moves, rows, first, target);
    return false;
  }
  for (Lookahead own = target.lookahead; own.next < own.end;) own.fetch_line();
  if (format_.is_coded()) return pack_terms(rows, first, target);
  if (format_.element == Element::kFloat32) {
    transpose<uint32_t>(rows, first, target);
  } else if (format_.element == Element::kFloat8) {
    transpose<uint8_t>(rows, first, target);
  } else {
    transpose<uint16_t>(rows, first, target);
  }
  return false;
}

void Packer::move_bits(const BitMoves& moves, FileRows rows, int64_t first,
                       const Target& target) const {
  if (format_.coding.has<RowScales>() && target.first == 0) {
    const Element type = format_.coding.get<RowScales>().type;
    for (int64_t row = 0; row < kBlockRows; ++row)
      store_as(target.block.row_panel(row) + 4 * (row % kPanelRows),
               load_float(type, rows.bytes + row * row_bytes_));
  }
  move_bits_(moves,
             {.rows = rows.bytes + format_.row_header_bytes() + first / kSpanWeights * span_bytes_,
              .row_bytes = row_bytes_,
              .panel = target.block.bytes + levels_.panel_at(target.first),
              .stride = target.block.stride,
              .lookahead = target.lookahead});
}

// Where every scale that can be infinite is an fp16, those are the 16-bit fields.
bool Packer::has_finite_halves(const BitMoves& moves, const Target& target) const {
  const Coding& coding = format_.coding;
  const bool has_half_groups =
      coding.has<FloatScales>() && coding.get<FloatScales>().type == Element::kFloat16;
  if (!coding.has<HalfScales>() && !coding.has<SpanScales>() && !has_half_groups) return false;
  constexpr uint16_t kExponent = 0x7C00;
  uint16_t largest = 0;
  for (const BitMoves::Field& field : moves.words.fields) {
    for (int row = 0; field.bits == 16 && row < kBlockRows; row += kPanelRows) {
      const uint8_t* halves =
          target.block.row_panel(row) + levels_.panel_at(target.first) + field.at;
      for (const uint16_t bits : load_as<std::array<uint16_t, kPanelRows>>(halves))
        largest = std::max<uint16_t>(largest, bits & kExponent);
    }
  }
  return largest != kExponent;
}

bool Packer::pack_terms(FileRows rows, int64_t first, const Target& target) const {
  std::array<Terms, kPanelRows> terms;
  bool finite = true;
  for (int row = 0; row < rows.count; row += kPanelRows) {
    const int count = std::min(kPanelRows, rows.count - row);
    for (int r = 0; r < count; ++r) {
      // In place, to save a copy.
      new (&terms[r]) Terms(format_.read_terms(rows.bytes + (row + r) * row_bytes_, first,
                                               span_weights(columns_, first)));
      finite &= is_finite(terms[r]);
    }
    pack_panel(levels_, std::span(terms).first(count), target.first, target.columns,
               target.block.row_panel(row));
  }
  return finite;
}

template <class Bits>
void Packer::transpose(FileRows rows, int64_t first, const Target& target) const {
  constexpr int kColumns = 32;  // At a time, so that both sides stay in the cache.
  const int count = span_weights(columns_, first);
  for (int left = 0; left < count; left += kColumns) {
    for (int64_t r = 0; r < rows.count; ++r) {
      const uint8_t* row = rows.bytes + r * row_bytes_ + first * sizeof(Bits);
      Bits* to = reinterpret_cast<Bits*>(target.block.row_panel(r)) + target.first * kPanelRows +
                 r % kPanelRows;
      for (int64_t j = left; j < std::min(left + kColumns, count); ++j)
        to[j * kPanelRows] = load_as<Bits>(row + j * sizeof(Bits));
    }
  }
}

}  // namespace tileq::cpu
