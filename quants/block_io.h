// A format describes its bytes once, in a function `map(io, block, terms)` that names which bits
// hold which term. Run with a BlockReader it decodes, and with a BlockWriter it encodes.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "quants/e4m3.h"
#include "quants/element.h"
#include "quants/format.h"

namespace tileq {

// A plane of kBits-wide fields. The first kStride values take the lowest bits of kStride
// consecutive bytes, the next kStride the bits above them, and so on until those bytes are full.
// Plane<4, 4> is
//
//   byte:  0        1        2        3        4
//          v4 | v0  v5 | v1  v6 | v2  v7 | v3  v12 | v8
//
// kStride is 1 or a multiple of 4. The fields are bits kValueBit and up of their values.
template <int kBits, int kStride, int kValueBit = 0>
struct Plane {};

// The fields of each possible byte, one to a byte.
template <int kBits>
inline constexpr auto kSpreadFields = [] {
  std::array<uint64_t, 256> table{};
  for (uint64_t byte = 0; byte < table.size(); ++byte) {
    for (int slot = 0; slot < 8 / kBits; ++slot) {
      table[byte] |= ((byte >> (slot * kBits)) & ((1 << kBits) - 1)) << (8 * slot);
    }
  }
  return table;
}();

// Sixteen bits of even parity, from the fifteen above bit 0 of a word, and back. It serves for
// eight and seven bits too.
constexpr uint16_t to_even_parity(uint16_t word) { return (word & ~1) ^ word >> 1; }
constexpr uint16_t from_even_parity(uint16_t bits) {
  uint32_t word = bits;
  for (int distance = 1; distance < 16; distance *= 2) word ^= word << distance;
  return static_cast<uint16_t>(word << 1);
}

// Exchanges bit i of byte j with bit j of byte i.
constexpr uint64_t transpose_bits(uint64_t square) {
  const auto exchange = [&](uint64_t mask, int distance) {
    const uint64_t differing = (square ^ square >> distance) & mask;
    square ^= differing | differing << distance;
  };
  exchange(0x00AA00AA00AA00AA, 7);
  exchange(0x0000CCCC0000CCCC, 14);
  exchange(0x00000000F0F0F0F0, 28);
  return square;
}

// Little-endian words that need no alignment.
using Word16 = std::array<uint8_t, 2>;
using Word32 = std::array<uint8_t, 4>;

// Both directions OR bits into a zeroed destination. Reading is most of a model's load time, so it
// takes whole words of values at once.
struct BlockReader {
  template <int kBits, int kStride, int kValueBit, size_t kBytes>
  static void plane(Plane<kBits, kStride, kValueBit> /*layout*/, const uint8_t (&bytes)[kBytes],
                    uint8_t* values) {
    constexpr int kPerByte = 8 / kBits;
    if constexpr (kStride == 1) {
      static_assert(kBytes % kBits == 0);
      for (size_t first = 0; first < kBytes; first += kBits, values += 8) {
        uint64_t eight = 0;
        for (int i = 0; i < kBits; ++i) {
          eight |= kSpreadFields<kBits>[bytes[first + i]] << (8 * kPerByte * i);
        }
        store_as(values, load_as<uint64_t>(values) | eight << kValueBit);
      }
    } else {
      using Pair = uint64_t __attribute__((vector_size(16)));
      using Word = std::conditional_t<kStride % 16 == 0, Pair,
                                      std::conditional_t<kStride % 8 == 0, uint64_t, uint32_t>>;
      static_assert(kStride % sizeof(Word) == 0);
      constexpr uint64_t kMask = ((1U << kBits) - 1) * 0x0101010101010101U;
      for (size_t first = 0; first < kBytes; first += sizeof(Word)) {
        const auto word = load_as<Word>(bytes + first);
#pragma GCC unroll 8
        for (size_t slot = 0; slot < kPerByte; ++slot) {
          uint8_t* to =
              values + first / kStride * kStride * kPerByte + slot * kStride + first % kStride;
          store_as<Word>(to, load_as<Word>(to) | (word >> (slot * kBits) & kMask) << kValueBit);
        }
      }
    }
  }
  static void field(int bits, uint8_t byte, int byte_bit, uint8_t& value, int value_bit) {
    value |= ((byte >> byte_bit) & ((1 << bits) - 1)) << value_bit;
  }
  template <size_t kBytes>
  static void field(int bits, std::array<uint8_t, kBytes> word, int word_bit, uint8_t& value,
                    int value_bit) {
    const auto all = std::bit_cast<std::conditional_t<kBytes == 2, uint16_t, uint32_t>>(word);
    value |= ((all >> word_bit) & ((1U << bits) - 1)) << value_bit;
  }
  template <size_t kBytes>
  static void bytes(const uint8_t (&stored)[kBytes], uint8_t* values) {
    std::memcpy(values, stored, kBytes);
  }
  static void cleared_bit(auto word, int word_bit, uint8_t& value) {
    field(1, word, word_bit, value, 0);
    value ^= 1;
  }
  // Seven signs. The eighth makes their number even.
  static void even_signs(auto word, int word_bit, uint8_t& signs) {
    field(7, word, word_bit, signs, 0);
    signs |= __builtin_parity(signs) << 7;
  }
  // A span's signs, as a Plane<1, 32>.
  static void sign_plane(const uint8_t (&bytes)[32], uint8_t* signs) {
    for (size_t octet = 0; octet < 4; ++octet) {
      const uint64_t square = transpose_bits(load_as<uint64_t>(bytes + 8 * octet));
      for (size_t g = 0; g < 8; ++g) signs[4 * g + octet] = static_cast<uint8_t>(square >> (8 * g));
    }
  }
  // An fp16 in the highest nibbles of four words.
  static void scattered_half(const Word16 (&words)[4], float& value) {
    Half stored{};
    for (int i = 0; i < 4; ++i) stored.bits |= (words[i][1] >> 4) << (4 * i);
    value = to_float(stored);
  }
  static void half(Half stored, float& value) { value = to_float(stored); }
  static void negated_half(Half stored, float& value) { value = -to_float(stored); }
  // 2^(stored - 128). The two least are subnormal.
  static void power(uint8_t stored, float& value) {
    value = std::bit_cast<float>(stored < 2 ? 0x200000U << stored : (stored - 1U) << 23);
  }
  // One of E4m3Scales. Its sign bit means nothing.
  static void e4m3(uint8_t stored, float& value) {
    value = kE4m3[stored & 127] * E4m3Scales::kUnit;
  }
  // A byte is a fraction of 256, whose first digits in base 3 are codes that lie kBytes apart.
  template <size_t kBytes>
  static void trits(size_t digits, const uint8_t (&bytes)[kBytes], uint8_t* codes) {
    std::array<uint8_t, kBytes> fractions = std::to_array(bytes);
    for (size_t digit = 0; digit < digits; ++digit) {
      for (size_t i = 0; i < kBytes; ++i) {
        const int tripled = 3 * fractions[i];
        codes[digit * kBytes + i] = static_cast<uint8_t>(tripled >> 8);
        fractions[i] = static_cast<uint8_t>(tripled);
      }
    }
  }
  // A plane of a sign above a 3-bit size, whose codes count from the most negative.
  template <int kStride, size_t kBytes>
  static void sign_magnitudes(Plane<4, kStride> layout, const uint8_t (&bytes)[kBytes],
                              uint8_t* codes) {
    constexpr uint64_t kOnes = 0x0101010101010101;
    plane(layout, bytes, codes);
    for (size_t j = 0; j < 2 * kBytes; j += 8) {
      const auto eight = load_as<uint64_t>(codes + j);
      store_as(codes + j, eight ^ (8 * kOnes + 7 * (eight >> 3 & kOnes)));
    }
  }
  // A sign bit and a 4-bit size each, whose codes count from the most negative.
  static void signed_nibbles(const uint8_t (&signs)[2], const uint8_t (&sizes)[8], uint8_t* codes) {
    uint8_t negative[16] = {};
    plane(Plane<1, 1>{}, signs, negative);
    plane(Plane<4, 1>{}, sizes, codes);
    for (int i = 0; i < 16; ++i) codes[i] ^= 16 - negative[i];
  }
  // Two's complement bytes, whose codes count from -128.
  template <size_t kBytes>
  static void signed_bytes(const uint8_t (&bytes)[kBytes], uint8_t* codes) {
    for (size_t i = 0; i < kBytes; ++i) codes[i] = bytes[i] ^ 0x80;
  }
};

struct BlockWriter {
  template <int kBits, int kStride, int kValueBit, size_t kBytes>
  static void plane(Plane<kBits, kStride, kValueBit> /*layout*/, uint8_t (&bytes)[kBytes],
                    const uint8_t* values) {
    constexpr int kPerByte = 8 / kBits;
    for (size_t first = 0; first < kBytes; first += kStride) {
#pragma GCC unroll 8
      for (int slot = 0; slot < kPerByte; ++slot) {
        for (int i = 0; i < kStride; ++i) {
          field(kBits, bytes[first + i], slot * kBits,
                values[first * kPerByte + slot * kStride + i], kValueBit);
        }
      }
    }
  }
  static void field(int bits, uint8_t& byte, int byte_bit, uint8_t value, int value_bit) {
    byte |= ((value >> value_bit) & ((1 << bits) - 1)) << byte_bit;
  }
  template <size_t kBytes>
  static void field(int bits, std::array<uint8_t, kBytes>& word, int word_bit, uint8_t value,
                    int value_bit) {
    const uint32_t all = ((value >> value_bit) & ((1U << bits) - 1)) << word_bit;
    for (size_t i = 0; i < kBytes; ++i) word[i] |= static_cast<uint8_t>(all >> (8 * i));
  }
  template <size_t kBytes>
  static void bytes(uint8_t (&stored)[kBytes], const uint8_t* values) {
    std::memcpy(stored, values, kBytes);
  }
  static void cleared_bit(auto& word, int word_bit, uint8_t value) {
    field(1, word, word_bit, value ^ 1, 0);
  }
  static void even_signs(auto& word, int word_bit, uint8_t signs) {
    field(7, word, word_bit, signs, 0);
  }
  static void sign_plane(uint8_t (&bytes)[32], const uint8_t* signs) {
    for (size_t octet = 0; octet < 4; ++octet) {
      uint64_t square = 0;
      for (size_t g = 0; g < 8; ++g) square |= uint64_t{signs[4 * g + octet]} << (8 * g);
      store_as(bytes + 8 * octet, transpose_bits(square));
    }
  }
  static void scattered_half(Word16 (&words)[4], float value) {
    for (int i = 0; i < 4; ++i) words[i][1] |= (to_half(value).bits >> (4 * i) & 15) << 4;
  }
  static void half(Half& stored, float value) { stored = to_half(value); }
  static void negated_half(Half& stored, float value) { stored = to_half(-value); }
  // The greatest that is not above the value's size, or else the least.
  static void power(uint8_t& stored, float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
    stored = static_cast<uint8_t>(bits < 0x400000 ? 0 : std::min((bits >> 23) + 1, 255U));
  }
  static void e4m3(uint8_t& stored, float value) {
    stored = e4m3_of_size(value / E4m3Scales::kUnit);
  }
  // Rounding the fraction up keeps its digits. A code above 2 is stored as 2.
  template <size_t kBytes>
  static void trits(size_t digits, uint8_t (&bytes)[kBytes], const uint8_t* codes) {
    for (size_t i = 0; i < kBytes; ++i) {
      int numerator = 0;
      int denominator = 1;
      for (size_t digit = digits; digit-- > 0; denominator *= 3)
        numerator += denominator * std::min<int>(codes[digit * kBytes + i], 2);
      bytes[i] = static_cast<uint8_t>(ceil_div(int64_t{256} * numerator, denominator));
    }
  }
  template <int kStride, size_t kBytes>
  static void sign_magnitudes(Plane<4, kStride> layout, uint8_t (&bytes)[kBytes],
                              const uint8_t* codes) {
    uint8_t fields[2 * kBytes];
    for (size_t j = 0; j < 2 * kBytes; ++j) fields[j] = codes[j] ^ (codes[j] < 8 ? 15 : 8);
    plane(layout, bytes, fields);
  }
  static void signed_nibbles(uint8_t (&signs)[2], uint8_t (&sizes)[8], const uint8_t* codes) {
    for (int i = 0; i < 16; ++i) {
      const int negative = codes[i] < 16 ? 1 : 0;
      field(1, signs[i / 8], i % 8, negative, 0);
      field(4, sizes[i / 2], i % 2 * 4, codes[i] ^ (16 - negative), 0);
    }
  }
  template <size_t kBytes>
  static void signed_bytes(uint8_t (&bytes)[kBytes], const uint8_t* codes) {
    for (size_t i = 0; i < kBytes; ++i) bytes[i] = codes[i] ^ 0x80;
  }
};

// Turns a format's file into its entry in the list. If the format has kBlockWeights, `map` is given
// a span's terms and the block's number in that span. Otherwise, where scales are integers, a block
// is a whole span. Where they are floats, a block has one, and `map` is given that scale, its codes
// and any minimum.
template <class Spec>
class CodedFormat {
 public:
  static constexpr Format describe() {
    Format format{
        Spec::kIdentity, Element::kCoded, kBlockWeights, sizeof(Block), kCoding, read, write};
    if constexpr (requires { Spec::kEncoderLimits; }) format.encoder_limits = Spec::kEncoderLimits;
    return format;
  }

