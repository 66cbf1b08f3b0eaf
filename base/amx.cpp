#ifdef __x86_64__

#include "base/amx.h"

#include <cpuid.h>

#include <random>

#include "base/os/os.h"
#include "base/simd/amx_tiles.h"

namespace tileq {
namespace {

bool cpu_has_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  std::array<unsigned, 4> r{};
  return __get_cpuid_count(7, 0, &r[0], &r[1], &r[2], &r[3]) != 0 &&
         (r[3] & kBf16TilesAndInt8) == kBf16TilesAndInt8;
}

using TileWords = std::array<uint32_t, simd::kTileRows * simd::kTileRowBytes / 4>;

// Both products, with a short tile. The bf16 are from 1 to 2 in size, so any order of sums is
// exact.
template <class Tiles>
std::array<TileWords, 2> try_tiles() {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): both get the same operands.
  std::array<TileWords, 2> operands;
  for (TileWords& words : operands) {
    for (uint32_t& word : words) word = (random() & 0x807F807F) | 0x3F803F80;
  }
  std::array<TileWords, 2> sums{};
  Tiles tiles({11, 11, 11, simd::kTileRows});
  tiles.template stream<2>(operands[0].data(), simd::kTileRowBytes);
  tiles.template load<3>(operands[1].data(), simd::kTileRowBytes);
  tiles.template dot_bytes<0, 2, 3>();
  tiles.template dot_bfloats<1, 2, 3>();
  tiles.template store<0>(sums[0].data(), simd::kTileRowBytes);
  tiles.template store<1>(sums[1].data(), simd::kTileRowBytes);
  return sums;
}

}  // namespace

bool has_working_amx() {
  static const bool kWorks = cpu_has_amx() && os::permit_amx() &&
                             try_tiles<simd::AmxTiles>() == try_tiles<simd::PlainTiles>();
  return kWorks;
}

}  // namespace tileq

#endif
