// ik_llama.cpp's formats whose names end in _R4 or _R8. They store rows in bundles of 4 or 8, with
// the bytes mixed for that engine's kernels. A bundle holds the same numbers as so many plain rows,
// in as many bytes, so it is turned into those, and has no decoder, encoder or kernel of its own.
//
// A bundle starts with its rows' scales, if they have any. Then, block by block and field by field,
// the rows take turns, a stripe of a few bytes each:
//
//   a plain row's block   d  q0 q1 ..
//   a bundle's            d d d d  q0 q0 q0 q0  q1 q1 q1 q1 ..
//
// A row's share of those bytes often has its bits in another order than the plain format's.
#pragma once

#include <cstdint>
#include <span>

#include "quants/format.h"

namespace tileq {

// So many bytes of each row's block, in stripes of `width`, which is 1, 2, 4 or 8.
struct Stripes {
  int bytes;
  int width;
};

// What ik_llama.cpp's kernels need a matrix's sizes to be multiples of, on one CPU or another.
struct KernelShape {
  int rows;
  int columns = 1;
};

struct Interleaving {
  int rows;             // In a bundle.
  const Format* plain;  // In all_formats(), or else in inner_formats().
  const Format* share;  // Reads and writes a row's share of the bytes. It may be `plain`.
  std::span<const Stripes> stripes;
  KernelShape kernel_shape;

  // Whether a file can hold the plain rows.
  constexpr bool has_twin() const { return plain->gguf_id < kInnerIds; }
};

// They are not in all_formats(), but find_format() finds them.
std::span<const Format> interleaved_formats();

// Null if there is none.
const Format* interleaved_twin(const Format& plain);

// These two take any format.
constexpr int bundle_rows(const Format& format) {
  return format.is_interleaved() ? format.interleaving->rows : 1;
}
constexpr const Format& plain_rows(const Format& format) {
  return *(format.is_interleaved() ? format.interleaving->plain : &format);
}

// Whether a tensor goes from one to the other without loss.
constexpr bool hold_same_numbers(const Format& a, const Format& b) {
  return &plain_rows(a) == &plain_rows(b);
}

// Both take whole bundles, and write as many bytes to `out`, which must not overlap them.
void deinterleave(const Format& format, int64_t columns, std::span<const uint8_t> bundles,
                  uint8_t* out);
void interleave(const Format& format, int64_t columns, std::span<const uint8_t> rows, uint8_t* out);

}  // namespace tileq
