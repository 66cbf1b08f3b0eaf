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

// For codewords of 8 weights. Each axis is halved at its median, and bit j of a cell's number says
// which half it has on axis j. The search takes the weights' own cell, and some across its borders.
struct CodewordOrthants {
  static constexpr int kBorders = 4;  // How many of the nearest may be crossed.

  explicit CodewordOrthants(const Coding& coding);

  float median;
  int probes;  // How many cells to search. Bit k of a probe's number crosses the k-th nearest
               // border.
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
