// What the codeword search's kernel takes and gives. Each lane is a row.
#pragma once

#include <span>

#include "quants/search/codewords/book.h"

namespace tileq::search {

// How an error in a slice counts. Weights are in the order of Book::columns.
struct SliceMetric {
  std::array<float, kSliceWeights> importance{};  // At most 1.
  // Under error feedback, weight j aims higher by moves[j][k] times the error of each weight k of
  // the earlier octets. Null without it.
  const GroupFactor* moves = nullptr;
};

// One candidate for the terms that a group's weights share.
struct Trial {
  Lanes scale;
  IntLanes scale_code;
  int shift = 0;
  int tree = 0;
};

// The best trial so far for each row's group.
struct GroupFit {
  // Set in a codeword if it is shifted.
  static constexpr int kShifted = 1 << 16;

  Lanes error;
  IntLanes scale_code;
  Columns levels;  // With their signs and shifts, by the weight's place in the slice.
  // The digits of each codeword of the slice, or a trellis's code.
  std::array<IntLanes, kSliceWeights / 2> codewords;
};

using OctetLimits = std::array<float, kSliceWeights / kOctetWeights>;

struct GroupTask {
  const Book& book;
  const SliceMetric& metric;
  const Columns& x;       // The slice's weights.
  const Columns& errors;  // Of those before the group.
  int first;              // The group's place in the slice.
  int count;
  int rows;  // Lanes beyond them are left with any result.
  // A trellis gives a row's trial up once its error after octet i exceeds this share of the best
  // trial's whole error. That is the share to be expected by then, and some leeway.
  OctetLimits limits;
};

}  // namespace tileq::search
