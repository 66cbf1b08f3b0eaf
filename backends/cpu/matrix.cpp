#include "backends/cpu/matrix.h"

#include "base/half.h"
#include "base/parallel.h"
#include "quants/decode.h"
#include "quants/e4m3.h"

namespace tileq::cpu {

Matrix::Matrix(const Tensor& tensor, const Options& options)
    : format_(*tensor.format),
      shares_(options.shares()),
      matrices_(tensor.matrices()),
      rows_(tensor.matrix_rows()),
      columns_(tensor.columns()),
      in_place_(options.repack ? nullptr : tensor.in_place()),
      keeper_(is_in_place() ? tensor.read_rows : nullptr),
      packer_(format_, columns_, options.isa, is_in_place() ? kMaxSize : tensor.weights()),
      row_panel_bytes_(packer_.row_panel_bytes(columns_)),
      memory_(is_in_place() ? 0 : part_at(shares_.nodes)) {
  for (int node = 0; options.numa && !is_in_place() && node < shares_.nodes; ++node)
    options.numa->bind_memory(memory_.data() + part_at(node), part_at(node + 1) - part_at(node),
                              node);
  constexpr int64_t kPieceBytes = 2 << 20;  // Few threads then wait for the same huge page.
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
    bool known_finite = !is_in_place();
    for (int64_t index = i * piece; index < end && !is_in_place(); ++index) {
      known_finite &= packer_.pack_block(rows_of(index, bytes.data(), first), place_of(index));
    }
    if (!known_finite) tensor.check_finite(bytes, first);
    if (file != nullptr && !is_in_place()) file->release(first, count);
  });
}

// Streams that are whole pages apart would meet in the same sets of the caches. Padding short ones
// would waste memory.
int64_t Matrix::stream_bytes(int64_t blocks) const {
  constexpr int64_t kPage = 4096;
  const int64_t bytes = checked_product(matrices_ * blocks, row_panel_bytes_);
  return bytes >= 64 * kPage && bytes % kPage == 0 ? bytes + kPage / kBlockRowPanels : bytes;
}

int64_t Matrix::part_at(int node) const {
  constexpr int64_t kLargestPage = 64 << 10;  // But for huge pages, which binding splits.
  const int64_t bytes = kBlockRowPanels * stream_bytes(shares_.first_block(node, blocks()));
  // Each part has room both for this rounding and for its streams' padding.
  return shares_.nodes == 1 ? bytes : round_up(bytes, kLargestPage) + 2 * kLargestPage * node;
}

BlockPlace Matrix::place_of(int64_t index) const {
  if (shares_.nodes == 1)
    return {memory_.data() + index * row_panel_bytes_, memory_.size() / kBlockRowPanels};
  const int node = shares_.node_of_block(index % blocks(), blocks());
  const int64_t first = shares_.first_block(node, blocks());
  const int64_t own = shares_.first_block(node + 1, blocks()) - first;
  const int64_t place = index / blocks() * own + index % blocks() - first;
  return {memory_.data() + part_at(node) + place * row_panel_bytes_, stream_bytes(own)};
}

template <class Use>
void Matrix::for_each_float(int64_t row, const Use& use) const {
  const auto [own, place] = find_row(row);
  own.visit_floats(format_.element, [&, place = place](const auto& weights) {
    for (int64_t j = 0; j < columns_; ++j) use(j, *weights.at(j, place));
  });
}

void Matrix::decode_row(int64_t row, std::span<float> out) const {
  if (is_in_place())
    return tileq::decode_row(format_, in_place_ + row * format_.row_bytes(columns_), out);
  if (!format_.is_coded())
    return for_each_float(row, [&](int64_t j, auto value) { out[j] = to_float(value); });
  const auto [own, place] = find_row(row);
  for (int64_t first = 0; first < columns_; first += kSpanWeights) {
    decode_terms(format_.coding, unpack_span(own, place, first),
                 out.subspan(first, span_weights(columns_, first)));
  }
}

void Matrix::read_row(int64_t row, uint8_t* out) const {
  const int64_t row_bytes = format_.row_bytes(columns_);
  if (is_in_place()) {
    std::copy_n(in_place_ + row * row_bytes, row_bytes, out);
  } else if (format_.is_coded()) {
    const auto [own, place] = find_row(row);
    for (int64_t first = 0; first < columns_; first += kSpanWeights)
      format_.write_terms(unpack_span(own, place, first), first, span_weights(columns_, first),
                          out);
  } else {
    for_each_float(row, [&](int64_t j, auto value) { store_as(out + j * sizeof(value), value); });
  }
}

}  // namespace tileq::cpu
