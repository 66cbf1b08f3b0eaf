// How a panel's slices hold codes of codewords, and the tables that kernels look them up in.
//
//   slice:  low plane  [high plane]  [sign plane]
//
// A code vector has a byte for each of four consecutive codes of each row, so a slice has 1, 2 or
// 4. Each 16 bytes serve four rows, in the order that interleaving with a second vector undoes:
//
//   row:   0 0 1 1 2 2 3 3   0 0 1 1 2 2 3 3
//   code:  0 1 0 1 0 1 0 1   2 3 2 3 2 3 2 3
//
// The low plane is the code vectors' lowest 8 bits, or else their lowest 4, two vectors in one. The
// high plane is a second byte, or else a 64-bit mask for each further bit of each code vector. The
// sign plane is an ordinary plane of one bit.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "quants/coding.h"

namespace tileq::cpu {

struct Levels;

inline constexpr int kVectorCodes = 4;
inline constexpr int kMaskBytes = 8;

// A codebook, in the forms that kernels want. Values are as in Levels.
struct alignas(64) BookTables {
  static constexpr int kMostCodeBits = 11;
  static constexpr int kEntries = 1 << kMostCodeBits;
  static constexpr int kMostLetters = 8;

  static constexpr int kBuckets = 128;

  // Permuting a large book takes long, so panels number its codewords anew. With three letters, a
  // byte of a codeword has at most 81 values. As in Walker's alias method, the codewords then go
  // into equal buckets, each with at most two second bytes. A code's low 7 bits are its bucket.
  static constexpr bool has_buckets(const Coding& coding) {
    return coding.has<Codebook>() && coding.code_bits() >= 10 &&
           coding.code_weights() == kOctetWeights && coding.get<Codebook>().letters.size() <= 3;
  }

  BookTables(const Coding& coding, int offset);

  // Of pairs, the two values, repeated to 64 entries. Otherwise the two bytes of 16 bits, whose
  // nibble j has digit j, and above it any digit 4 + j. With buckets, bytes[0] has a place
  // in first_bytes, and its top bit times 128, plus the bucket, is a place in bytes[1].
  std::array<std::array<uint8_t, kEntries>, 2> bytes{};
  std::array<uint8_t, kBuckets> first_bytes{};
  // For even and odd steps: the value of such a nibble, with the two steps' signs above it.
  std::array<std::array<uint8_t, 64>, 2> nibble_values{};
  // Byte j has digit j, and in its high nibble any digit 4 + j.
  std::array<int32_t, kEntries> words{};
  // Of a digit, plus kMostLetters if it is negated.
  std::array<uint8_t, size_t{2} * kMostLetters> digit_values{};
  // Of buckets.
  std::array<uint16_t, kEntries> panel_codes{};
  std::array<uint16_t, kEntries> file_codes{};

 private:
  void fill_buckets(int count);
};

// Both take a panel's first slice.
void pack_codewords(const Levels& levels, std::span<const Terms> rows, int slices, uint8_t* slice);
void unpack_codewords(const Levels& levels, const uint8_t* slice, int slices, int64_t row,
                      Terms& terms);

}  // namespace tileq::cpu
