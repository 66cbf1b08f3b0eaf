// Spends a number of bytes where they lower the cost most.
#pragma once

#include <cstdint>
#include <vector>

#include "quants/format.h"

namespace tileq {

struct Offer {
  const Format* format;
  int64_t bytes;
  double cost = 0;
};

// Takes one offer from each list, and returns their places. The total is at most `most`, which the
// smallest offers must fit, and at least `least` wherever changing two offers can make it so.
std::vector<size_t> spend(const std::vector<std::vector<Offer>>& lists, int64_t least,
                          int64_t most);

}  // namespace tileq
