#include "backends/cpu/matrix.h"

#include <cstring>
#include <new>

#include "backends/cpu/kernels/kernels.h"
#include "base/half.h"
#include "base/parallel.h"
#include "quants/decode.h"

namespace tileq::cpu {

Matrix::Matrix(const Tensor& tensor, const Options& options)
    : levels_(tensor.format->coding, kernels_for(options.isa).traits.split_sums),
      format_(*tensor.format),
      shares_(options.shares()),
      matrices_(tensor.matrices()),
      rows_(tensor.matrix_rows()),
      columns_(tensor.columns()),
      row_panel_bytes_(format_.is_coded()
                           ? levels_.layout.row_panel_bytes(columns_, levels_.float_groups.bytes)
                           : kPanelRows * tensor.row_bytes()),
      block_bytes_(levels_.layout.row_panels_at() + kBlockRowPanels * row_panel_bytes_),
      in_place_(options.repack ? nullptr : tensor.in_place()),
      keeper_(is_in_place() ? tensor.read_rows : nullptr),
      memory_(is_in_place() ? 0 : part_at(shares_.nodes)),
      move_bits_(kernels_for(options.isa).move_bits) {
  // A small matrix is packed once in less time than finding the moves would take.
  constexpr int64_t kLeastWeights = 1 << 17;
  if (move_bits_ != nullptr && (is_in_place() || matrices_ * rows_ * columns_ >= kLeastWeights)) {
    last_moves_ = find_bit_moves(format_, static_cast<int>((columns_ - 1) % kSpanWeights) + 1);
    span_moves_ = last_moves_ == nullptr ? nullptr : find_bit_moves(format_, kSpanWeights);
  }
  for (int node = 0; options.numa && !is_in_place() && node < shares_.nodes; ++node)
    options.numa->bind_memory(memory_.data() + part_at(node), part_at(node + 1) - part_at(node), node);
  constexpr int64_t kPieceBytes = 2 << 20;  // Threads then seldom wait for the same huge page.
  const int64_t stride = tensor.row_bytes();
  const int64_t piece = ceil_div(kPieceBytes, stride * kBlockRows);
  const int64_t all = tensor.matrices() * blocks();
  parallel_for(options.threads, ceil_div(all, piece), [&](int64_t i) {
    const int64_t end = std::min(all, (i + 1) * piece);
    const int64_t first = first_row(i * piece);
    const int64_t count = first_row(end) - first;
    const MappedRows* file = tensor.mapped();
    if (file != nullptr) file->populate(first, count);
    const uint8_t* whole = tensor.in_place();
    const auto copy = whole == nullptr ? tensor.read(first, count) : std::vector<uint8_t>();
    const std::span bytes(whole == nullptr ? copy.data() : whole + first * stride, count * stride);
    bool known_finite = format_.is_coded() && !is_in_place();
    for (int64_t index = i * piece; index < end && !is_in_place(); ++index) {
      known_finite &= pack(&bytes[(first_row(index) - first) * stride], index, place_of(index));
    }
    if (!known_finite) tensor.check_finite(bytes, first);
    if (file != nullptr && !is_in_place()) file->release(first, count);
  });
}

int64_t Matrix::part_at(int node) const {
  constexpr int64_t kLargestPage = 64 << 10;  // But for huge pages, which binding splits.
  const int64_t bytes = checked_product(matrices_ * shares_.first_block(node, blocks()), block_bytes_);
  return shares_.nodes == 1 ? bytes : round_up(bytes, kLargestPage) + node * kLargestPage;
}

uint8_t* Matrix::place_of(int64_t index) const {
  if (shares_.nodes == 1) return memory_.data() + index * block_bytes_;
  const int node = shares_.node_of_block(index % blocks(), blocks());
  const int64_t first = shares_.first_block(node, blocks());
  const int64_t own = shares_.first_block(node + 1, blocks()) - first;
  return memory_.data() + part_at(node) +
         (index / blocks() * own + index % blocks() - first) * block_bytes_;
}

Block Matrix::block(int64_t index, uint8_t* room) const {
  if (!is_in_place()) return block(index);
  const uint8_t* rows = in_place_ + first_row(index) * format_.row_bytes(columns_);
  if (rows_in(index) < kBlockRows) std::memset(room, 0, block_bytes_);
  if (can_move_bits(index)) {
    move_bits(rows, room);
  } else {
    pack(rows, index, room);
  }
  return {room, columns_, row_panel_bytes_, &levels_};
}

bool Matrix::pack(const uint8_t* rows, int64_t index, uint8_t* block) const {
  if (can_move_bits(index)) {
    move_bits(rows, block);
    return has_finite_halves(block);
  }
  const int64_t count = rows_in(index);
  if (format_.element == Element::kFloat32) {
    pack_floats(rows, count, reinterpret_cast<uint32_t*>(block));
  } else if (!format_.is_coded()) {
    pack_floats(rows, count, reinterpret_cast<uint16_t*>(block));
  }
  bool finite = true;
  for (int row = 0; format_.is_coded() && row < count; row += kPanelRows) {
    finite &= pack_row_panel(rows + row * format_.row_bytes(columns_), row,
                             std::min(kPanelRows, static_cast<int>(count) - row), block);
  }
  return finite;
}

bool Matrix::can_move_bits(int64_t index) const {
  return span_moves_ != nullptr && rows_in(index) == kBlockRows;
}

void Matrix::move_bits(const uint8_t* rows, uint8_t* block) const {
  const int64_t stride = format_.row_bytes(columns_);
  const int header = format_.row_header_bytes();
  for (int64_t row = 0; header != 0 && row < kBlockRows; ++row)
    store_as(block + 4 * row, load_float(format_.coding.get<RowScales>().type, rows + row * stride));
  // Each span asks for its part of the next block's rows, in four streams.
  const int64_t spans = ceil_div(columns_, kSpanWeights);
  const int64_t part = ceil_div(kPanelRows * stride, spans);
  for (int64_t span = 0; span < spans; ++span) {
    const uint8_t* later = rows + kBlockRows * stride + span * part;
    move_bits_(span + 1 < spans ? *span_moves_ : *last_moves_,
               {.rows = rows + format_.row_bytes(span * kSpanWeights),
                .row_bytes = stride,
                .panel = block + levels_.layout.row_panels_at() + span * levels_.panel_bytes,
                .row_panel_bytes = row_panel_bytes_,
                .lookahead = {later, later + part, kPanelRows * stride}});
  }
}

// Where every scale that can be infinite is an fp16, those are the 16-bit fields.
bool Matrix::has_finite_halves(const uint8_t* block) const {
  if (!format_.coding.has<HalfScales>() && !format_.coding.has<SpanScales>()) return false;
  constexpr uint16_t kExponent = 0x7C00;
  uint16_t largest = 0;
  for (int64_t first = 0; first < columns_; first += kSpanWeights) {
    const BitMoves& moves = first + kSpanWeights < columns_ ? *span_moves_ : *last_moves_;
    for (const BitMoves::Field& field : moves.fields) {
      for (int row = 0; field.bits == 16 && row < kBlockRows; row += kPanelRows) {
        const uint8_t* halves = block + levels_.layout.panel_at(row, first, row_panel_bytes_, 0) + field.at;
        for (const uint16_t bits : load_as<std::array<uint16_t, kPanelRows>>(halves))
          largest = std::max<uint16_t>(largest, bits & kExponent);
      }
    }
  }
  return largest != kExponent;
}

bool Matrix::pack_row_panel(const uint8_t* rows, int row, int count, uint8_t* block) const {
  const int64_t stride = format_.row_bytes(columns_);
  const int64_t span_bytes = format_.row_bytes(kSpanWeights);
  const uint8_t* next_row_panel = rows + kPanelRows * stride;
  std::array<Terms, kPanelRows> terms;
  bool finite = true;
  for (int64_t first = 0; first < columns_; first += kSpanWeights) {
    for (int r = 0; r < count; ++r, next_row_panel += span_bytes) {
      for (int64_t line = 0; line < span_bytes; line += 64)
        __builtin_prefetch(next_row_panel + line, 0, 2);
      // In place, to save a copy.
      new (&terms[r])
          Terms(format_.read_terms(rows + r * stride, first, span_weights(columns_, first)));
      finite &= is_finite(terms[r]);
    }
    pack_panel(levels_, std::span(terms).first(count), row, first, columns_, block);
  }
  return finite;
}

template <class Bits>
void Matrix::pack_floats(const uint8_t* rows, int64_t count, Bits* block) const {
  constexpr int64_t kColumns = 32;  // Columns at a time, so that both sides stay in the cache.
  for (int64_t left = 0; left < columns_; left += kColumns) {
    const int64_t right = std::min(left + kColumns, columns_);
    for (int64_t r = 0; r < count; ++r) {
      const uint8_t* row = rows + r * columns_ * sizeof(Bits);
      for (int64_t j = left; j < right; ++j) {
        block[j * kBlockRows + r] = load_as<Bits>(row + j * sizeof(Bits));
      }
    }
  }
}

template <class Element>
void Matrix::decode_floats(int64_t row, std::span<float> out) const {
  const auto* lane =
      reinterpret_cast<const Element*>(block(row / kBlockRows).bytes) + row % kBlockRows;
  for (int64_t j = 0; j < columns_; ++j) out[j] = to_float(lane[j * kBlockRows]);
}

void Matrix::decode_row(int64_t row, std::span<float> out) const {
  if (is_in_place())
    return tileq::decode_row(format_, in_place_ + row * format_.row_bytes(columns_), out);
  switch (format_.element) {
    case Element::kFloat32:
      return decode_floats<float>(row, out);
    case Element::kFloat16:
      return decode_floats<Half>(row, out);
    case Element::kBfloat16:
      return decode_floats<Bfloat>(row, out);
    case Element::kCoded:
      for (int64_t first = 0; first < columns_; first += kSpanWeights) {
        const Terms terms =
            unpack_span(block(row / kBlockRows), static_cast<int>(row % kBlockRows), first);
        decode_terms(format_.coding, terms, out.subspan(first, span_weights(columns_, first)));
      }
  }
}

}  // namespace tileq::cpu
