// A format's codewords, arranged so that the one nearest to some weights is quick to find.
#pragma once

#include <array>
#include <cstdint>
#include <variant>
#include <vector>

#include "quants/search/codewords/trellis_index.h"

namespace tileq::search {

// For a Codebook, all of which is searched. A codeword's error is a sum over its four nibbles, each
// of which takes few values. For given other nibbles, the first is one of a set, and few sets
// occur. So the least error of each set is found once, and serves many codewords.
struct NibbleTable {
  static constexpr int kMaxValues = 9;  // Two digits of three letters. One digit has up to eight.
  static constexpr int kMaxSets = 1 << kMaxValues;

  explicit NibbleTable(const Coding& coding);

  // The values are numbered without gaps.
  static constexpr int nibble_of(int value, int weights) {
    return weights == kOctetWeights ? value / 3 * 4 + value % 3 : value;
  }

  // The first sets have one value each, and the next is empty. Each later one unites two earlier.
  std::vector<std::array<uint16_t, 2>> unions;
  // The codewords with one upper byte. They have a set for each value of the second nibble.
  struct Upper {
    int byte;
    std::array<uint16_t, kMaxValues> sets;
  };
  std::vector<Upper> uppers;
  std::vector<uint16_t> codes;  // By codeword.
};

// For CodeRule::kEvenFours, whose fours are then the codewords.
struct EvenFours {};

// For a table of four levels. Its codes are free, and any four in a row are a codeword.
struct SingleCodes {
  static constexpr int kLevels = 4;
};

struct Book {
  explicit Book(const Format& format);

  bool is_trellis;
  int weights;  // Of a codeword.
  Signs signs;
  int octet_shift;
  std::array<float, 16> letters{};  // A trellis has none.
  // Entry j is the column, within a slice, of the weight that is searched j-th.
  std::array<int, kSliceWeights> columns{};
  // There are two grids if a group's codes have to be in one half of the trellis.
  std::variant<EvenFours, SingleCodes, NibbleTable, CodewordOrthants, std::vector<CodewordGrid>>
      index;
  float largest_level;
  // The root mean square of the weights that the levels suit best.
  float suited_size = 0;
};

// Whether a format's codes have to be chosen several at a time, or are so coarse that it needs the
// codeword search's care for large weights.
constexpr bool needs_book(const Format& format) {
  return format.coding.has_codewords() || format.encoder_limits.rule != CodeRule::kNone ||
         (format.coding.has_table() && format.coding.code_bits() == 2);
}

// Made on first use, and kept. Any thread may call it.
const Book& book_of(const Format& format);

}  // namespace tileq::search
