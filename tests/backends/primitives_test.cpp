// Holds the subject's primitives, a GPU's or the emulator's, to their definitions in the PTX
// manual. Those are written here a second time, and share no code with the emulator.
#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "base/half.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("primitives");

using cuda::Primitive;

constexpr int64_t kWarps = 64;
constexpr int64_t kLanes = kWarps * cuda::kWarpLanes;

std::vector<uint32_t> probe(Primitive primitive, const std::vector<uint32_t>& operands) {
  cuda::Device& device = *subject_device();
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

// One warp's operands. A lane has A in words 0 to 3, B in 4 and 5, and C in 8 to 11.
struct Warp {
  const uint32_t* words;
  uint32_t index;

  uint32_t at(int lane, int word) const { return words[12 * lane + word]; }
  float real(int lane, int word) const { return std::bit_cast<float>(at(lane, word)); }
};

double signed_byte(uint32_t word, int i) { return static_cast<int8_t>(word >> (8 * i)); }
double half(uint32_t word, int i) {
  return to_float(Half{static_cast<uint16_t>(word >> (16 * i))});
}

// Rounded once, to the nearest and to even. Going through a float would round twice.
uint32_t half_bits(double value) {
  const int last_place = std::max(value == 0 ? 0 : std::ilogb(value), -14) - 10;
  return to_half(static_cast<float>(
                     std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place)))
      .bits;
}

// Element `word` of a lane's share of A times B, whose words each hold `count` elements.
double mma(const Warp& warp, int lane, int word, int depth, int count,
           double (*element)(uint32_t, int)) {
  const int row = lane / 4 + word / 2 * 8;
  const int column = lane % 4 * 2 + word % 2;
  double sum = 0;
  for (int k = 0; k < depth; ++k) {
    const int part = k / (4 * count);
    const int holder = k / count % 4;
    sum += element(warp.at(row % 8 * 4 + holder, 2 * part + row / 8), k % count) *
           element(warp.at(column * 4 + holder, 4 + part), k % count);
  }
  return sum;
}

using Definition = std::function<uint32_t(const Warp& warp, int lane, int word)>;

// Compares the first `words` of each lane's results.
void check_bits(Primitive primitive, const std::vector<uint32_t>& operands, int words,
                const Definition& definition) {
  const auto results = probe(primitive, operands);
  for (int i = 0; i < 4 * kLanes; ++i) {
    const int64_t index = i / 4 / cuda::kWarpLanes;
    const Warp warp{&operands[index * 12 * cuda::kWarpLanes], static_cast<uint32_t>(index)};
    if (i % 4 >= words) continue;
    REQUIRE_MESSAGE(results[i] == definition(warp, i / 4 % cuda::kWarpLanes, i % 4), "primitive ",
                    static_cast<int>(primitive), ", result ", i);
  }
}

std::vector<uint32_t> random_words() {
  std::vector<uint32_t> operands(12 * kLanes);
  std::generate(operands.begin(), operands.end(), std::mt19937(1));
  return operands;
}

TEST_CASE("permutes, dot products, shuffles and ballots") {
  check_bits(Primitive::kPermute, random_words(), 1, [](const Warp& warp, int lane, int /*word*/) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i) {
      const auto nibble = static_cast<int>(warp.at(lane, 2) >> (4 * i) & 15);
      const uint32_t byte = warp.at(lane, nibble / 4 % 2) >> (nibble % 4 * 8) & 255;
      result |= (nibble < 8 ? byte : byte / 128 * 255) << (8 * i);
    }
    return result;
  });
  check_bits(Primitive::kDot4, random_words(), 1, [](const Warp& warp, int lane, int /*word*/) {
    double sum = 0;
    for (int i = 0; i < 4; ++i)
      sum += signed_byte(warp.at(lane, 0), i) * signed_byte(warp.at(lane, 1), i);
    return warp.at(lane, 2) + static_cast<int32_t>(sum);
  });
  check_bits(
      Primitive::kShuffleAndBallot, random_words(), 4, [](const Warp& warp, int lane, int word) {
        uint32_t votes = 0;
        for (int i = 0; i < cuda::kWarpLanes; ++i) votes |= warp.at(i, 1) % 2 << i;
        return std::array{warp.at(lane ^ 1, 0), warp.at(lane ^ 22, 0), votes, warp.index}[word];
      });
}

TEST_CASE("int8 mma, and loading matrices") {
  for (const int depth : {16, 32}) {
    check_bits(depth == 16 ? Primitive::kMmaInt8K16 : Primitive::kMmaInt8K32, random_words(), 4,
               [&](const Warp& warp, int lane, int word) {
                 return warp.at(lane, 8 + word) +
                        static_cast<int32_t>(mma(warp, lane, word, depth, 4, signed_byte));
               });
  }
  // Lane 8j + i offers its A as row i of matrix j.
  check_bits(Primitive::kLoadMatrices, random_words(), 4, [](const Warp& warp, int lane, int word) {
    return warp.at(8 * word + lane / 4, lane % 4);
  });
  check_bits(Primitive::kLoadMatricesTransposed, random_words(), 4,
             [](const Warp& warp, int lane, int word) {
               const auto of_row = [&](int row) {
                 return warp.at(8 * word + row, lane / 8) >> (lane / 4 % 2 * 16) & 0xFFFF;
               };
               return of_row(lane % 4 * 2) | of_row(lane % 4 * 2 + 1) << 16;
             });
}

TEST_CASE("fp16 arithmetic, from subnormal to overflowing") {
  for (const float deviation : {1e-6F, 1e-3F, 1.0F, 300.0F}) {
    check_bits(Primitive::kHalves, numbers(deviation), 4, [](const Warp& warp, int lane, int word) {
      if (word == 3) return std::bit_cast<uint32_t>(static_cast<float>(half(warp.at(lane, 3), 0)));
      const auto value = [&](int i) {
        const double a = half(warp.at(lane, 0), i);
        const double b = half(warp.at(lane, 1), i);
        return std::array<double, 3>{a + b, a * b + half(warp.at(lane, 2), i),
                                     warp.real(lane, 8 + i)}[word];
      };
      return half_bits(value(0)) | half_bits(value(1)) << 16;
    });
  }
}

// Tensor cores add in their own order, and truncate. The sums here have 17 terms of size about 1.
TEST_CASE("fp16 mma and the approximations, to rounding") {
  const auto operands = numbers(1);
  const auto sums = probe(Primitive::kMmaHalves, operands);
  const auto approximations = probe(Primitive::kApproximations, operands);
  const auto check_near = [](uint32_t bits, double expected, double size) {
    REQUIRE(std::fabs(std::bit_cast<float>(bits) - expected) <=
            0x1p-20 * std::max(std::fabs(expected), size));
  };
  for (int i = 0; i < 4 * kLanes; ++i) {
    const Warp warp{&operands[int64_t{i} / 4 / cuda::kWarpLanes * 12 * cuda::kWarpLanes], 0};
    const int lane = i / 4 % cuda::kWarpLanes;
    check_near(sums[i], warp.real(lane, 8 + i % 4) + mma(warp, lane, i % 4, 16, 2, half), 17);
    const double angle = std::numbers::pi * warp.real(lane, 10);
    check_near(approximations[i],
               std::array{1.0 / warp.real(lane, 8), std::exp2(double{warp.real(lane, 9)}),
                          std::sin(angle), std::cos(angle)}[i % 4],
               1);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
