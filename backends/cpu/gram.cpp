#include "backends/cpu/gram.h"

#include <cstring>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "base/parallel.h"

namespace tileq::cpu {
namespace {

// This many rows of a panel are packed and summed apart from the others, so another number would
// change the bytes of calibrated files.
constexpr int64_t kDepth = 128;

struct alignas(64) PackedTile {
  float words[kDepth * kBlockLanes];
  float scales[kBlockLanes];
};

}  // namespace

GramMatrix::GramMatrix(int64_t width, Isa isa, Precision precision)
    : width_(width),
      height_(round_up(width, kBlockLanes)),
      kernels_(precision == Precision::kExact ? kernels_for(isa).exact_packed
                                              : kernels_for(isa).packed),
      sums_(checked_product(height_ * height_, sizeof(float))) {}

void GramMatrix::add(std::span<const float> rows, int threads) {
  const int64_t count = std::ssize(rows) / width_;
  const int64_t panels = height_ / kBlockLanes;
  const int64_t tiles = ceil_div(count, kDepth) * panels;
  const auto packed = std::make_unique_for_overwrite<PackedTile[]>(tiles);
  const auto rows_of = [&](int64_t tile) {
    return std::min(kDepth, count - tile / panels * kDepth);
  };
  const auto depth_of = [&](int64_t tile) { return round_up(rows_of(tile), 32); };
  parallel_for(threads, tiles, [&](int64_t tile) {
    const int64_t first = tile % panels * kBlockLanes;
    const int64_t columns = std::min<int64_t>(kBlockLanes, width_ - first);
    alignas(64) float plain[kDepth][kBlockLanes];
    for (int64_t r = 0; r < depth_of(tile); ++r) {
      const bool is_row = r < rows_of(tile);
      const float* row = &rows[is_row ? (tile / panels * kDepth + r) * width_ + first : 0];
      if (is_row && columns == kBlockLanes) {
        std::memcpy(plain[r], row, sizeof(plain[r]));
      } else {
        for (int64_t j = 0; j < kBlockLanes; ++j) plain[r][j] = is_row && j < columns ? row[j] : 0;
      }
    }
    kernels_.pack_columns(plain[0], depth_of(tile), packed[tile].words, kBlockLanes,
                          packed[tile].scales);
  });
  parallel_for(threads, panels, [&](int64_t panel) {
    Upcoming nothing;
    for (int64_t later = panel; later < panels; ++later) {
      for (int64_t tile = panel; tile < tiles; tile += panels) {
        const PackedTile& other = packed[tile - panel + later];
        kernels_.multiply({.x = other.words,
                           .row_stride = 1,
                           .step_stride = kBlockLanes,
                           .row_scales = other.scales,
                           .w = packed[tile].words,
                           .lane_scales = packed[tile].scales,
                           .out = place(later * kBlockLanes, panel * kBlockLanes),
                           .out_stride = kBlockLanes,
                           .rows = kBlockLanes,
                           .lanes = kBlockLanes,
                           .steps = depth_of(tile) / kernels_.word_values,
                           .adds = true},
                          nothing);
      }
    }
  });
}

}  // namespace tileq::cpu
