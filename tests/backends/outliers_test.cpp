// Activations that dwarf their neighbours, in columns whose weights are as much smaller.
#include <numeric>

#include "tests/backends/subject.h"
#include "tests/backends/sweeps.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("matmul");

constexpr double kMostError = 0.03;
constexpr int64_t kColumns = 256;
constexpr int64_t kRows = 64;

// One for each kind of kernel.
std::vector<int64_t> token_counts() {
  if (cpu_is_slowed() || subject_repeats_another()) return {40};
  return {2, 7, 40};
}

// With the method that `fast` chooses.
void check_product(const Tensor& matrix, const OutlierChannels& outliers) {
  CAPTURE(concat(matrix.format->name, ", ", outliers.count, " of size ", outliers.size));
  Graph graph;
  graph.matmul({&matrix}, graph.input(matrix.columns()));
  const auto program = subject({.threads = 1}).compile(graph, {40, 1, 40});
  for (const int64_t tokens : token_counts()) {
    CAPTURE(tokens);
    CHECK(relative_error(*program, matrix, tokens, outliers) < kMostError);
  }
}

void check_format(const Format& format, const OutlierChannels& outliers) {
  check_product(gaussian_matrix(format, kRows, kColumns, 1, 1, outliers), outliers);
}

TEST_CASE("outlier channels cost under 3%, for every type and kernel") {
  const std::vector<OutlierChannels> others = {{4, 15},   {128, 5}, {32, 100}, {255, 1000},
                                               {2, 1e6F}, {1, 30},  {64, 10}};
  size_t turn = 0;
  for (const Format* format : swept(unpacked_formats())) {
    check_format(*format, {8, 1000});
    if (cpu_is_slowed()) continue;
    check_format(*format, {1, 1000});
    check_format(*format, others[turn++ % others.size()]);
  }
}

TEST_CASE("so does any number of them, of any size" * doctest::skip(cpu_is_slowed())) {
  for (const char* type : {"IQ6_K", "Q4_0", "FP4"}) {
    for (const int64_t count : {1, 16, 100, 255}) {
      for (const float size : {6.0F, 100.0F, 1e5F}) check_format(format_named(type), {count, size});
    }
  }
}

TEST_CASE("so do outliers in all channels but one, whose weights set every scale") {
  const auto check = [](const char* type, float size) {
    const OutlierChannels outliers{kColumns - 1, size};
    check_product(gaussian_matrix(format_named(type), 256, kColumns, 1, 1, outliers), outliers);
  };
  check("IQ2_K", 15);   // Its largest weight may be far below its largest level.
  check("GPTQ4", 100);  // Its rows differ in size as much as that channel's weights do.
  // Their other weights are what is left of a level after a minimum or a zero point.
  for (const char* type : {"Q2_K", "GPTQ8_G128_Z"}) {
    for (const float size : {1000.0F, 1e6F}) check(type, size);
  }
}

TEST_CASE("and so do outliers that meet ordinary weights") {
  const Tensor matrix = gaussian_matrix(format_named("IQ4_K"), kRows, kColumns, 1);
  for (const OutlierChannels outliers : {OutlierChannels{1, 25}, {2, 1000}, {40, 1000}})
    check_product(matrix, outliers);
}

TEST_CASE("in a prompt, the CPU also takes smaller peaks apart, for types of 5 bits or more") {
  if (subject_device()) return;
  const auto error = [](const char* type, int64_t tokens) {
    const Tensor matrix = gaussian_matrix(format_named(type), kRows, kColumns, 1);
    Graph graph;
    graph.matmul({&matrix}, graph.input(kColumns));
    const auto program = subject({.method = Method::kDirect}).compile(graph, {tokens, 1, tokens});
    return relative_error(*program, matrix, tokens, {4, 10});
  };
  for (const char* type : {"Q8_0", "IQ6_K"}) CHECK(error(type, 64) < 0.6 * error(type, 63));
  CHECK(error("Q4_0", 64) > 0.9 * error("Q4_0", 63));
}

