#include "backends/cpu/gram.h"

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "base/parallel.h"

namespace tileq::cpu {
namespace {

// This many rows of a panel fit the first-level cache. They are summed apart from the others, so
// another number would change the bytes of calibrated files.
constexpr int64_t kDepth = 128;

}  // namespace

GramMatrix::GramMatrix(int64_t width, Isa isa)
    : width_(width),
      isa_(isa),
      sums_(checked_product(round_up(width, kPanelColumns) * width, sizeof(float))) {}

void GramMatrix::add(std::span<const float> rows, int threads) {
  const int64_t count = std::ssize(rows) / width_;
  const int64_t panels = ceil_div(width_, kPanelColumns);
  const int64_t tiles = ceil_div(count, kDepth) * panels;
  // The kernel takes one operand as [row][column] and the other as [column][row].
  const Buffer plain(tiles * kDepth * kPanelColumns * int64_t{sizeof(float)});
  const Buffer transposed(plain.size());
  const auto tile_in = [](const Buffer& buffer, int64_t tile) {
    return buffer.data<float>() + tile * kDepth * kPanelColumns;
  };
  const auto depth_of = [&](int64_t tile) {
    return std::min(kDepth, count - tile / panels * kDepth);
  };
  parallel_for(threads, tiles, [&](int64_t tile) {
    const int64_t first = tile % panels * kPanelColumns;
    const int64_t columns = std::min(kPanelColumns, width_ - first);
    for (int64_t r = 0; r < depth_of(tile); ++r) {
      const float* row = &rows[(tile / panels * kDepth + r) * width_ + first];
      std::copy_n(row, columns, tile_in(plain, tile) + r * kPanelColumns);
      for (int64_t j = 0; j < columns; ++j) tile_in(transposed, tile)[j * kDepth + r] = row[j];
    }
  });
  const auto multiply = kernels_for(isa_).floats.multiply_f32;
  parallel_for(threads, panels, [&](int64_t panel) {
    const int64_t first = panel * kPanelColumns;
    for (int64_t tile = panel; tile < tiles; tile += panels) {
      // The transposed tiles of the later panels follow this one's.
      multiply({.w = tile_in(plain, tile),
                .w_stride = kPanelColumns,
                .x = tile_in(transposed, tile),
                .x_stride = kDepth,
                .out = place(first, first),
                .out_stride = kPanelColumns,
                .tokens = width_ - first,
                .width = kPanelColumns,
                .depth = depth_of(tile)});
    }
  });
}

}  // namespace tileq::cpu
