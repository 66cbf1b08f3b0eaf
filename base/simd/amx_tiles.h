// Intel's matrix tiles. PlainTiles documents the functions. They are in assembly, since GCC 12's
// intrinsics do not tell the compiler which memory they read.
#pragma once

#include <array>
#include <cstdint>

#include "base/simd/plain_tiles.h"

namespace tileq::simd {

// It puts the thread's configuration back when it ends, since a host that calls us may have set one
// for good. Where there was none, that releases the tiles.
class AmxTiles {
 public:
  explicit AmxTiles(const TileRows& rows) {
    asm volatile("sttilecfg %0" : "=m"(before_));
    Configuration configuration{.palette = 1};
    for (int tile = 0; tile < kTileCount; ++tile) {
      configuration.row_bytes[tile] = rows[tile] == 0 ? 0 : kTileRowBytes;
      configuration.rows[tile] = rows[tile];
    }
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }
  ~AmxTiles() { asm volatile("ldtilecfg %0" : : "m"(before_)); }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;

  template <int kTile>
  void zero() {
    asm volatile("tilezero %%tmm%c0" : : "n"(kTile));
  }
  template <int kTile>
  void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTile) : "memory");
  }
  template <int kTile>
  void stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTile) : "memory");
  }
  template <int kTile>
  void store(void* to, int64_t stride) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "n"(kTile) : "memory");
  }

  template <int kSums, int kA, int kB>
  void dot_bytes() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
  }
  template <int kSums, int kA, int kB>
  void dot_bfloats() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
  }

 private:
  struct alignas(64) Configuration {
    uint8_t palette = 0;
    std::array<uint8_t, 15> reserved{};
    std::array<uint16_t, 16> row_bytes{};
    std::array<uint8_t, 16> rows{};
  };

  Configuration before_;
};

}  // namespace tileq::simd
