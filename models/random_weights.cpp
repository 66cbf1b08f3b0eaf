#include "models/random_weights.h"

#include <cstring>
#include <random>

namespace tileq {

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

}  // namespace tileq
