// What the codeword search's kernel takes and gives. Each lane is a row.
#pragma once

#include <span>

#include "quants/search/codewords/book.h"

namespace tileq::search {

// One candidate for the terms that a group's weights share.
struct Trial {
  Lanes scale;
  IntLanes scale_code;
  int shift = 0;
  int grid = 0;
};

// The best trial so far for each row's group.
struct GroupFit {
  // Set in a codeword if it is shifted.
  static constexpr int kShifted = 1 << 16;

  // The error up to the end of each octet of the slice, from the start of the group.
  std::array<Lanes, kSliceWeights / kOctetWeights> errors;
  IntLanes scale_code;
  Columns levels;  // With their signs and shifts, by the weight's place in the slice.
  // The digits of each codeword of the slice, or a trellis's code.
  std::array<IntLanes, kSliceWeights / 2> codewords;
};

// Weights are in the order of Book::columns.
struct GroupTask {
  const Book& book;
  const Columns& x;       // The slice's weights.
  const Columns& w;       // The say of each in the error.
  const Columns& errors;  // Of those before the group.
  // Under error feedback, weight j aims higher by moves[j][k] times the error of each weight k of
  // the earlier octets. Null without it.
  const GroupFactor* moves;
  int first;  // The group's place in the slice.
  int count;
  int rows;  // Lanes beyond them are left with any result.
  // A trellis gives a row's trial up once it trails the best by this share of the error that the
  // best had yet to make.
  float leeway;
};

}  // namespace tileq::search