 private:
  using Block = typename Spec::Block;
  static constexpr Coding kCoding = Spec::kCoding;
  static constexpr bool kRowScale = kCoding.has<RowScales>();
  static constexpr Element kRowScaleType = kCoding.get<RowScales>().type;
  static constexpr int kBlockWeights = [] {
    if constexpr (requires { Spec::kBlockWeights; }) return Spec::kBlockWeights;
    if (kCoding.has<FloatScales>()) return kCoding.get<FloatScales>().weights;
    return kCoding.has_integer_scales() ? kSpanWeights : kCoding.group_weights();
  }();

  static int64_t offset(int64_t weight) {
    return (kRowScale ? element_bytes(kRowScaleType) : 0) + weight / kBlockWeights * sizeof(Block);
  }

  static void map(auto io, auto& block, auto& terms, int first) {
    if constexpr (requires { Spec::kBlockWeights; }) {
      Spec::map(io, block, terms, size_t{1} * first / kBlockWeights);
    } else if constexpr (kCoding.has_integer_scales()) {
      Spec::map(io, block, terms);
    } else if constexpr (kCoding.has<HalfMinimums>()) {
      Spec::map(io, block, terms.float_scales[first / kBlockWeights], &terms.codes[first],
                terms.float_minimums[first / kBlockWeights]);
    } else {
      Spec::map(io, block, terms.float_scales[first / kSliceWeights], &terms.codes[first]);
    }
  }

