// The wgmma kernel, on a subject that has it.
#include <random>

#include "backends/cpu/backend.h"
#include "backends/cuda/program.h"
#include "tests/backends/sweeps.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("wgmma");

bool lacks_wgmma() { return !subject_device() || !subject_device()->info().has_wgmma; }

std::unique_ptr<Program> with_wgmma(const Graph& graph, int64_t tokens,
                                    Precision precision = Precision::kFast) {
  cuda::Choices choices{precision, {}, {.wgmma = true, .dependent_launch = true}};
  choices.thresholds.fill({.mma_tokens = cuda::kFewTokens});
  return cuda::compile(subject_device(), graph, {tokens, 1, tokens}, choices);
}

std::unique_ptr<Program> with_wgmma(const Tensor& matrix, int64_t tokens,
                                    Precision precision = Precision::kFast) {
  Graph graph;
  graph.matmul({&matrix}, graph.input(matrix.columns()));
  return with_wgmma(graph, tokens, precision);
}

void check_only_wgmma(const Program& program) {
  check_contains(program.activity(), "wgmma");
  for (const char* other : {"direct", "folded", "fp16", "gemv"})
    CHECK(program.activity().find(other) == std::string::npos);
}

TEST_CASE("every format meets the error bounds of the older kernels") {
  if (lacks_wgmma()) return;
  for (const Format* format : kernel_formats()) {
    CAPTURE(std::string(format->name));
    const Tensor matrix = gaussian_matrix(*format, 72, 512, 1);
    const auto exact = with_wgmma(matrix, 57, Precision::kExact);
    CHECK(relative_error(*exact, matrix, 57) <= 0.003);
    check_only_wgmma(*exact);

    const auto fast = with_wgmma(matrix, 57);
    const double folded = format->coding.has<RealLevels>() ? 0.014 : folded_limit(*format);
    CHECK(relative_error(*fast, matrix, 57) <= (cuda::Layout::of(*format).folds ? folded : 0.003));
    check_only_wgmma(*fast);
  }
}

TEST_CASE("a step with outliers is taken in fp16, and the others in int8") {
  if (lacks_wgmma()) return;
  const OutlierChannels outliers{3, 1000};
  const Tensor matrix = gaussian_matrix(format_named("IQ4_K"), 40, 1024, 1, 1, outliers);
  const double error = relative_error(*with_wgmma(matrix, 200), matrix, 200, outliers);
  CHECK(error < 0.012);
  CHECK(error >
        3 * relative_error(*with_wgmma(matrix, 200, Precision::kExact), matrix, 200, outliers));
}

TEST_CASE("any shape gives the CPU's products, for one matrix and for experts") {
  if (lacks_wgmma()) return;
  std::mt19937 engine(1);
  const std::vector<const Format*> formats = kernel_formats();
  for (int round = 0; round < 24; ++round) {
    const Format& format =
        round % 2 == 0 ? format_named("IQ4_KS") : *formats[engine() % formats.size()];
    const auto rows = static_cast<int64_t>(1 + engine() % 300);
    const auto columns = static_cast<int64_t>(256 * (1 + engine() % 4));
    const auto tokens = static_cast<int64_t>(40 + engine() % (round % 4 < 2 ? 100 : 520));
    const int64_t experts = round % 3 == 0 ? 3 : 1;
    CAPTURE(concat(format.name, ' ', experts, 'x', rows, 'x', columns, ", ", tokens));
    Tensor matrix = random_bits(format, columns, experts * rows, engine());
    matrix.shape = {columns, rows, experts};
    Graph graph;
    const NodeId input = graph.input(columns);
    if (experts == 1) {
      graph.matmul({&matrix}, input);
    } else {
      graph.experts({&matrix}, input, graph.route({1}, graph.columns({0, experts}, input)));
    }
    auto x = gaussian(tokens * columns, engine());
    x[engine() % x.size()] = 300;
    const auto expected =
        cpu::make_backend({.precision = Precision::kExact})->compile(graph, {tokens, 1, tokens});
    const auto actual = with_wgmma(graph, tokens);
    const Batch batch{.count = tokens, .rows = x};
    CHECK(relative_difference(actual->run(batch), expected->run(batch)) < folded_limit(format));
    check_only_wgmma(*actual);
  }
}

TEST_CASE("a NaN spoils its own token's results, and no others") {
  if (lacks_wgmma()) return;
  const Tensor matrix = random_bits(format_named("IQ4_K"), 256, 3, 7);
  auto x = gaussian(int64_t{256} * 20, 8);
  x[300] = NAN;
  const auto program = with_wgmma(matrix, 20);
  const auto result = program->run({.count = 20, .rows = x});
  for (int i = 0; i < 3 * 20; ++i) CHECK(std::isfinite(result[i]) == (i / 3 != 1));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
