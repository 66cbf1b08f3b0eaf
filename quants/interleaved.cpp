#include "quants/interleaved.h"

#include <cstring>
#include <vector>

namespace tileq {
namespace {

enum class Toward { kShares, kBundle };

// Where one field lies, in a bundle and in its rows' shares, which follow one another.
struct Field {
  int64_t rows;
  int64_t row_bytes;
  int64_t start;  // In the first share.
  int64_t bytes;
  int64_t blocks;
  int64_t block_bytes;
};

template <Toward kToward, int kWidth, int kRows>
void move_stripes(Field field, const uint8_t* from, uint8_t* to) {
  for (int64_t block = 0; block < field.blocks; ++block) {
    const int64_t start = field.start + block * field.block_bytes;
    for (int64_t at = start; at < start + field.bytes; at += kWidth) {
      for (int64_t row = 0; row < kRows; ++row) {
        const int64_t in_bundle = at * kRows + row * kWidth;
        const int64_t in_shares = at + row * field.row_bytes;
        if constexpr (kToward == Toward::kShares) {
          std::memcpy(to + in_shares, from + in_bundle, kWidth);
        } else {
          std::memcpy(to + in_bundle, from + in_shares, kWidth);
        }
      }
    }
  }
}

template <Toward kToward, int kWidth = 8>
void move_field(const Field& field, int width, const uint8_t* from, uint8_t* to) {
  if constexpr (kWidth > 1) {
    if (width < kWidth) return move_field<kToward, kWidth / 2>(field, width, from, to);
  }
  field.rows == 4 ? move_stripes<kToward, kWidth, 4>(field, from, to)
                  : move_stripes<kToward, kWidth, 8>(field, from, to);
}

template <Toward kToward>
void move_bundle(const Format& format, int64_t columns, const uint8_t* from, uint8_t* to) {
  const int header = format.row_header_bytes();
  Field field{bundle_rows(format), format.row_bytes(columns), 0, header, 1, format.block_bytes};
  move_field<kToward>(field, header, from, to);
  field.blocks = columns / format.block_weights;
  for (const Stripes& stripes : format.interleaving->stripes) {
    field.start += field.bytes;
    field.bytes = stripes.bytes;
    move_field<kToward>(field, stripes.width, from, to);
  }
}

// Rewrites rows in another format that has the same terms and sizes.
void transcribe(const Format& from, const Format& to, int64_t columns, std::span<uint8_t> rows) {
  if (&from == &to) return;
  for (int64_t at = 0; at < std::ssize(rows); at += from.row_bytes(columns)) {
    for (int64_t first = 0; first < columns; first += kSpanWeights) {
      const int count = span_weights(columns, first);
      to.write_terms(from.read_terms(&rows[at], first, count), first, count, &rows[at]);
    }
  }
}

}  // namespace

const Format* interleaved_twin(const Format& plain) {
  for (const Format& format : interleaved_formats()) {
    if (format.interleaving->plain == &plain) return &format;
  }
  return nullptr;
}

void deinterleave(const Format& format, int64_t columns, std::span<const uint8_t> bundles,
                  uint8_t* out) {
  const Interleaving& how = *format.interleaving;
  const size_t size = how.rows * format.row_bytes(columns);
  for (size_t at = 0; at < bundles.size(); at += size) {
    move_bundle<Toward::kShares>(format, columns, &bundles[at], out + at);
    transcribe(*how.share, *how.plain, columns, {out + at, size});
  }
}

void interleave(const Format& format, int64_t columns, std::span<const uint8_t> rows,
                uint8_t* out) {
  const Interleaving& how = *format.interleaving;
  std::vector<uint8_t> shares(how.rows * format.row_bytes(columns));
  for (size_t at = 0; at < rows.size(); at += shares.size()) {
    std::memcpy(shares.data(), &rows[at], shares.size());
    transcribe(*how.plain, *how.share, columns, shares);
    move_bundle<Toward::kBundle>(format, columns, shares.data(), out + at);
  }
}

}  // namespace tileq
