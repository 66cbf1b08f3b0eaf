#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/backends/subject.h"
#include "tests/backends/sweeps.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ops");

std::vector<float> run(const Graph& graph, std::span<const float> x, const Setup& setup = {}) {
  const int64_t tokens = std::ssize(x) / graph.width(0);
  const auto program = subject(setup).compile(graph, {tokens, 1, tokens});
  const auto result = program->run({.count = tokens, .rows = x});
  return {result.begin(), result.end()};
}

std::vector<float> route_of(std::span<const float> scores, int64_t experts, int64_t used) {
  Graph graph;
  graph.route({used}, graph.input(experts));
  return run(graph, scores);
}

std::vector<int64_t> best_of(std::span<const float> scores, int64_t used) {
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-scores[i], i); });
  order.resize(used);
  return order;
}

TEST_CASE("a route has the best experts, the first of equals, and the softmax of their scores") {
  for (const auto& [experts, used] : {std::pair{1, 1}, {8, 2}, {5, 5}, {128, 8}, {70, 40}}) {
    std::vector<float> scores = gaussian(int64_t{3} * experts, 1, 3);
    for (float& score : scores) score = std::round(score) + 1000;
    const std::vector<float> routes = route_of(scores, experts, used);
    for (int64_t token = 0; token < 3; ++token) {
      const auto own = std::span(scores).subspan(token * experts, experts);
      const std::vector<int64_t> best = best_of(own, used);
      double total = 0;
      for (const int64_t expert : best) total += std::exp(own[expert] - 1000.0);
      for (int64_t slot = 0; slot < used; ++slot) {
        CHECK(routes[2 * token * used + slot] == static_cast<float>(best[slot]));
        CHECK(std::fabs(routes[(2 * token + 1) * used + slot] -
                        std::exp(own[best[slot]] - 1000.0) / total) < 1e-6);
      }
    }
  }
}

// By the definition, in doubles: the experts, and then their routing weights.
std::vector<double> route_by_rule(std::span<const float> scores, const RoutingRule& rule,
                                  int64_t used, std::span<const float> bias) {
  double total = 0;
  for (const float score : scores) total += std::exp(score);
  const auto probability = [&](size_t i) {
    return std::exp(scores[i]) /
           (rule.gating == Gating::kSoftmax ? total : 1 + std::exp(scores[i]));
  };
  std::vector<float> ranks(scores.size());
  for (size_t i = 0; i < ranks.size(); ++i) ranks[i] = static_cast<float>(probability(i) + bias[i]);
  const size_t size = ranks.size() / rule.groups;
  std::vector<float> sums;
  for (size_t first = 0; first < ranks.size(); first += size) {
    const auto two = best_of(std::span(ranks).subspan(first, size), 2);
    sums.push_back(ranks[first + two[0]] + ranks[first + two[1]]);
  }
  const auto groups = best_of(sums, rule.groups);
  for (int i = rule.groups_used; i < rule.groups; ++i)
    std::fill_n(&ranks[groups[i] * size], size, -9);
  const auto best = best_of(ranks, used);
  double chosen = 0;
  for (const int64_t expert : best) chosen += probability(expert);
  std::vector<double> route(best.begin(), best.end());
  for (const int64_t expert : best)
    route.push_back(probability(expert) * rule.scale / (rule.normalized ? chosen : 1));
  return route;
}

