#pragma once

namespace tileq {

inline constexpr int kMaxDeltaHeads = 1024;
inline constexpr int kMaxDeltaHeadSize = 256;
inline constexpr int kMaxConvolutionTaps = 16;

// The heads of op::DeltaRule. Each value head remembers a matrix of key_size rows by value_size
// columns. Device code includes this file, so it includes nothing.
struct DeltaHeads {
  // Backends store a matrix as bands of this many columns, each row after row. The last is padded.
  static constexpr int kBandColumns = 64;

  int key_heads = 0;  // There are as many query heads, of the same size.
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  // Value head h uses key head h % key_heads. Otherwise neighbours share one.
  bool take_turns = false;

  constexpr int sharing() const { return value_heads / key_heads; }
  constexpr int key_width() const { return key_heads * key_size; }
  constexpr int value_width() const { return value_heads * value_size; }
  // Of all queries, keys and values.
  constexpr int width() const { return 2 * key_width() + value_width(); }

  constexpr int key_head(int value_head) const {
    return take_turns ? value_head % key_heads : value_head / sharing();
  }
  // One of the sharing() that use a key head.
  constexpr int value_head(int key_head, int index) const {
    return take_turns ? index * key_heads + key_head : key_head * sharing() + index;
  }

  constexpr int band_floats() const { return key_size * kBandColumns; }
  constexpr int matrix_floats() const {
    return (value_size + kBandColumns - 1) / kBandColumns * band_floats();
  }
};

// Added to the squared length of a query or a key.
inline constexpr float kDeltaEpsilon = 1e-6F;

}  // namespace tileq