  static Terms read(const Format& /*format*/, const uint8_t* row, int64_t first, int count) {
    Terms terms;
    if (kRowScale) terms.scale = load_float(kRowScaleType, row);
    // All are copied first, since a load waits for a store that it only partly overlaps.
    std::array<Block, kSpanWeights / kBlockWeights> blocks;
    const int used = blocks.size() == 1 ? 1 : count / kBlockWeights;
    std::memcpy(blocks.data(), row + offset(first), used * sizeof(Block));
    for (int b = 0; b < used; ++b) map(BlockReader{}, blocks[b], terms, b * kBlockWeights);
    if constexpr (kCoding.has<FloatScales>()) {
      for (int u = 0; u < kSpanSlices; ++u)
        terms.float_scales[u] = terms.float_scales[u - u % (kBlockWeights / kSliceWeights)];
      terms.zeros.fill(kCoding.zero_code());
    }
    return terms;
  }

  static void write(const Terms& terms, int64_t first, int count, uint8_t* row) {
    if (kRowScale) store_float(kRowScaleType, terms.scale, row);
    for (int j = 0; j < count; j += kBlockWeights) {
      Block block{};
      map(BlockWriter{}, block, terms, j);
      store_as(row + offset(first + j), block);
    }
  }
};

}  // namespace tileq
