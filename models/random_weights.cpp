#include "models/random_weights.h"

#include <cstring>
#include <random>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "ggml/bundles.h"
#include "quants/encode.h"
#include "quants/interleaved.h"

namespace tileq {
namespace {

std::vector<uint8_t> encoded_rows(const Tensor& tensor, int64_t rows, const Format& format,
                                  int threads) {
  constexpr int64_t kPieceRows = 16;
  const Encoder encoder(format, tensor.columns(), {.effort = 0});
  const int64_t stride = format.row_bytes(tensor.columns());
  std::vector<uint8_t> bytes(rows * stride);
  parallel_for(threads, ceil_div(rows, kPieceRows), [&](int64_t i) {
    const int64_t first = i * kPieceRows;
    encoder.encode(tensor.decode(first, std::min(kPieceRows, rows - first)),
                   &bytes[first * stride]);
  });
  return bytes;
}

}  // namespace

void fill_gaussian(std::span<float> values, uint32_t seed, float deviation) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> gaussian(0, deviation);
  for (float& value : values) value = gaussian(engine);
}

Tensor gaussian_tensor(const std::string& name, int64_t columns, int64_t rows, uint32_t seed,
                       float deviation) {
  return {
      name, &format_named("F32"), {columns, rows}, [=](int64_t first, int64_t count, uint8_t* out) {
        std::vector<float> row(columns);
        for (int64_t r = 0; r < count; ++r) {
          fill_gaussian(row, static_cast<uint32_t>(seed * 1000003LL + first + r), deviation);
          std::memcpy(out + r * columns * sizeof(float), row.data(), columns * sizeof(float));
        }
      }};
}

Tensor encoded_by_sampling(const Tensor& noise, const Format& format, int threads) {
  if (format.is_interleaved())
    return interleaved(encoded_by_sampling(noise, plain_rows(format), threads), format);
  constexpr int64_t kSampleWeights = 1 << 19;
  const int64_t rows =
      std::min(noise.rows(), std::max<int64_t>(16, kSampleWeights / noise.columns()));
  const auto sample =
      std::make_shared<const std::vector<uint8_t>>(encoded_rows(noise, rows, format, threads));
  const int64_t stride = format.row_bytes(noise.columns());
  const int64_t header = format.row_header_bytes();
  const int64_t span = ceil_div(kSpanWeights, format.block_weights) * format.block_bytes;
  const auto read = [=](int64_t first, int64_t count, uint8_t* out) {
    for (int64_t row = first; row < first + count; ++row, out += stride) {
      std::memcpy(out, &(*sample)[row % rows * stride], stride);
      if (row < rows) continue;
      // Equal rows would make tokens alike, and so the experts that they choose.
      std::minstd_rand draw(static_cast<uint32_t>(row));
      draw.discard(1);  // The first is in proportion to a small seed.
      for (int64_t at = header; at < stride; at += span) {
        const int64_t donor = static_cast<int64_t>(draw() >> 8) % rows;
        std::memcpy(out + at, &(*sample)[donor * stride + at], std::min(span, stride - at));
      }
    }
  };
  return {noise.name, &format, noise.shape, read};
}

}  // namespace tileq
