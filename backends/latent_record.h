// What a latent cache holds of one position, on every backend and once saved:
//
//   latent's elements   turned key's elements   [their scales]   CacheExponents
//
// Both vectors are padded with zeros to whole groups. The latent counts as the value, and the
// turned key as the key.
#pragma once

#include "backends/half_range.h"

namespace tileq {

struct LatentRecord {
  int latent_size;
  int turned_size;
  bool is_coded;  // As q8_0, and otherwise as fp16.

  static constexpr int padded(int size) {
    return (size + kCacheGroup - 1) / kCacheGroup * kCacheGroup;
  }
  // These count elements.
  constexpr int turned_first() const { return padded(latent_size); }
  constexpr int elements() const { return turned_first() + padded(turned_size); }

  // These count bytes.
  constexpr int element_at(int element) const { return element * (is_coded ? 1 : 2); }
  constexpr int scale_at(int element) const {
    return element_at(elements()) + (is_coded ? element / kCacheGroup * 2 : 0);
  }
  constexpr int exponents_at() const { return bytes() - static_cast<int>(sizeof(CacheExponents)); }
  constexpr int bytes() const {
    return (scale_at(elements()) + static_cast<int>(sizeof(CacheExponents)) + 15) / 16 * 16;
  }
};

}  // namespace tileq