std::vector<float> product_of(const Tensor& matrix, int64_t first_row, std::span<const float> x) {
  std::vector<float> results;
  for (int64_t r = 0; r < kRows; ++r) {
    const std::vector<float> row = matrix.decode(first_row + r, 1);
    results.push_back(
        static_cast<float>(std::inner_product(row.begin(), row.end(), x.begin(), 0.0)));
  }
  return results;
}

TEST_CASE("activations that are rounded once suit every matrix that shares them") {
  constexpr int64_t kTokens = 40;
  const OutlierChannels outliers{24, 300};
  const Format& format = format_named("IQ6_K");
  const Tensor ordinary = gaussian_matrix(format, kRows, kColumns, 1);
  const Tensor smoothed = gaussian_matrix(format, kRows, kColumns, 1, 2, outliers);
  Graph graph;
  const NodeId input = graph.input(kColumns);
  graph.matmul({&ordinary}, input);
  graph.matmul({&smoothed}, input);
  const auto program = subject().compile(graph, {kTokens, 1, kTokens});
  CHECK(relative_error(*program, smoothed, kTokens, outliers) < kMostError);
}

TEST_CASE("each expert has outlier channels of its own") {
  constexpr int64_t kExperts = 3;
  constexpr int64_t kWidth = kExperts + kColumns;
  const std::array<OutlierChannels, kExperts> outliers = {{{0, 1}, {24, 300}, {5, 1000}}};
  std::vector<float> weights = gaussian(kExperts * kRows * kColumns, 1);
  for (int64_t e = 0; e < kExperts; ++e)
    outliers[e].shrink(std::span(weights).subspan(e * kRows * kColumns, kRows * kColumns),
                       kColumns);
  for (const char* type : {"IQ6_K", "Q8_0", "FP4"}) {
    Tensor stack = encoded(format_named(type), kColumns, weights);
    stack.shape = {kColumns, kRows, kExperts};
    Graph graph;
    const NodeId input = graph.input(kWidth);
    const NodeId route = graph.route({1}, graph.columns({0, kExperts}, input));
    graph.experts({&stack}, graph.columns({kExperts, kColumns}, input), route);
    const auto program = subject().compile(graph, {90, 1, 90});
    for (const int64_t tokens : {3, 12, 90}) {
      std::vector<float> x = gaussian(tokens * kWidth, 2);
      const auto activations = [&](int64_t t) {
        return std::span(x).subspan(t * kWidth + kExperts, kColumns);
      };
      for (int64_t t = 0; t < tokens; ++t) {
        x[t * kWidth + t % kExperts] = 9;
        outliers[t % kExperts].enlarge(activations(t), kColumns);
      }
      const auto results = program->run({.count = tokens, .rows = x});
      for (int64_t t = 0; t < tokens; ++t) {
        CAPTURE(concat(type, ", token ", t, " of ", tokens));
        CHECK(relative_difference(results.subspan(t * kRows, kRows),
                                  product_of(stack, t % kExperts * kRows, activations(t))) <
              kMostError);
      }
    }
  }
}

TEST_CASE("with outliers too, results are the same bits for any number of threads") {
  constexpr int64_t kTokens = 140;
  const OutlierChannels outliers{9, 200};
  const Tensor matrix = gaussian_matrix(format_named("IQ5_K"), 200, 512, 1, 1, outliers);
  std::vector<float> x = gaussian(kTokens * 512, 3);
  outliers.enlarge(x, 512);
  Graph graph;
  graph.matmul({&matrix}, graph.input(512));
  const auto results = [&](int threads) {
    const auto program = subject({.threads = threads}).compile(graph, {kTokens, 1, kTokens});
    const auto rows = program->run({.count = kTokens, .rows = x});
    return std::vector<float>(rows.begin(), rows.end());
  };
  for (const int threads : {2, 7}) CHECK((results(threads) == results(1)));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
