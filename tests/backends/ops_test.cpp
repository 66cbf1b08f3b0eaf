#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/half.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ops");

std::vector<float> run(const Graph& graph, const Batch& batch) {
  const auto program =
      subject().compile(graph, {batch.count, batch.count, batch.position + batch.count});
  const auto result = program->run(batch);
  return {result.begin(), result.end()};
}

TEST_CASE("norms, over whole rows and over heads") {
  for (const int64_t length : {1, 7, 16, 100, 3000}) {
    for (const bool centered : {false, true}) {
      const auto gains = gaussian(length, 1);
      const auto biases = gaussian(length, 2);
      const Tensor gain = tensor_in_memory("gain", {length}, gains);
      const Tensor bias = tensor_in_memory("bias", {length}, biases);
      Graph graph;
      graph.norm({&gain, centered ? &bias : nullptr, 0.01F, centered}, graph.input(2 * length));
      auto x = gaussian(6 * length, 3);
      for (float& value : x) value += 3;
      std::vector<float> expected;
      for (int64_t first = 0; first < std::ssize(x); first += length) {
        double mean = 0;
        double square = 0;
        for (int64_t i = 0; centered && i < length; ++i) {
          mean += x[first + i] / static_cast<double>(length);
        }
        for (int64_t i = 0; i < length; ++i) {
          square += std::pow(x[first + i] - mean, 2) / static_cast<double>(length);
        }
        for (int64_t i = 0; i < length; ++i) {
          expected.push_back(
              static_cast<float>((x[first + i] - mean) / std::sqrt(square + 0.01) * gains[i] +
                                 (centered ? biases[i] : 0)));
        }
      }
      CHECK(relative_difference(run(graph, {.count = 3, .rows = x}), expected) < 2e-6);
    }
  }
}

TEST_CASE("activation functions, far into their tails") {
  auto x = gaussian(5001, 4, 4);
  std::ranges::copy(std::array{0.0F, 100.0F, -100.0F, 1e15F, -1e15F, 1e-30F}, x.begin());
  Graph gelu;
  gelu.gelu(gelu.input(5001));
  Graph swiglu;
  const NodeId input = swiglu.input(5001);
  swiglu.swiglu(input, swiglu.add(input, input));
  const auto gelus = run(gelu, {.count = 1, .rows = x});
  const auto swiglus = run(swiglu, {.count = 1, .rows = x});
  for (size_t i = 0; i < x.size(); ++i) {
    const double v = x[i];
    CAPTURE(v);
    const double u = std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v);
    REQUIRE(std::fabs(gelus[i] - v * (1 + std::tanh(u)) / 2) <= 1e-6 * std::fabs(v));
    REQUIRE(std::fabs(swiglus[i] - 2 * v * v / (1 + std::exp(-v))) <= 2e-6 * v * v + 1e-40);
  }
}

TEST_CASE("scaling, multiplying, soft caps and a gated GELU") {
  auto x = gaussian(1001, 4, 20);
  std::ranges::copy(std::array{0.0F, 7.4F, -7.6F, 1e15F, -1e15F, 1e-30F}, x.begin());
  const auto results = [&](const auto& build) {
    Graph graph;
    build(graph, graph.input(1001));
    return run(graph, {.count = 1, .rows = x});
  };
  const auto products = results([](Graph& g, NodeId in) { g.multiply(g.scale(-0.3F, in), in); });
  const auto capped = results([](Graph& g, NodeId in) { g.soft_cap(30, in); });
  const auto gelus = results([](Graph& g, NodeId in) { g.gelu(in); });
  const auto gated = results([](Graph& g, NodeId in) { g.multiply(g.gelu(in), g.scale(3, in)); });
  for (size_t i = 0; i < x.size(); ++i) {
    CAPTURE(x[i]);
    REQUIRE(products[i] == x[i] * -0.3F * x[i]);
    REQUIRE(gated[i] == gelus[i] * (3 * x[i]));
    const double expected = 30 * std::tanh(x[i] / 30.0);
    REQUIRE(std::fabs(capped[i] - expected) <= 1e-6 * std::fabs(expected));
  }
}

TEST_CASE("RoPE, with either pairing, on whole heads and magnified on part of each") {
  for (const auto& [pairs, size, magnitude] : {std::tuple<int64_t, int64_t, float>{1, 2, 1},
                                               {12, 24, 1},
                                               {32, 64, 1},
                                               {41, 82, 1},
                                               {48, 96, 1.19F},
                                               {48, 128, 1.19F},
                                               {1, 10, 0.5F}}) {
    for (const bool adjacent : {false, true}) {
      const auto frequencies = gaussian(pairs, 5, 0.1F);
      Graph graph;
      const NodeId angles = graph.angles(frequencies, magnitude);
      graph.rope({adjacent, size}, graph.input(3 * size), angles);
      const auto x = gaussian(6 * size, 6);
      std::vector<float> expected = x;
      for (int64_t head = 0; head < 6; ++head) {
        for (int64_t i = 0; i < pairs; ++i) {
          const int64_t a = head * size + (adjacent ? 2 * i : i);
          const int64_t b = a + (adjacent ? 1 : pairs);
          const double angle = (head < 3 ? 10.0 : 11.0) * frequencies[i];
          const double cosine = magnitude * std::cos(angle);
          const double sine = magnitude * std::sin(angle);
          expected[a] = static_cast<float>(x[a] * cosine - x[b] * sine);
          expected[b] = static_cast<float>(x[a] * sine + x[b] * cosine);
        }
      }
      CHECK(relative_difference(run(graph, {.count = 2, .position = 10, .rows = x}), expected) <
            1e-6);
    }
  }
}

