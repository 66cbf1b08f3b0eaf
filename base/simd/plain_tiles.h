// Intel's matrix tiles (AMX) in plain C++. It defines what AmxTiles does, and lets any CPU run the
// kernels that are written for it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <stdexcept>

#include "base/half.h"

namespace tileq::simd {

inline constexpr int kTileCount = 8;
inline constexpr int kTileRows = 16;
inline constexpr int kTileRowBytes = 64;

// How many rows each tile has. One with none must not be used.
using TileRows = std::array<uint8_t, kTileCount>;

// A thread has one set of tiles at a time. They start as zeros. Strides are in bytes.
class PlainTiles {
 public:
  explicit PlainTiles(const TileRows& rows) : rows_(rows) {}

  template <int kTile>
  void zero() {
    tiles_[kTile] = {};
  }
  template <int kTile>
  void load(const void* from, int64_t stride) {
    for (int64_t r = 0; r < rows_of(kTile); ++r)
      tiles_[kTile][r] = load_as<Row>(static_cast<const uint8_t*>(from) + r * stride);
  }
  // The same, for what will not be needed again soon.
  template <int kTile>
  void stream(const void* from, int64_t stride) {
    load<kTile>(from, stride);
  }
  template <int kTile>
  void store(void* to, int64_t stride) const {
    for (int64_t r = 0; r < rows_of(kTile); ++r)
      store_as(static_cast<uint8_t*>(to) + r * stride, tiles_[kTile][r]);
  }

  // sums[r][i] += sum over k of a[r][k] . b[k][i], where each is a 32-bit word. Here the words of a
  // are four signed bytes, those of b are four unsigned ones, and the sums are int32.
  template <int kSums, int kA, int kB>
  void dot_bytes() {
    check_shapes(kSums, kA, kB);
    for (int r = 0; r < rows_[kSums]; ++r) {
      for (int k = 0; k < kWords; ++k) {
        for (int bit = 0; bit < 32; bit += 8) {
          const auto a =
              static_cast<uint32_t>(int32_t{static_cast<int8_t>(tiles_[kA][r][k] >> bit)});
          for (int i = 0; i < kWords; ++i)
            tiles_[kSums][r][i] += a * (tiles_[kB][k][i] >> bit & 255);
        }
      }
    }
  }
  // Here the words are two bf16, and the sums are floats. Subnormal numbers count as zeros.
  template <int kSums, int kA, int kB>
  void dot_bfloats() {
    check_shapes(kSums, kA, kB);
    for (int r = 0; r < rows_[kSums]; ++r) {
      std::array<float, kWords> even{};
      std::array<float, kWords> odd{};
      for (int k = 0; k < kWords; ++k) {
        const uint32_t a = tiles_[kA][r][k];
        for (int i = 0; i < kWords; ++i) {
          even[i] += flushed(a << 16) * flushed(tiles_[kB][k][i] << 16);
          odd[i] += flushed(a & ~0xFFFFU) * flushed(tiles_[kB][k][i] & ~0xFFFFU);
        }
      }
      for (int i = 0; i < kWords; ++i) {
        uint32_t& sum = tiles_[kSums][r][i];
        sum = std::bit_cast<uint32_t>(flushed(sum) + (even[i] + odd[i]));
      }
    }
  }

 private:
  static constexpr int kWords = kTileRowBytes / 4;
  using Row = std::array<uint32_t, kWords>;

  static float flushed(uint32_t bits) {
    return std::bit_cast<float>((bits & 0x7F800000) == 0 ? 0 : bits);
  }
  // The hardware faults where these throw.
  int rows_of(int tile) const {
    if (rows_[tile] == 0 || rows_[tile] > kTileRows) throw std::logic_error("no such tile");
    return rows_[tile];
  }
  void check_shapes(int sums, int a, int b) const {
    if (rows_of(sums) != rows_of(a) || rows_of(b) != kWords || sums == a || sums == b || a == b)
      throw std::logic_error("the tiles do not fit each other");
  }

  TileRows rows_;
  std::array<std::array<Row, kTileRows>, kTileCount> tiles_{};
};

}  // namespace tileq::simd
