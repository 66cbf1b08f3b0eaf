// Orders of bits that only interleaved formats have. Like the functions of block_io.h, each serves
// for reading and for writing.
#pragma once

#include "quants/block_io.h"
#include "quants/interleaved.h"

namespace tileq::formats::interleaved {

// A Plane<kBits, 4> whose fields take the eight fours of each 32 values in another order. With the
// order 0 2 4 6 1 3 5 7 and 4 bits, that is
//
//   byte:  0        1        2         3         4
//          v8 | v0  v9 | v1  v10 | v2  v11 | v3  v24 | v16
using Order = std::array<uint8_t, 8>;
inline constexpr Order kEvensFirst = {0, 2, 4, 6, 1, 3, 5, 7};
inline constexpr Order kEvensFirstByHalf = {0, 2, 1, 3, 4, 6, 5, 7};
inline constexpr Order kHalvesInTurn = {0, 4, 1, 5, 2, 6, 3, 7};

template <int kBits, Order kOrder, int kValueBit = 0>
struct Fours {};

template <int kBits, Order kOrder, int kValueBit, class Io, class Byte, size_t kBytes>
void map_fours(Io /*io*/, Fours<kBits, kOrder, kValueBit> /*layout*/, Byte (&bytes)[kBytes],
               auto* values) {
  constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x01010101U;
  for (size_t first = 0; first < kBytes; first += size_t{4} * kBits, values += kSliceWeights) {
#pragma GCC unroll 8
    for (size_t place = 0; place < kOrder.size(); ++place) {
      Byte* stripe = bytes + first + place * kBits / 8 * 4;
      auto* four = values + size_t{4} * kOrder[place];
      const auto stored = load_as<uint32_t>(stripe);
      const auto held = load_as<uint32_t>(four);
      const size_t bit = place * kBits % 8;
      if constexpr (std::same_as<Io, BlockReader>) {
        store_as(four, held | (stored >> bit & kMask) << kValueBit);
      } else {
        store_as(stripe, stored | (held >> kValueBit & kMask) << bit);
      }
    }
  }
}

// The low four bits of the codes, as most of these formats have them.
void map_nibbles(auto io, auto& bytes, auto* codes) {
  map_fours(io, Fours<4, kEvensFirst>{}, bytes, codes);
}

// A Plane<kBits, 2>.
template <int kBits>
void map_byte_pair(auto io, auto& bytes, auto* values, int value_bit = 0) {
  for (int i = 0; i < 16 / kBits; ++i)
    io.field(kBits, bytes[i % 2], i / 2 * kBits, values[i], value_bit);
}

// The 6-bit scales of 16 groups.
void map_scales(auto io, auto& block, auto& terms) {
  io.plane(Plane<4, 8>{}, block.scales_low, terms.scale_codes.data());
  io.plane(Plane<2, 4, 4>{}, block.scales_high, terms.scale_codes.data());
}

// Eight signs of even parity, as the seven bits above a byte's lowest.
inline void map_even_signs(BlockReader /*io*/, uint8_t byte, uint8_t& signs) {
  signs = static_cast<uint8_t>(to_even_parity(byte));
}
inline void map_even_signs(BlockWriter /*io*/, uint8_t& byte, uint8_t signs) {
  byte |= static_cast<uint8_t>(from_even_parity(signs));
}

// A span's signs, as a Plane<1, 4>. Transposed, eight bytes have two groups' signs in their
// nibbles.
inline void map_striped_signs(BlockReader /*io*/, const uint8_t (&bytes)[32], uint8_t* signs) {
  for (size_t first = 0; first < 32; first += 8) {
    uint8_t fours[8];
    store_as(fours, transpose_bits(load_as<uint64_t>(bytes + first)));
    for (size_t i = 0; i < 16; ++i)
      BlockReader::field(4, fours[i % 8], i < 8 ? 0 : 4, signs[first + i / 2], i % 2 == 0 ? 0 : 4);
  }
}
inline void map_striped_signs(BlockWriter /*io*/, uint8_t (&bytes)[32], const uint8_t* signs) {
  for (size_t first = 0; first < 32; first += 8) {
    uint8_t fours[8] = {};
    for (size_t i = 0; i < 16; ++i)
      BlockWriter::field(4, fours[i % 8], i < 8 ? 0 : 4, signs[first + i / 2], i % 2 == 0 ? 0 : 4);
    store_as(bytes + first, transpose_bits(load_as<uint64_t>(fours)));
  }
}

// For bits that pass through a third form: `outer` maps that to the block, and `inner` to the
// terms.
template <class Form, class Io>
void map_through(Io /*io*/, const auto& outer, const auto& inner) {
  Form form{};
  if constexpr (std::same_as<Io, BlockReader>) outer(form);
  inner(form);
  if constexpr (std::same_as<Io, BlockWriter>) outer(form);
}

}  // namespace tileq::formats::interleaved
