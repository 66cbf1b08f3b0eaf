#include "quants/search/codewords/trellis_index.h"

#include <algorithm>

#include "quants/decode.h"

namespace tileq::search {
namespace {

struct Leaf {
  std::array<int8_t, kOctetWeights> levels{};
  int code = 0;
};

// Halves the leaves along `axis`, and then along each lower one. Ties go by code, so that the parts
// are the same with every standard library.
void split(std::span<Leaf> leaves, int axis) {
  if (axis < 0) {
    std::ranges::sort(leaves, {}, &Leaf::code);
    return;
  }
  const auto middle = std::ssize(leaves) / 2;
  std::ranges::nth_element(leaves, leaves.begin() + middle, {}, [&](const Leaf& leaf) {
    return leaf.levels[axis] * 0x10000 + leaf.code;
  });
  split(leaves.first(middle), axis - 1);
  split(leaves.last(middle), axis - 1);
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

void set_point(const Leaf& leaf, int weights, size_t place, PointLists& lists) {
  for (int j = 0; j < weights; ++j) {
    lists.pairs[(place / kGroupLanes * weights + j) / 2][place % kGroupLanes] |=
        static_cast<uint16_t>(leaf.levels[j] * PointLists::kLevelUnit) << (j % 2 * 16);
  }
  lists.codes[place] = static_cast<uint16_t>(leaf.code);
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

CodewordOrthants::CodewordOrthants(const Coding& coding) {
  constexpr int kCells = 1 << kOctetWeights;
  std::vector<Leaf> leaves = leaves_of(coding, 0, coding.last_code() + 1);
  const auto size = static_cast<int>(leaves.size() / kCells);
  // Doubling them would take another 2 to 6% off the squared error on SmolLM2, in twice the time.
  probes = size < kCells ? 12 : coding.has_signs() ? 6 : 3;
  cells = empty_lists(kCells, size / kGroupLanes, kOctetWeights);
  split(leaves, kOctetWeights - 1);
  const auto upper = std::span(leaves).last(leaves.size() / 2);
  const auto last_level = [](const Leaf& leaf) { return leaf.levels.back(); };
  median = last_level(std::ranges::min(upper, {}, last_level));
  for (size_t i = 0; i < leaves.size(); ++i) set_point(leaves[i], kOctetWeights, i, cells);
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
      set_point(leaves[keys[i] % count], kWeights, cell * kListed + i, cells);
  }
}

}  // namespace tileq::search