TEST_CASE("a route follows its gating, bias, groups and scales") {
  constexpr int kExperts = 96;
  constexpr int kUsed = 5;
  const std::vector<float> scores = gaussian(int64_t{4} * kExperts, 1);
  const std::vector<float> biases = gaussian(kExperts, 2, 0.02F);
  const std::vector<float> factors = gaussian(kExperts, 3);
  const Tensor bias = tensor_in_memory("bias", {kExperts}, biases);
  const Tensor scales = tensor_in_memory("scales", {kExperts}, factors);
  for (const Gating gating : {Gating::kSoftmax, Gating::kSigmoid}) {
    for (const RoutingRule& rule :
         {RoutingRule{gating, false}, RoutingRule{gating, true, 2.5F, 8, 2},
          RoutingRule{gating, false, 1, 48, 3}}) {
      Graph graph;
      graph.route({kUsed, rule, &bias, &scales}, graph.input(kExperts));
      const std::vector<float> routes = run(graph, scores);
      for (int64_t token = 0; token < 4; ++token) {
        const auto expected = route_by_rule(std::span(scores).subspan(token * kExperts, kExperts),
                                            rule, kUsed, biases);
        const float* own = &routes[2 * token * kUsed];
        for (int slot = 0; slot < kUsed; ++slot) {
          CHECK(own[slot] == expected[slot]);
          const float factor = factors[static_cast<size_t>(expected[slot])];
          CHECK(std::fabs(own[kUsed + slot] - expected[kUsed + slot] * factor) < 2e-6);
        }
      }
    }
  }
  for (const RoutingRule& rule :
       {RoutingRule{.groups = 5}, RoutingRule{.groups = 48, .groups_used = 2},
        RoutingRule{.groups = 2, .groups_used = 3}}) {
    Graph graph;
    check_refused("groups", [&] { graph.route({kUsed, rule}, graph.input(kExperts)); });
  }
}

TEST_CASE("columns come from each piece of a row, and rows join side by side") {
  Graph graph;
  const NodeId x = graph.input(6);
  graph.concat(x, graph.columns({1, 2, 3}, x));
  const std::vector<float> rows = {0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15};
  const std::vector<float> expected = {0,  1,  2,  3,  4,  5,  1,  2,  4,  5,
                                       10, 11, 12, 13, 14, 15, 11, 12, 14, 15};
  CHECK(run(graph, rows) == expected);
}

TEST_CASE("the sigmoid gate and the clamped SwiGLU are as defined") {
  const std::vector<float> pairs = gaussian(200, 4, 3);
  for (const Function function : {Function::kSigmoidGate, Function::kClampedSwiglu}) {
    Graph graph;
    const NodeId x = graph.input(2);
    const NodeId first = graph.columns({0, 1}, x);
    graph.map({function, 2}, first, graph.columns({1, 1}, x));
    const std::vector<float> results = run(graph, pairs);
    for (size_t i = 0; i < results.size(); ++i) {
      const double a = pairs[2 * i];
      const double b = pairs[2 * i + 1];
      const double g = std::min(a, 2.0);
      const double expected = function == Function::kSigmoidGate
                                  ? b / (1 + std::exp(-a))
                                  : g / (1 + std::exp(-1.702 * g)) * (std::clamp(b, -2.0, 2.0) + 1);
      CHECK(std::fabs(results[i] - expected) < 5e-6);
    }
  }
}

TEST_CASE("a given route may repeat an expert, and an index that names none adds nothing") {
  const std::vector<float> indices = {2, 0, 1, 1, -1, 3, NAN, 2, 0.5F, INFINITY, -1e30F, 1};
  const std::vector<float> routing_weights = gaussian(12, 1);
  const std::vector<float> x = gaussian(6 * 256, 2);
  Tensor stack = random_bits(format_named("Q8_0"), 256, 3 * 5, 3);
  const std::vector<float> weights = stack.decode(0, 15);
  stack.shape = {256, 5, 3};
  Graph graph;
  for (const int64_t width : {256, 2, 2}) graph.input(width);
  const NodeId route = graph.given_route({3}, 1, 2);
  graph.blend(graph.experts({&stack}, 0, route), route);
  std::vector<float> expected(6 * 5);
  for (int64_t pair = 0; pair < 12; ++pair) {
    if (indices[pair] != 0 && indices[pair] != 1 && indices[pair] != 2) continue;
    for (int64_t row = 0; row < 5; ++row) {
      const float* own = &weights[(static_cast<int64_t>(indices[pair]) * 5 + row) * 256];
      const double sum = std::inner_product(own, own + 256, &x[pair / 2 * 256], 0.0);
      expected[pair / 2 * 5 + row] += static_cast<float>(routing_weights[pair] * sum);
    }
  }
  const auto program = subject({.precision = Precision::kExact}).compile(graph, {6, 1, 6});
  const std::array<std::span<const float>, 3> inputs = {x, indices, routing_weights};
  CHECK(relative_difference(program->run({.count = 6, .inputs = inputs}), expected) <
        1e-6 + 2 * half_rounding());
}

