#include "quants/search/codewords/book.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

#include "quants/decode.h"

namespace tileq::search {
namespace {

// The number of the set with that mask, which is added if it is new.
uint16_t number_of(unsigned mask, std::vector<unsigned>& sets,
                   std::vector<std::array<uint16_t, 2>>& unions) {
  if (const auto found = std::ranges::find(sets, mask); found != sets.end())
    return static_cast<uint16_t>(found - sets.begin());
  const unsigned largest = std::ranges::max(
      sets, {}, [&](unsigned set) { return (set & ~mask) == 0 ? std::popcount(set) : 0; });
  const auto rest =
      std::ranges::find_if(sets, [&](unsigned set) { return (set | largest) == mask; });
  const uint16_t second = number_of(rest != sets.end() ? *rest : mask & ~largest, sets, unions);
  unions.push_back({number_of(largest, sets, unions), second});
  sets.push_back(mask);
  return static_cast<uint16_t>(sets.size() - 1);
}

float root_mean_square(const Coding& coding) {
  std::vector<int8_t> levels(coding.table().begin(), coding.table().end());
  if (coding.has_codewords()) {
    levels.resize(coding.code_weights() << coding.code_bits());
    for (size_t code = 0; code < levels.size() / coding.code_weights(); ++code)
      decode_codeword(coding, static_cast<int>(code), &levels[code * coding.code_weights()]);
  }
  const int64_t squares =
      std::inner_product(levels.begin(), levels.end(), levels.begin(), int64_t{0});
  return std::sqrt(static_cast<float>(squares) / static_cast<float>(levels.size()));
}

}  // namespace

NibbleTable::NibbleTable(const Coding& coding) : codes(1 << 16) {
  const auto value_of = [&](int nibble) {
    return coding.code_weights() == kOctetWeights ? nibble / 4 * 3 + nibble % 4 : nibble;
  };
  std::map<int, std::array<unsigned, kMaxValues>> masks;
  int code = 0;
  for (const uint16_t codeword : coding.get<Codebook>().codewords) {
    codes[codeword] = static_cast<uint16_t>(code++);
    masks[codeword >> 8][value_of(codeword >> 4 & 15)] |= 1U << value_of(codeword & 15);
  }
  std::vector<unsigned> sets(kMaxValues + 1);
  for (int value = 0; value < kMaxValues; ++value) sets[value] = 1U << value;
  // A set comes after all its subsets, and so can unite them.
  std::set<unsigned> wanted;
  for (const auto& [byte, own] : masks) wanted.insert(own.begin(), own.end());
  for (const unsigned mask : wanted) number_of(mask, sets, unions);
  for (const auto& [byte, own] : masks) {
    Upper& upper = uppers.emplace_back(Upper{byte, {}});
    for (int value = 0; value < kMaxValues; ++value)
      upper.sets[value] = number_of(own[value], sets, unions);
  }
}

Book::Book(const Format& format)
    : is_trellis(format.coding.has<Trellis>()),
      weights(format.coding.code_weights()),
      signs(format.coding.signs()),
      octet_shift(format.coding.get<OctetShift>().amount),
      largest_level(static_cast<float>(format.coding.largest_level())),
      suited_size(root_mean_square(format.coding)) {
  const Coding& coding = format.coding;
  std::iota(columns.begin(), columns.end(), 0);
  if (is_trellis && weights == kOctetWeights) {
    index = CodewordOrthants(coding);
  } else if (is_trellis) {
    const int count =
        (coding.last_code() + 1) / (format.encoder_limits.rule == CodeRule::kSharedTopBit ? 2 : 1);
    auto& grids = index.emplace<std::vector<CodewordGrid>>();
    for (int first = 0; first < coding.last_code(); first += count)
      grids.emplace_back(coding, first, count);
  } else if (coding.has<Codebook>()) {
    std::ranges::copy(coding.get<Codebook>().letters, letters.begin());
    index = NibbleTable(coding);
  } else {
    weights = 4;
    std::ranges::copy(coding.table(), letters.begin());
    if (format.encoder_limits.rule == CodeRule::kEvenFours) {
      for (int j = 0; j < kSliceWeights; ++j) columns[j] = j / 4 * 2 + j % 2 + j / 2 % 2 * 16;
    } else {
      index = SingleCodes{};
    }
  }
}

const Book& book_of(const Format& format) {
  static std::mutex turn;
  static std::map<uint32_t, Book> books;
  const std::lock_guard lock(turn);
  return books.try_emplace(format.gguf_id, format).first->second;
}

}  // namespace tileq::search
