// Times one product through the shared library, to compare its builds for two systems.
#include <tileq.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr int64_t kSize = 4096;

void check(tileq_status status) {
  if (status == TILEQ_OK) return;
  std::fprintf(stderr, "%s\n", tileq_error());
  std::exit(1);
}

// Over a second and a half.
double median_milliseconds(const tileq_product& product) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  for (const auto end = Clock::now() + std::chrono::milliseconds(1500); Clock::now() < end;) {
    const auto start = Clock::now();
    check(tileq_multiply(&product));
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main() {
  std::vector<float> x(kSize * kSize);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  tileq_tensor weights{"weights", 0, 2, {kSize, kSize, 1, 1}, nullptr, 0, nullptr};
  check(tileq_type_named("IQ4_K", &weights.type));
  check(tileq_row_bytes(weights.type, kSize, &weights.bytes));
  std::vector<uint8_t> bytes(weights.bytes *= kSize);
  check(tileq_quantize(weights.type, kSize, kSize, x.data(), nullptr, 1, 0, bytes.data()));
  weights.data = bytes.data();
  tileq_matrix* matrix = nullptr;
  check(tileq_matrix_create(&weights, 0, 0, &matrix));

  std::vector<float> out(512 * kSize);
  for (const int32_t threads : {1, 2}) {
    for (const int32_t tokens : {1, 512}) {
      std::printf("IQ4_K, 4096 x 4096, %d tokens, %d threads: %.3f ms\n", tokens, threads,
                  median_milliseconds({matrix, tokens, x.data(), out.data(), threads, nullptr, 0}));
    }
  }
  tileq_matrix_free(matrix);
}