TEST_CASE("scores that are not finite still choose different experts, which exist") {
  const std::vector<float> scores = {NAN, NAN, NAN, NAN, -INFINITY, NAN, INFINITY, 1};
  const std::vector<float> routes = route_of(scores, 4, 3);
  CHECK(std::vector(routes.begin(), routes.begin() + 3) == std::vector<float>{0, 1, 2});
  CHECK(std::vector(routes.begin() + 6, routes.begin() + 9) == std::vector<float>{2, 3, 0});
}

// A token's input is its scores, and then its activations. Expert 0 is always chosen, and expert 1
// never.
struct Mixture {
  Mixture(Tensor matrices, int64_t count, int64_t per_token, bool is_shared)
      : stack(std::move(matrices)),
        experts(count),
        used(per_token),
        inputs(is_shared ? 1 : per_token) {
    stack.shape = {stack.columns(), stack.rows() / experts, experts};
    const NodeId input = graph.input(width());
    const NodeId route = graph.route({used}, graph.columns({0, experts}, input));
    graph.experts({&stack}, graph.columns({experts, inputs * stack.columns()}, input), route);
  }

  int64_t width() const { return experts + inputs * stack.columns(); }

  std::vector<float> batch(int64_t tokens) const {
    std::vector<float> x = gaussian(tokens * width(), 2);
    for (int64_t t = 0; t < tokens; ++t) {
      x[t * width()] = 9;
      x[t * width() + 1] = -9;
    }
    return x;
  }

  std::vector<float> expected(std::span<const float> x) const {
    const std::vector<float> weights = stack.decode(0, stack.rows());
    std::vector<float> results;
    for (; !x.empty(); x = x.subspan(width())) {
      const std::vector<int64_t> best = best_of(x.first(experts), used);
      for (int64_t i = 0; i < used * stack.matrix_rows(); ++i) {
        const int64_t slot = i / stack.matrix_rows();
        const float* own = &x[experts + slot % inputs * stack.columns()];
        const float* row = &weights[(best[slot] * stack.matrix_rows() + i % stack.matrix_rows()) *
                                    stack.columns()];
        results.push_back(
            static_cast<float>(std::inner_product(row, row + stack.columns(), own, 0.0)));
      }
    }
    return results;
  }

  // By the limits for one matrix, which are for an RMS over 4096 results. Fewer get twice that.
  void check(std::initializer_list<int64_t> token_counts, Precision precision) const {
    const int64_t most = std::max(token_counts);
    const auto program = subject({.precision = precision}).compile(graph, {most, 1, most});
    const bool is_rounded = precision == Precision::kFast && stack.format->is_coded();
    const bool has_bfloats = precision == Precision::kFast && subject_traits().has_bfloat_dots &&
                             stack.format->element == Element::kBfloat16;
    const double limit = has_bfloats   ? kBfloatLimit
                         : !is_rounded ? (subject_device() ? 0.003 : 0.00001)
                         : !stack.format->coding.has<RealLevels>() ? folded_limit(*stack.format)
                                                                   : 0.014;
    for (const int64_t tokens : token_counts) {
      const std::vector<float> x = batch(tokens);
      const auto result = program->run({.count = tokens, .rows = x});
      const std::vector<float> wanted = expected(x);
      CHECK_MESSAGE(relative_difference(result, wanted) < (wanted.size() < 4096 ? 2 : 1) * limit,
                    std::string(stack.format->name), ", ", tokens, " tokens");
    }
  }

  Tensor stack;
  int64_t experts;
  int64_t used;
  int64_t inputs;
  Graph graph;
};

