#pragma once

#include <cstdint>

#include "base/error.h"

namespace tileq {

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }
// The size of the parts, when `total` is cut evenly into as few of at most `most` as will do.
constexpr int64_t even_part(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// Sizes stay so far below 2^63 that adding or padding a few of them cannot overflow.
inline constexpr int64_t kMaxSize = int64_t{1} << 56;

// The product of two non-negative sizes that came from a file or a user.
inline int64_t checked_product(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxSize) {
    fail("the size ", a, " x ", b, " is too large");
  }
  return product;
}

}  // namespace tileq
