#pragma once

namespace tileq {

// Sharpens attention as a sequence grows. The scores of the token at position p are multiplied by
// 1 + weight * ln(1 + floor((p + 1) / period)). Device code includes this file, so it includes
// nothing.
struct Temperature {
  float weight = 0;
  int period = 1;
};

}  // namespace tileq