// A row of the input is the queries, then the keys, then the values.
struct AttentionCase {
  int64_t heads;
  int64_t key_heads;
  int64_t size;
  int64_t window = 0;
  float scale = 0;
  float soft_cap = 0;
  std::vector<float> sinks{};
  bool chunked = false;
  Temperature temperature{};

  int64_t width() const { return (heads + 2 * key_heads) * size; }

  std::unique_ptr<Program> compile(int64_t tokens) const {
    Graph graph;
    const NodeId x = graph.input(width());
    const NodeId queries = graph.columns({0, heads * size}, x);
    const NodeId keys = graph.columns({heads * size, key_heads * size}, x);
    const Tensor logits = sinks.empty() ? Tensor{} : tensor_in_memory("sinks", {heads}, sinks);
    graph.attention(
        {size, window, scale, soft_cap, sinks.empty() ? nullptr : &logits, chunked, temperature},
        queries, keys, graph.columns({(heads + key_heads) * size, key_heads * size}, x));
    return subject().compile(graph, {tokens, 1, tokens});
  }

  std::vector<float> reference(const std::vector<float>& x) const {
    const auto cached = [&](int64_t token, int64_t head, int64_t i) {
      return double{to_float(to_half(x[token * width() + head * size + i]))};
    };
    std::vector<float> out;
    for (int64_t token = 0; token < std::ssize(x) / width(); ++token) {
      for (int64_t head = 0; head < heads; ++head) {
        const int64_t key_head = heads + head / (heads / key_heads);
        std::vector<double> scores(token + 1);
        for (int64_t past = 0; past <= token; ++past) {
          for (int64_t i = 0; i < size; ++i) {
            scores[past] += x[token * width() + head * size + i] * cached(past, key_head, i);
          }
          scores[past] *= scale != 0 ? scale : 1 / std::sqrt(size);
          const int64_t periods = (token + 1) / temperature.period;
          scores[past] *= 1 + temperature.weight * std::log1p(periods);
          if (soft_cap != 0) scores[past] = soft_cap * std::tanh(scores[past] / soft_cap);
        }
        if (window > 0 && token >= window)
          std::fill_n(scores.begin(), chunked ? token / window * window : token + 1 - window,
                      -INFINITY);
        if (!sinks.empty()) scores.push_back(sinks[head]);
        const double largest = std::ranges::max(scores);
        double total = 0;
        for (double& score : scores) total += score = std::exp(score - largest);
        for (int64_t i = 0; i < size; ++i) {
          double sum = 0;
          for (int64_t past = 0; past <= token; ++past) {
            sum += scores[past] * cached(past, key_head + key_heads, i);
          }
          out.push_back(static_cast<float>(sum / total));
        }
      }
    }
    return out;
  }
};

TEST_CASE("attention matches the definition however the tokens are batched, on a CPU to the bit") {
  constexpr int64_t kTokens = 131;
  std::vector<AttentionCase> tests = {{2, 2, 64}, {6, 2, 24}, {50, 1, 2}, {2, 1, 128}, {1, 1, 208}};
  // Windows at the edges of both backends' tiles, and of the sequence.
  for (const int64_t window : {1, 2, 31, 32, 33, 64, 65, 130, 131}) {
    tests.push_back({1 + window % 3, 1, 24, window});
  }
  tests.insert(tests.end(), {{2, 2, 96, 47}, {1, 1, 208, 5}, {1, 1, 16, int64_t{1} << 40}});
  // A scale, a soft cap and sinks, alone and together.
  tests.insert(tests.end(), {{2, 1, 24, 0, 0.07F},
                             {2, 1, 24, 0, 0, 2},
                             {4, 2, 24, 0, 0, 0, {-3, 0, 5, 30}},
                             {2, 1, 24, 40, 0.3F, 5, {1, 4}}});
  // Chunks, a temperature, and a head that two of a GPU's warps share.
  tests.insert(tests.end(), {{2, 1, 24, 40, 0, 0, {}, true},
                             {1, 1, 24, 64, 0, 0, {}, true},
                             {2, 1, 24, 0, 0, 0, {}, false, {0.1F, 9}},
                             {1, 1, 400, 50, 0, 0, {2}}});
  for (const AttentionCase& test : tests) {
    CAPTURE(test.window);
    for (const float deviation : {1.0F, 12.0F}) {
      const auto x = gaussian(kTokens * test.width(), 7, deviation);
      const auto program = test.compile(kTokens);
      const auto whole = program->run({.count = kTokens, .rows = x});
      const std::vector<float> expected(whole.begin(), whole.end());
      const std::vector<float> reference = test.reference(x);
      const double limit = 1e-6 * deviation * deviation + half_rounding();
      CHECK(relative_difference(expected, reference) < limit);

      for (const int64_t batch : {1, 7, 64}) {
        // What an earlier sequence left in the cache must not show through.
        program->run({.count = kTokens, .rows = std::vector<float>(x.size(), NAN)});
        std::vector<float> pieces;
        for (int64_t position = 0; position < kTokens; position += batch) {
          const int64_t count = std::min(batch, kTokens - position);
          const auto piece = program->run(
              {.count = count,
               .position = position,
               .rows = std::span(x).subspan(position * test.width(), count * test.width())});
          pieces.insert(pieces.end(), piece.begin(), piece.end());
        }
        CHECK(relative_difference(pieces, reference) < limit);
        if (!subject_device()) CHECK(pieces == expected);
      }
    }
  }
}

