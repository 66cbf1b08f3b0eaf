// The emulator is trusted only as far as its primitives equal a GPU's.
#include <bit>
#include <cmath>
#include <random>

#include "backends/cuda/emulator/emulator.h"
#include "base/half.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("primitives");

using cuda::Primitive;

constexpr int64_t kWarps = 64;
constexpr int64_t kLanes = kWarps * cuda::kWarpLanes;

std::vector<uint32_t> probe(cuda::Device& device, Primitive primitive,
                            const std::vector<uint32_t>& operands) {
  std::vector<uint32_t> results(4 * kLanes);
  const cuda::Allocation in = device.allocate(4 * std::ssize(operands));
  const cuda::Allocation out = device.allocate(4 * std::ssize(results));
  device.upload(in.get(), operands.data(), 4 * std::ssize(operands));
  device.launch(
      device.kernels().probe, {{kWarps}, cuda::kWarpLanes, 48 * cuda::kWarpLanes},
      {reinterpret_cast<uint32_t*>(in.get()), reinterpret_cast<uint32_t*>(out.get()), primitive});
  device.download(results.data(), out.get(), 4 * std::ssize(results));
  device.finish();
  return results;
}

// For each lane, eight words of fp16 pairs and four floats.
std::vector<uint32_t> numbers(float deviation) {
  const auto values = gaussian(24 * kLanes, 1, deviation);
  std::vector<uint32_t> words;
  for (int64_t i = 0; i < 12 * kLanes; ++i) {
    words.push_back(i % 12 < 8 ? uint32_t{to_half(values[2 * i]).bits} << 16 |
                                     to_half(values[2 * i + 1]).bits
                               : std::bit_cast<uint32_t>(values[2 * i]));
  }
  return words;
}

TEST_CASE("integer primitives give the same bits") {
  std::vector<uint32_t> operands(12 * kLanes);
  std::generate(operands.begin(), operands.end(), std::mt19937(1));
  for (const Primitive primitive :
       {Primitive::kPermute, Primitive::kDot4, Primitive::kShuffleAndBallot, Primitive::kMmaInt8K16,
        Primitive::kMmaInt8K32, Primitive::kLoadMatrices, Primitive::kLoadMatricesTransposed}) {
    CAPTURE(static_cast<int>(primitive));
    CHECK((probe(*subject_device(), primitive, operands) ==
           probe(*cuda::emulator::open(), primitive, operands)));
  }
}

TEST_CASE("fp16 arithmetic gives the same bits, from subnormal to overflowing") {
  for (const float deviation : {1e-6F, 1e-3F, 1.0F, 300.0F}) {
    CHECK((probe(*subject_device(), Primitive::kHalves, numbers(deviation)) ==
           probe(*cuda::emulator::open(), Primitive::kHalves, numbers(deviation))));
  }
}

// Tensor cores add in their own order, and truncate. The sums here have 17 terms of size about 1.
TEST_CASE("fp16 mma and the approximations agree to rounding") {
  for (const Primitive primitive : {Primitive::kMmaHalves, Primitive::kApproximations}) {
    const auto actual = probe(*subject_device(), primitive, numbers(1));
    const auto expected = probe(*cuda::emulator::open(), primitive, numbers(1));
    for (size_t i = 0; i < actual.size(); ++i) {
      const auto value = std::bit_cast<float>(expected[i]);
      const double size =
          std::max<double>(std::fabs(value), primitive == Primitive::kMmaHalves ? 17 : 1);
      REQUIRE(std::fabs(std::bit_cast<float>(actual[i]) - value) <= 0x1p-20 * size);
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
