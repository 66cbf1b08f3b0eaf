#include "quants/search/codewords/trellis_index.h"

#include <algorithm>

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

std::vector<Leaf> leaves_of(const Coding& coding, int first_code, int count) {
  std::vector<Leaf> leaves(count);
  for (int i = 0; i < count; ++i) {
    leaves[i].code = first_code + i;
    decode_codeword(coding, first_code + i, leaves[i].levels.data());
  }
  return leaves;
}

PointLists empty_lists(size_t lists, int vectors, int weights) {
  return {vectors, std::vector<IntLanes>(lists * vectors * weights / 2),
          std::vector<uint16_t>(lists * vectors * kGroupLanes)};
}

// Makes the mean of `leaves` point number `place`.
void set_point(std::span<const Leaf> leaves, int weights, size_t place, PointLists& lists) {
  for (int j = 0; j < weights; ++j) {
    int sum = 0;
    for (const Leaf& leaf : leaves) sum += leaf.levels[j] * PointLists::kLevelUnit;
    lists.pairs[(place / kGroupLanes * weights + j) / 2][place % kGroupLanes] |=
        static_cast<uint16_t>(sum / static_cast<int>(leaves.size())) << (j % 2 * 16);
  }
  lists.codes[place] = static_cast<uint16_t>(leaves[0].code);
}

using GridPlace = std::array<int, CodewordGrid::kWeights>;

GridPlace place_of(int number, int side) {
  GridPlace place;
  for (int& each : place) {
    each = number % side;
    number /= side;
  }
  return place;
}

// The leaves of the block of three cells a side that lies around `place`, or against it at an edge.
std::vector<Leaf> leaves_around(const GridPlace& place, std::span<const std::vector<Leaf>> cells) {
  constexpr int kSide = CodewordGrid::kSide;
  std::vector<Leaf> found;
  for (int i = 0; i < 3 * 3 * 3 * 3; ++i) {
    const GridPlace step = place_of(i, 3);
    int cell = 0;
    for (int j = CodewordGrid::kWeights - 1; j >= 0; --j)
      cell = cell * kSide + std::clamp(place[j] - 1, 0, kSide - 3) + step[j];
    found.insert(found.end(), cells[cell].begin(), cells[cell].end());
  }
  return found;
}

}  // namespace

CodewordTree::CodewordTree(const Coding& coding) {
  constexpr int kCells = 256;
  std::vector<Leaf> leaves = leaves_of(coding, 0, coding.last_code() + 1);
  const size_t size = leaves.size() / kCells;
  // Doubling them would take another 2 to 4% off the error on SmolLM2, in nearly twice the time.
  probes = size < kCells ? kGroupLanes : coding.has_signs() ? 8 : 5;
  means = empty_lists(1, kCells / kGroupLanes, kOctetWeights);
  cells = empty_lists(kCells, static_cast<int>(size / kGroupLanes), kOctetWeights);
  split(leaves, kCells);
  for (int part = 0; part < kCells; ++part) {
    const std::span<Leaf> own = std::span(leaves).subspan(part * size, size);
    std::ranges::sort(own, {}, &Leaf::code);
    const size_t cell = node_of(part);
    set_point(own, kOctetWeights, cell, means);
    for (size_t i = 0; i < size; ++i)
      set_point(own.subspan(i, 1), kOctetWeights, cell * size + i, cells);
  }
}

CodewordGrid::CodewordGrid(const Coding& coding, int first_code, int count) {
  constexpr int kCells = kSide * kSide * kSide * kSide;
  constexpr int kVectors = 4;  // Eight times a cell's own codewords.
  constexpr size_t kListed = size_t{kGroupLanes} * kVectors;
  const std::vector<Leaf> leaves = leaves_of(coding, first_code, count);
  // Levels count by their rank, in which the codewords are spread evenly.
  std::array<int, 256> ranks{};
  for (const Leaf& leaf : leaves) ++ranks[leaf.levels[0] + 128];
  for (int level = 0, below = 0; level < 256; ++level) {
    const int own = ranks[level];
    ranks[level] = std::min(count - 1, below + own / 2);
    below += own;
    const int slab = ranks[level] * kSide / count;
    if (slab < kSide - 1) edges[slab] = static_cast<float>(level) - 127.5F;
  }
  std::vector<std::vector<Leaf>> members(kCells);
  for (const Leaf& leaf : leaves) {
    int cell = 0;
    for (int j = kWeights - 1; j >= 0; --j)
      cell = cell * kSide + ranks[leaf.levels[j] + 128] * kSide / count;
    members[cell].push_back(leaf);
  }

  cells = empty_lists(kCells, kVectors, kWeights);
  for (int cell = 0; cell < kCells; ++cell) {
    const GridPlace place = place_of(cell, kSide);
    std::vector<int64_t> keys;  // A distance, and then a code.
    for (const Leaf& leaf : leaves_around(place, members)) {
      int64_t distance = 0;
      for (int j = 0; j < kWeights; ++j) {
        const int64_t apart =
            ranks[leaf.levels[j] + 128] - (2 * place[j] + 1) * count / (2 * kSide);
        distance += apart * apart;
      }
      keys.push_back(distance * count + leaf.code - first_code);
    }
    std::ranges::nth_element(keys, keys.begin() + kListed);
    std::sort(keys.begin(), keys.begin() + kListed);
    for (size_t i = 0; i < kListed; ++i)
      set_point(std::span(leaves).subspan(keys[i] % count, 1), kWeights, cell * kListed + i, cells);
  }
}

}  // namespace tileq::search
