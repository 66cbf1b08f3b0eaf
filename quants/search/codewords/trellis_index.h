// A trellis has too many codewords to search them all. These find a few hundred that are near.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "quants/search/groups.h"

namespace tileq::search {

struct alignas(64) IntLanes : std::array<int32_t, kGroupLanes> {};

// Equally long lists of points. A vector is 16 points, as a pair of their levels in each of
// weights / 2 IntLanes.
struct PointLists {
  static constexpr int kLevelUnit = 64;  // Levels are int16 multiples of its inverse.

  int vectors = 0;  // Of a list.
  std::vector<IntLanes> pairs;
  std::vector<uint16_t> codes;
};

// For codewords of 8 weights. They are sorted into cells of neighbours, and only the few cells with
// the nearest means are searched.
struct CodewordTree {
  explicit CodewordTree(const Coding& coding);

  int probes;  // How many cells to search.
  PointLists means;
  PointLists cells;
};

// For codewords of 4 weights. Each cell of a grid lists the codewords in it and around it.
struct CodewordGrid {
  static constexpr int kWeights = 4;
  static constexpr int kSide = 8;

  CodewordGrid(const Coding& coding, int first_code, int count);

  std::array<float, kSide - 1> edges{};  // The same on every axis. The first axis counts least.
  PointLists cells;
};

}  // namespace tileq::search
