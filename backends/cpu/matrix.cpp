#include "backends/cpu/matrix.h"

#include "base/half.h"
#include "base/parallel.h"
#include "quants/decode.h"

namespace tileq::cpu {

Matrix::Matrix(const Tensor& tensor, Isa isa, int threads)
    : format_(*tensor.format),
      rows_(tensor.rows()),
      columns_(tensor.columns()),
      panel_bytes_(
          format_.is_coded()
              ? PanelLayout::of(format_.coding).panel_bytes(columns_, Runs(format_.coding).bytes)
              : kPanelRows * tensor.row_bytes()),
      memory_(blocks() * kBlockPanels * panel_bytes_),
      levels_(format_.coding, isa) {
  const int64_t piece = round_up(tensor.rows_per_piece(), kBlockRows);
  parallel_for(threads, ceil_div(rows_, piece), [&](int64_t i) {
    const int64_t first = i * piece;
    const std::vector<uint8_t> bytes = tensor.read(first, std::min(piece, rows_ - first));
    if (format_.is_coded()) return pack_coded(tensor, bytes, first);
    tensor.check_finite(bytes, first);
    if (format_.element == Element::kFloat32) return pack_floats<uint32_t>(bytes, first);
    pack_floats<uint16_t>(bytes, first);
  });
}

void Matrix::pack_coded(const Tensor& tensor, std::span<const uint8_t> bytes, int64_t first_row) {
  const int64_t stride = tensor.row_bytes();
  for (int64_t r = 0; r < std::ssize(bytes) / stride; ++r) {
    const int64_t row = first_row + r;
    uint8_t* panel = memory_.data() + row / kPanelRows * panel_bytes_;
    for (int64_t first = 0; first < columns_; first += kSpanWeights) {
      const int count = span_weights(columns_, first);
      const Terms terms = format_.read_terms(&bytes[r * stride], first, count);
      if (!is_finite(terms)) tensor.check_finite(bytes, first_row);
      pack_span(levels_, terms, static_cast<int>(row % kPanelRows), first, count, panel);
    }
  }
}

template <class Bits>
void Matrix::pack_floats(std::span<const uint8_t> bytes, int64_t first_row) {
  constexpr int64_t kStrip = 32;  // Columns at a time, so that both sides stay in the cache.
  const int64_t count = std::ssize(bytes) / format_.row_bytes(columns_);
  for (int64_t top = 0; top < count; top += kBlockRows) {
    Bits* block = memory_.data<Bits>() + (first_row + top) * columns_;
    for (int64_t left = 0; left < columns_; left += kStrip) {
      const int64_t right = std::min(left + kStrip, columns_);
      for (int64_t r = 0; r < std::min<int64_t>(kBlockRows, count - top); ++r) {
        const uint8_t* row = &bytes[(top + r) * columns_ * sizeof(Bits)];
        for (int64_t j = left; j < right; ++j) {
          block[j * kBlockRows + r] = load_as<Bits>(row + j * sizeof(Bits));
        }
      }
    }
  }
}

template <class Element>
void Matrix::decode_floats(int64_t row, std::span<float> out) const {
  const Element* lane = float_block<Element>(row / kBlockRows) + row % kBlockRows;
  for (int64_t j = 0; j < columns_; ++j) out[j] = to_float(lane[j * kBlockRows]);
}

void Matrix::decode_row(int64_t row, std::span<float> out) const {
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
            unpack_span(panel(row / kPanelRows), static_cast<int>(row % kPanelRows), first);
        decode_terms(format_.coding, terms, out.subspan(first, span_weights(columns_, first)));
      }
  }
}

}  // namespace tileq::cpu