TEST_CASE("experts of every format multiply their own tokens") {
  bool is_shared = false;
  for (const Format* format : kernel_formats()) {
    is_shared = !is_shared;
    if ((subject_repeats_another() || cpu_is_slowed()) && format->name != "IQ4_KS") continue;
    const Mixture mixture(gaussian_matrix(*format, int64_t{5} * 70, 256, 1), 5, 2, is_shared);
    mixture.check({40, 1, 6}, Precision::kFast);
  }
}

TEST_CASE("experts with no tokens, with more than a tile takes, and more of them than threads") {
  if (cpu_is_slowed()) return;
  const Format& format = format_named("IQ4_K");
  const Mixture few(gaussian_matrix(format, int64_t{4} * 33, 512, 1), 4, 2, true);
  few.check({515, 2, 3}, Precision::kFast);
  few.check({70, 1}, Precision::kExact);
  Mixture(gaussian_matrix(format, int64_t{600} * 8, 256, 1), 600, 7, false)
      .check({1, 9}, Precision::kFast);
}

TEST_CASE("imported experts with sorted columns and ragged groups") {
  for (const bool is_shared : {true, false}) {
    const Tensor matrices =
        with_act_order(gaussian_matrix(format_named("GPTQ4_G48_Z"), 120, 200, 1));
    Mixture(matrices, 3, 2, is_shared).check({12}, Precision::kFast);
  }
}

TEST_CASE("imported experts that each have their own column order") {
  std::mt19937 engine(3);
  for (const char* type : {"GPTQ4_G32", "GPTQ4_G48_Z", "GPTQ4_G4"}) {
    Tensor matrices = gaussian_matrix(format_named(type), 160, 192, 1);
    std::vector<int32_t> order(192);
    std::iota(order.begin(), order.end(), 0);
    for (int expert = 0; expert < 4; ++expert) {
      std::ranges::shuffle(order, engine);
      matrices.column_order.insert(matrices.column_order.end(), order.begin(), order.end());
    }
    for (const bool is_shared : {true, false})
      Mixture(matrices, 4, 2, is_shared).check({12, 1}, Precision::kFast);
  }
}

TEST_CASE("an expert's huge activations stay finite, and its NaN weight is refused") {
  const Mixture mixture(gaussian_matrix(format_named("IQ4_K"), 192, 256, 1), 3, 2, true);
  std::vector<float> x = mixture.batch(12);
  std::fill_n(&x[3], 256, 3000);
  x[mixture.width() + 9] = 1e7;
  CHECK(relative_difference(run(mixture.graph, x), mixture.expected(x)) < 0.012);

  std::vector<float> weights(int64_t{32} * 15);
  weights.back() = NAN;
  const Mixture spoiled(tensor_in_memory("stack", {32, 15}, weights), 3, 2, true);
  check_refused("stack: row 14", [&] { run(spoiled.graph, spoiled.batch(1)); });
}

TEST_CASE("a watch sees each token's row under each of its experts, and blend weighs them") {
  // Scores for three experts, and then a row of two for each of the two that are used.
  const std::vector<float> x = {0, std::log(3.0F), -9, 1, 2, 5, 6, -9, 4, 4, 10, 20, 30, 40};
  Graph graph;
  const NodeId input = graph.input(7);
  const NodeId route = graph.route({2}, graph.columns({0, 3}, input));
  const NodeId rows = graph.columns({3, 4}, input);
  std::vector<std::pair<int64_t, float>> seen;
  const auto see = [&](int64_t expert, std::span<const float> row) {
    seen.emplace_back(expert, row.back());
  };
  graph.watch({see, 2}, rows, route);
  graph.watch({see}, rows, route);
  graph.blend(rows, route);
  CHECK(relative_difference(run(graph, x), std::vector<float>{2, 3, 20, 30}) < 1e-6);
  CHECK(seen == decltype(seen){{1, 2}, {0, 6}, {1, 20}, {2, 40}, {1, 6}, {0, 6}, {1, 40}, {2, 40}});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
