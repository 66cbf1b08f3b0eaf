// What the CPU does only for long contexts: splits that threads share, and prompts in pairs of
// int16. ops_test.cpp holds the float kernels to the definition.
#include <cmath>

#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ops");

// Two query heads share a key head.
class Attending {
 public:
  Attending(const op::Attention& attention, int64_t tokens)
      : size_(attention.head_size), tokens_(tokens) {
    for (int i = 0; i < 3; ++i) {
      graph_.input(width(i));
      rows[i] = gaussian(tokens * width(i), 5 + i);
    }
    graph_.attention(attention, 0, 1, 2);
  }

  // In batches of those sizes, and then the rest.
  std::vector<float> results(const Setup& setup, std::vector<int64_t> counts = {},
                             CacheType type = CacheType::kF16) const {
    const auto program = subject(setup).compile(graph_, {tokens_, 1, tokens_, 1, type, type});
    // What an earlier sequence left in the cache must not show through.
    const std::vector<float> stale(tokens_ * width(0), NAN);
    run(*program, {stale, stale, stale}, 0, tokens_);
    std::vector<float> all;
    counts.push_back(tokens_);
    int64_t position = 0;
    for (const int64_t wanted : counts) {
      const int64_t count = std::min(wanted, tokens_ - position);
      std::ranges::copy(run(*program, rows, position, count), std::back_inserter(all));
      position += count;
    }
    return all;
  }

  using Rows = std::array<std::vector<float>, 3>;
  Rows rows;  // Queries, keys and values.

 private:
  int64_t width(int input) const { return input == 0 ? 2 * size_ : size_; }
  std::span<const float> run(Program& program, const Rows& all, int64_t position,
                             int64_t count) const {
    std::array<std::span<const float>, 3> inputs;
    for (int i = 0; i < 3; ++i)
      inputs[i] = std::span(all[i]).subspan(position * width(i), count * width(i));
    return program.run({.count = count, .position = position, .inputs = inputs});
  }

  int64_t size_;
  int64_t tokens_;
  Graph graph_;
};

constexpr Setup kExact{.threads = 1, .precision = Precision::kExact};
constexpr double kPairsLimit = 0x1p-11;  // They round about as fp16 does.

TEST_CASE("splits of a context merge to the whole softmax, with the same bits on any threads") {
  if (subject_device()) return;
  constexpr int64_t kTokens = 1100;
  constexpr int64_t kSize = 8;
  const Tensor sinks = tensor_in_memory("sinks", {2}, std::vector<float>{1, 4});
  for (const op::Attention& attention : {op::Attention{.head_size = kSize, .sinks = &sinks},
                                         {kSize, 560},
                                         {.head_size = kSize, .window = 1030, .chunked = true}}) {
    const Attending test(attention, kTokens);
    const std::vector<float> whole = test.results(kExact);
    // The small batches cross the end of a split, and that of a chunk.
    CHECK(test.results({.threads = 3, .precision = Precision::kExact},
                       {510, 4, 508, 1, 3, 2, 4, 1, 1, 65}) == whole);

    const int64_t from = attention.chunked ? 1030 : attention.window == 0 ? 0 : kTokens - 560;
    const auto cached = [&](int side, int64_t i) { return to_float(to_half(test.rows[side][i])); };
    double total = attention.sinks == nullptr ? 0 : std::exp(4.0);
    std::vector<double> sums(kSize);
    for (int64_t first = from * kSize; first < kTokens * kSize; first += kSize) {
      double score = 0;
      for (int64_t i = 0; i < kSize; ++i)
        score += test.rows[0][whole.size() - kSize + i] * cached(1, first + i);
      const double weight = std::exp(score / std::sqrt(kSize));
      total += weight;
      for (int64_t i = 0; i < kSize; ++i) sums[i] += weight * cached(2, first + i);
    }
    for (int64_t i = 0; i < kSize; ++i)
      CHECK(std::fabs(whole[whole.size() - kSize + i] - sums[i] / total) < 1e-6);
  }
}

TEST_CASE("an 8-bit cache has the same bits however it is split, and is near fp16") {
  if (subject_device()) return;
  for (const int64_t size : {int64_t{40}, kMaxHeadSize}) {
    CAPTURE(size);
    const int64_t tokens = size == 40 ? 520 : 70;
    const Attending test({size}, tokens);
    const std::vector<float> whole = test.results(kExact, {}, CacheType::kQ8_0);
    CHECK(test.results({.threads = 3, .precision = Precision::kExact}, {tokens - 10, 4, 1, 3},
                       CacheType::kQ8_0) == whole);
    // Keys and values are each off by about 0.55%.
    CHECK(relative_difference(whole, test.results(kExact)) < 0.01);
  }
}

TEST_CASE("a long prompt in pairs of int16 is near the floats, with every option and cache type") {
  if (subject_device()) return;
  constexpr int64_t kTokens = 331;
  const Tensor sinks = tensor_in_memory("sinks", {2}, std::vector<float>{-3, 5});
  for (const op::Attention& attention :
       {op::Attention{2},
        {40},
        {128},
        {24, 1},
        {24, 33},
        {24, 64},
        {24, 130},
        {.head_size = 24, .window = 40, .scale = 0.3F, .soft_cap = 5, .sinks = &sinks},
        {.head_size = 24, .window = 100, .chunked = true, .temperature = {0.1F, 9}}}) {
    CAPTURE(concat("size ", attention.head_size, ", window ", attention.window));
    const Attending test(attention, kTokens);
    for (const CacheType type : {CacheType::kF16, CacheType::kQ8_0}) {
      const std::vector<float> fast = test.results({}, {261, 37}, type);
      CHECK(relative_difference(fast, test.results(kExact, {}, type)) < kPairsLimit);
      if (attention.window == 33) CHECK(test.results({.threads = 7}, {261, 37}, type) == fast);
    }
  }
}

TEST_CASE("it is as near beyond the range of fp16, and a NaN spoils only the tokens that see it") {
  if (subject_device()) return;
  constexpr int64_t kTokens = 260;
  constexpr int64_t kSize = 24;
  for (const auto& [for_keys, for_values] :
       {std::pair(0x1p20F, 0x1p-40F), {0x1p-30F, 0x1p17F}, {0x1p90F, 0x1p100F}}) {
    Attending test({kSize}, kTokens);
    for (float& value : test.rows[0]) value /= for_keys;
    for (float& value : test.rows[1]) value *= for_keys;
    for (float& value : test.rows[2]) value *= for_values;
    CHECK(relative_difference(test.results({}), test.results(kExact)) < kPairsLimit);
  }
  for (const int side : {1, 2}) {
    Attending test({kSize}, kTokens);
    test.rows[side].back() = NAN;
    const std::vector<float> results = test.results({});
    CHECK(std::isnan(results.back()));
    CHECK(std::isfinite(results[(kTokens - 1) * 2 * kSize - 1]));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
