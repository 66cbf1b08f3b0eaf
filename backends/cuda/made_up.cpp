#include "backends/cuda/made_up.h"

#include <random>

#include "quants/encode.h"

namespace tileq::cuda {
namespace {

// Any bits are valid codewords, and searching for good ones would take longer than a check.
std::vector<uint8_t> some_rows(const Format& format, int64_t columns, int64_t rows) {
  std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
  if (!format.coding.has_codewords()) {
    Encoder(format, columns, {.effort = 0}).encode(noise(rows * columns, 0), bytes.data());
    return bytes;
  }
  std::mt19937 engine(1);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(engine());
  for (int64_t r = 0; r < rows; ++r) {
    uint8_t* row = &bytes[r * format.row_bytes(columns)];
    for (int64_t first = 0; first < columns; first += kSpanWeights) {
      Terms terms = format.read_terms(row, first, kSpanWeights);
      terms.scale = std::uniform_real_distribution(0.01F, 0.02F)(engine);
      format.write_terms(terms, first, kSpanWeights, row);
    }
  }
  return bytes;
}

}  // namespace

std::vector<float> noise(int64_t count, uint32_t seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(engine);
  return values;
}

Tensor made_up_matrix(const Format& format, std::vector<int64_t> shape, int64_t distinct) {
  const int64_t size = format.row_bytes(shape[0]);
  const auto read = [=, rows = some_rows(format, shape[0], distinct)](int64_t first, int64_t count,
                                                                      uint8_t* out) {
    for (int64_t r = 0; r < count; ++r)
      std::memcpy(out + r * size, &rows[(first + r) % distinct * size], size);
  };
  return {"check", &format, std::move(shape), read};
}

}  // namespace tileq::cuda
