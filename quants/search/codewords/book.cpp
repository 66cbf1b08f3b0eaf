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

struct Leaf {
  std::array<int8_t, kOctetWeights> levels{};
  int code = 0;
};

// Halves the leaves along their widest axis, again and again, until they are in so many parts.
// Ties go by code, so that the parts are the same with every standard library.
void split(std::span<Leaf> leaves, int parts) {
  if (parts == 1) return;
  std::array<int64_t, kOctetWeights> sums{};
  std::array<int64_t, kOctetWeights> spreads{};
  for (const Leaf& leaf : leaves) {
    for (int j = 0; j < kOctetWeights; ++j) {
      sums[j] += leaf.levels[j];
      spreads[j] += int64_t{leaf.levels[j]} * leaf.levels[j];
    }
  }
  for (int j = 0; j < kOctetWeights; ++j)
    spreads[j] = spreads[j] * std::ssize(leaves) - sums[j] * sums[j];
  const auto axis = std::ranges::max_element(spreads) - spreads.begin();
  const auto middle = std::ssize(leaves) / 2;
  std::ranges::nth_element(leaves, leaves.begin() + middle, {}, [&](const Leaf& leaf) {
    return leaf.levels[axis] * 0x10000 + leaf.code;
  });
  split(leaves.first(middle), parts / 2);
  split(leaves.last(middle), parts / 2);
}

// Parts that are neighbours differ in a bit or two of their numbers. A Hamming code gives them
// different lanes, so that a search can keep both.
int node_of(int part) {
  constexpr std::array kChecks = {15, 7, 11, 13, 14, 3, 12};
  int node = part;
  for (size_t bit = 0; bit < kChecks.size(); ++bit) node ^= (part >> (4 + bit) & 1) * kChecks[bit];
  return node;
}

// Makes the mean of `leaves` point number `place` of `vectors`.
void set_mean(std::span<const Leaf> leaves, int weights, size_t place,
              std::vector<IntLanes>& vectors) {
  for (int j = 0; j < weights; ++j) {
    int sum = 0;
    for (const Leaf& leaf : leaves) sum += leaf.levels[j] * CodewordTree::kLevelUnit;
    vectors[(place / kGroupLanes * weights + j) / 2][place % kGroupLanes] |=
        static_cast<uint16_t>(sum / std::ssize(leaves)) << (j % 2 * 16);
  }
}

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

CodewordTree::CodewordTree(const Coding& coding, int first_code, int count) : codes(count) {
  const int weights = coding.code_weights();
  std::vector<Leaf> leaves(count);
  for (int i = 0; i < count; ++i) {
    leaves[i].code = first_code + i;
    decode_codeword(coding, first_code + i, leaves[i].levels.data());
  }
  cell_vectors = count / 4096;
  probes = std::max(4, 16 / cell_vectors);
  const size_t size = size_t{kGroupLanes} * cell_vectors;
  const auto cells = static_cast<int>(count / size);
  mean_vectors = cells / kGroupLanes;
  means.resize(mean_vectors * weights / 2);
  members.resize(count / kGroupLanes * weights / 2);
  split(leaves, cells);
  for (int part = 0; part < cells; ++part) {
    const std::span<Leaf> own = std::span(leaves).subspan(part * size, size);
    std::ranges::sort(own, {}, &Leaf::code);
    const size_t cell = node_of(part);
    set_mean(own, weights, cell, means);
    for (size_t i = 0; i < size; ++i) {
      set_mean(own.subspan(i, 1), weights, cell * size + i, members);
      codes[cell * size + i] = static_cast<uint16_t>(own[i].code);
    }
  }
}

Book::Book(const Format& format)
    : weights(format.coding.code_weights()),
      signs(format.coding.signs()),
      octet_shift(format.coding.get<OctetShift>().amount),
      largest_level(static_cast<float>(format.coding.largest_level())),
      suited_size(root_mean_square(format.coding)) {
  const Coding& coding = format.coding;
  std::iota(columns.begin(), columns.end(), 0);
  if (coding.has<Trellis>()) {
    const int count =
        (coding.last_code() + 1) / (format.encoder_limits.rule == CodeRule::kSharedTopBit ? 2 : 1);
    auto& trees = index.emplace<std::vector<CodewordTree>>();
    for (int first = 0; first < coding.last_code(); first += count)
      trees.emplace_back(coding, first, count);
  } else if (coding.has<Codebook>()) {
    std::ranges::copy(coding.get<Codebook>().letters, letters.begin());
    index = NibbleTable(coding);
  } else {
    weights = 4;
    std::ranges::copy(coding.table(), letters.begin());
    for (int j = 0; j < kSliceWeights; ++j) columns[j] = j / 4 * 2 + j % 2 + j / 2 % 2 * 16;
  }
}

const Book& book_of(const Format& format) {
  static std::mutex turn;
  static std::map<uint32_t, Book> books;
  const std::lock_guard lock(turn);
  return books.try_emplace(format.gguf_id, format).first->second;
}

}  // namespace tileq::search