TEST_CASE("the largest heads match the definition, in a prompt and for one token") {
  constexpr int64_t kTokens = 70;
  const AttentionCase test{4, 2, kMaxHeadSize};
  const auto x = gaussian(kTokens * test.width(), 7);
  const std::vector<float> expected = test.reference(x);
  const auto program = test.compile(kTokens);
  CHECK(relative_difference(program->run({.count = kTokens, .rows = x}), expected) <
        1e-6 + half_rounding());
  const auto last =
      program->run({.count = 1, .position = kTokens - 1, .rows = std::span(x).last(test.width())});
  CHECK(relative_difference(last, std::span(expected).last(last.size())) < 1e-6 + half_rounding());
}

TEST_CASE("attention is as exact for queries, keys and values beyond fp16, large or small") {
  constexpr int64_t kTokens = 70;
  for (const AttentionCase& test : {AttentionCase{2, 1, 24}, {1, 1, 208, 9}}) {
    const auto x = gaussian(kTokens * test.width(), 7);
    const auto program = test.compile(kTokens);
    for (const auto& [for_keys, for_values] : {std::pair(0x1p20F, 1.0F),
                                               {0x1p-30F, 0x1p17F},
                                               {1.0F, 0x1p-40F},
                                               {0x1p90F, 0x1p100F},
                                               {1.0F, 1.0F}}) {
      const std::string factors = concat(for_keys, ' ', for_values);
      CAPTURE(factors);
      std::vector<float> scaled = x;
      for (int64_t i = 0; i < std::ssize(x); ++i) {
        const int64_t head = i % test.width() / test.size;
        scaled[i] *= head < test.heads ? 1 / for_keys : head == test.heads ? for_keys : for_values;
      }
      std::vector<float> expected = test.reference(x);
      for (float& value : expected) value *= for_values;
      CHECK(relative_difference(program->run({.count = kTokens, .rows = scaled}), expected) <
            1e-6 + half_rounding());
      const auto last = program->run(
          {.count = 1, .position = kTokens - 1, .rows = std::span(scaled).last(test.width())});
      CHECK(relative_difference(last, std::span(expected).last(last.size())) <
            1e-6 + half_rounding());
    }
  }
}

TEST_CASE("one position's value may be far beyond the others'") {
  const AttentionCase test{1, 1, 16};
  std::vector<float> x(3 * test.width());
  for (int64_t t = 0; t < 3; ++t) x[t * test.width() + 32] = t == 1 ? 0x3p20F : 6;
  const auto program = test.compile(3);
  const auto result = program->run({.count = 3, .rows = x});
  for (const auto& [at, mean] : {std::pair(0, 6.0), {16, 0x3p19 + 3}, {32, 0x1p20 + 4}})
    CHECK(std::fabs(result[at] / mean - 1) < 1e-6);
}

TEST_CASE("a key or value that is not finite spoils the tokens that see it, and no others") {
  const AttentionCase test{1, 1, 16, 2};
  const auto program = test.compile(5);
  for (const float bad : {INFINITY, NAN}) {
    for (const int64_t column : {16, 40}) {
      auto x = gaussian(5 * test.width(), 9);
      x[test.width() + column] = bad;
      const auto result = program->run({.count = 5, .rows = x});
      for (int64_t t = 0; t < 5; ++t) CHECK(std::isfinite(result[16 * t]) == (t != 1 && t != 2));
    }
  }
}

TEST_CASE("embeddings by token and by position, for the output rows only") {
  for (const Format& format : all_formats()) {
    const Tensor table = random_bits(format, format.fits(608) ? 608 : 768, 70, 8);
    Graph graph;
    graph.output_rows(graph.add(graph.embed({&table}), graph.embed({&table, true})));
    const std::vector<int32_t> tokens = {3, 0, 69};
    auto expected = table.decode(69, 1);
    std::ranges::transform(expected, table.decode(7, 1), expected.begin(), std::plus());
    CHECK(run(graph, {.count = 3, .position = 5, .outputs = 1, .tokens = tokens}) == expected);
    CHECK(run(graph, {.count = 3, .position = 5, .outputs = 0, .tokens = tokens}).empty());
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
