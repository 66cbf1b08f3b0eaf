#include "backends/cpu/matrix.h"

#include <cstring>
#include <new>

#include "backends/cpu/kernels/kernels.h"
#include "base/half.h"
#include "base/parallel.h"
#include "quants/decode.h"

namespace tileq::cpu {

Matrix::Matrix(const Tensor& tensor, Isa isa, int threads, bool repack)
    : levels_(tensor.format->coding, kernels_for(isa).traits.split_sums),
      format_(*tensor.format),
      rows_(tensor.matrix_rows()),
      columns_(tensor.columns()),
      row_panel_bytes_(format_.is_coded()
                           ? levels_.layout.row_panel_bytes(columns_, levels_.float_groups.bytes)
                           : kPanelRows * tensor.row_bytes()),
      block_bytes_(levels_.layout.row_panels_at() + kBlockRowPanels * row_panel_bytes_),
      in_place_(repack ? nullptr : tensor.in_place()),
      keeper_(is_in_place() ? tensor.read_rows : nullptr),
      memory_(is_in_place() ? 0 : checked_product(tensor.matrices() * blocks(), block_bytes_)) {
  constexpr int64_t kPieceBytes = 2 << 20;  // Threads then seldom wait for the same huge page.
  const int64_t stride = tensor.row_bytes();
  const int64_t piece = ceil_div(kPieceBytes, stride * kBlockRows);
  const int64_t all = tensor.matrices() * blocks();
  parallel_for(threads, ceil_div(all, piece), [&](int64_t i) {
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
      known_finite &= pack(&bytes[(first_row(index) - first) * stride], index,
                           memory_.data() + index * block_bytes_);
    }
    if (!known_finite) tensor.check_finite(bytes, first);
    if (file != nullptr && !is_in_place()) file->release(first, count);
  });
}

Block Matrix::block(int64_t index, uint8_t* room) const {
  if (!is_in_place()) return block(index);
  if (rows_in(index) < kBlockRows) std::memset(room, 0, block_bytes_);
  pack(in_place_ + first_row(index) * format_.row_bytes(columns_), index, room);
  return {room, columns_, row_panel_bytes_, &levels_};
}

bool Matrix::pack(const uint8_t* rows, int64_t index, uint8_t* block) const {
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
