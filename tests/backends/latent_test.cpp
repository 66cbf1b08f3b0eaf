// Latent attention, against attention over each head's expanded keys and values.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "backends/cpu/backend.h"
#include "ggml/fusion.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ops");

using Floats = std::vector<float>;

struct Sizes {
  int64_t heads;
  int64_t plain;
  int64_t turned;
  int64_t latent;
  int64_t value;
};

// None is whole groups, and the heads are no whole vector.
constexpr Sizes kRagged = {3, 10, 6, 72, 20};

Tensor stack_of(const char* format, int64_t columns, int64_t rows, int64_t heads, uint32_t seed) {
  const Floats weights =
      gaussian(columns * rows * heads, seed, 1 / std::sqrt(static_cast<float>(columns)));
  Tensor stack = encoded(format_named(format), columns, weights);
  stack.shape = {columns, rows, heads};
  return stack;
}

double dot(const float* a, const float* b, int64_t count, int64_t b_stride = 1) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i * b_stride];
  return sum;
}

// A token's input is its queries' plain parts, their turned parts, its latent and its turned key.
struct Model {
  explicit Model(const Sizes& own, bool fusible = true, const char* format = "F32")
      : sizes(own),
        turned_at(own.heads * own.plain),
        latent_at(turned_at + own.heads * own.turned),
        key_at(latent_at + own.latent),
        width(key_at + own.turned),
        scale(2 / std::sqrt(static_cast<float>(own.plain + own.turned))),
        keys(stack_of(format, own.plain, own.latent, own.heads, 1)),
        values(stack_of(format, own.latent, own.value, own.heads, 2)) {
    const NodeId x = graph.input(width);
    const auto part = [&](int64_t first, int64_t end) {
      return graph.columns({first, end - first}, x);
    };
    const NodeId route = graph.every_expert(own.heads);
    const NodeId queries = graph.experts({&keys}, part(0, turned_at), route);
    const NodeId attended = graph.latent_attention(scale, queries, part(turned_at, latent_at),
                                                   part(latent_at, key_at), part(key_at, width));
    graph.experts({&values}, fusible ? attended : graph.scale(1, attended), route);
  }

  // Its latents and keys are exact in fp16.
  Floats text(int64_t tokens, uint32_t seed = 3) const {
    Floats rows = gaussian(tokens * width, seed);
    for (float& value : rows) value = std::round(value * 128) / 128;
    return rows;
  }

  // For the tokens from `first` on.
  Floats definition(const Floats& rows, int64_t first = 0) const {
    const int64_t tokens = std::ssize(rows) / width;
    const Floats to_keys = keys.decode(0, keys.rows());
    const Floats to_values = values.decode(0, values.rows());
    Floats results((tokens - first) * sizes.heads * sizes.value);
    for (int64_t head = 0; head < sizes.heads; ++head) {
      Floats own_keys;
      Floats own_values;
      for (int64_t t = 0; t < tokens; ++t) {
        const float* latent = &rows[t * width + latent_at];
        for (int64_t i = 0; i < sizes.plain; ++i) {
          const float* column = &to_keys[head * sizes.latent * sizes.plain + i];
          own_keys.push_back(static_cast<float>(dot(latent, column, sizes.latent, sizes.plain)));
        }
        for (int64_t i = 0; i < sizes.value; ++i) {
          const float* row = &to_values[(head * sizes.value + i) * sizes.latent];
          own_values.push_back(static_cast<float>(dot(latent, row, sizes.latent)));
        }
      }
      for (int64_t t = first; t < tokens; ++t) {
        const Floats weights = softmax(rows, own_keys, t, head);
        for (int64_t i = 0; i < sizes.value; ++i) {
          results[((t - first) * sizes.heads + head) * sizes.value + i] =
              static_cast<float>(dot(weights.data(), &own_values[i], t + 1, sizes.value));
        }
      }
    }
    return results;
  }

  Floats softmax(const Floats& rows, const Floats& own_keys, int64_t token, int64_t head) const {
    const float* row = &rows[token * width];
    Floats weights(token + 1);
    for (int64_t t = 0; t <= token; ++t) {
      weights[t] = scale * static_cast<float>(dot(row + head * sizes.plain,
                                                  &own_keys[t * sizes.plain], sizes.plain) +
                                              dot(row + turned_at + head * sizes.turned,
                                                  &rows[t * width + key_at], sizes.turned));
    }
    const float largest = std::ranges::max(weights);
    float total = 0;
    for (float& weight : weights) total += weight = std::exp(weight - largest);
    for (float& weight : weights) weight /= total;
    return weights;
  }

  Floats run(Program& program, const Floats& rows, int64_t batch, int64_t first = 0,
             int32_t sequence = 0) const {
    Floats results;
    for (const int64_t end = std::ssize(rows) / width; first < end; first += batch) {
      const int64_t count = std::min(batch, end - first);
      std::ranges::copy(program.run({.count = count,
                                     .position = first,
                                     .rows = std::span(rows).subspan(first * width, count * width),
                                     .sequences = std::vector(count, sequence)}),
                        std::back_inserter(results));
    }
    return results;
  }

  Floats run(const Setup& setup, const Floats& rows, int64_t batch,
             CacheType type = CacheType::kF16) const {
    const int64_t context = std::max(batch, std::ssize(rows) / width);
    return run(*subject(setup).compile(graph, {batch, 1, context, 1, type}), rows, batch);
  }

  Sizes sizes;
  int64_t turned_at;
  int64_t latent_at;
  int64_t key_at;
  int64_t width;
  float scale;
  Tensor keys;
  Tensor values;
  Graph graph;
};

// Rounding to int16 costs about what rounding to fp16 does.
double tolerance(Precision precision) {
  return std::max(precision == Precision::kFast ? 5e-4 : 2e-6, 4 * half_rounding());
}

std::vector<Precision> precisions() {
  if (subject_device()) return {Precision::kExact};
  return {Precision::kExact, Precision::kFast};
}

// The emulator is slow, and has one form for any number of tokens.
int64_t prompt_tokens() { return subject_device() ? 41 : 201; }

TEST_CASE("latent attention matches the definition, absorbed or expanded, fused or not") {
  for (const bool fusible : {true, false}) {
    const Model model(kRagged, fusible);
    const size_t merged =
        model.graph.nodes().size() - fuse(model.graph, {.latent_heads = true}).size();
    CHECK(merged == (fusible ? 2 : 0));
    const Floats rows = model.text(prompt_tokens());
    const Floats expected = model.definition(rows);
    for (const Precision precision : precisions()) {
      for (const int64_t batch : {int64_t{3}, int64_t{35}, prompt_tokens()}) {
        CAPTURE(batch);
        CHECK(relative_difference(model.run({2, precision}, rows, batch), expected) <
              tolerance(precision));
      }
    }
  }
}

TEST_CASE("latent attention takes DeepSeek's sizes, and its matrices in any format") {
  const bool is_slow = subject_device() || cpu_is_slowed();
  const int64_t tokens = is_slow ? 3 : 150;
  for (const char* format : {"F16", "BF16", "F8_E4M3", "Q5_0"}) {
    CAPTURE(format);
    const Model model({2, 128, 64, 512, 128}, true, format);
    const Floats rows = model.text(tokens);
    const Floats expected = model.definition(rows);
    for (const Precision precision : precisions()) {
      // Few tokens take the absorbed form, whose products with codes round to int8.
      const bool rounds = is_slow && precision == Precision::kFast && model.keys.format->is_coded();
      const double limit = rounds ? 0.03 : 2 * tolerance(precision);
      CHECK(relative_difference(model.run({2, precision}, rows, tokens), expected) <
            (subject_device() && model.keys.format->element == Element::kBfloat16 ? 0.01 : limit));
    }
  }
}

TEST_CASE("latent attention splits a long context, to the same bits on any number of threads") {
  const Model model({20, 4, 2, 8, 4});
  const int64_t depth = 2100;
  const Floats rows = model.text(depth + 1);
  const Floats expected = model.definition(rows, depth);
  const auto filled = cpu::make_backend({})->compile(model.graph, {depth, 1, depth + 1});
  filled->run({.count = depth, .rows = std::span(rows).first(depth * model.width)});
  const std::vector<uint8_t> saved = filled->state().save(0);
  for (const Precision precision : precisions()) {
    const auto last_token = [&](int threads) {
      const auto program = subject({threads, precision}).compile(model.graph, {1, 1, depth + 1});
      program->state().load(0, saved);
      return model.run(*program, rows, 1, depth);
    };
    const Floats actual = last_token(1);
    CHECK(relative_difference(actual, expected) < tolerance(precision));
    CHECK(last_token(5) == actual);
  }
  const Floats prompt = model.text(subject_device() ? 5 : 100);
  CHECK(model.run({1}, prompt, 4) == model.run({5}, prompt, 4));
}

TEST_CASE("a latent cache holds one short record for each position, in fp16 or q8_0") {
  const Model large({2, 16, 64, 512, 16});
  for (const auto& [type, bytes] : {std::pair{CacheType::kF16, 1168}, {CacheType::kQ8_0, 624}}) {
    const int64_t held = subject().compile(large.graph, {1, 1, 64, 3, type})->memory().cache;
    CHECK(held == int64_t{3} * 64 * bytes);
  }
  const Model model(kRagged);
  const Floats rows = model.text(prompt_tokens());
  const Floats expected = model.definition(rows);
  for (const int64_t batch : {int64_t{7}, prompt_tokens()}) {
    const double error =
        relative_difference(model.run({}, rows, batch, CacheType::kQ8_0), expected);
    CHECK(error > 0.002);
    CHECK(error < 0.015);
  }
}

TEST_CASE("sequences of latents mix in a batch, and continue alike once cut, copied or saved") {
  const Model model(kRagged);
  const std::vector<int32_t> lengths = {static_cast<int32_t>(prompt_tokens()), 1, 30, 9};
  std::vector<Floats> texts;
  std::vector<int32_t> sequences;
  for (int32_t i = 0; i < 4; ++i) {
    texts.push_back(model.text(lengths[i], i));
    sequences.insert(sequences.end(), lengths[i], i);
  }
  std::ranges::shuffle(sequences, std::mt19937(1));
  const Backend& backend = subject({.precision = Precision::kExact});
  const auto rest_of = [](const Floats& all, int64_t first, int64_t width) {
    return std::span(all).subspan(first * width);
  };
  constexpr int64_t kOut = kRagged.heads * kRagged.value;
  for (const CacheType type : {CacheType::kF16, CacheType::kQ8_0}) {
    std::vector<Floats> alone;
    alone.reserve(texts.size());
    for (const Floats& text : texts)
      alone.push_back(model.run({.precision = Precision::kExact}, text, 50, type));
    std::vector<int32_t> done(4);
    std::vector<int32_t> positions;
    Floats rows;
    Floats expected;
    for (const int32_t i : sequences) {
      positions.push_back(done[i]++);
      std::copy_n(&texts[i][positions.back() * model.width], model.width, std::back_inserter(rows));
      std::copy_n(&alone[i][positions.back() * kOut], kOut, std::back_inserter(expected));
    }
    const Limits limits{std::ssize(sequences), 1, std::ssize(sequences), 4, type};
    const auto program = backend.compile(model.graph, limits);
    const auto actual = program->run(
        {.count = limits.batch, .rows = rows, .sequences = sequences, .positions = positions});
    CHECK(relative_difference(actual, expected) < tolerance(Precision::kExact));

    program->state().cut(2, 21);
    program->state().copy(2, 0);
    const auto on_cpu =
        cpu::make_backend({.precision = Precision::kExact})->compile(model.graph, limits);
    on_cpu->state().load(0, program->state().save(2));
    for (Program* each : {program.get(), on_cpu.get()}) {
      CHECK(relative_difference(model.run(*each, texts[2], 4, 21), rest_of(alone[2], 21, kOut)) <
            tolerance(Precision::kExact));
    }
  }
}

TEST_CASE("latents may be beyond fp16, and one that is not finite spoils only those who see it") {
  const Model model(kRagged);
  const int64_t tokens = prompt_tokens();
  constexpr int64_t kOut = kRagged.heads * kRagged.value;
  for (const float size : {0x1p30F, 0x1p-30F}) {
    Floats rows = model.text(tokens);
    for (int64_t i = 0; i < std::ssize(rows); ++i)
      rows[i] *= i % model.width < model.latent_at ? 1 / size : size;
    const Floats expected = model.definition(rows);
    const int64_t spoiled = tokens - 6;
    rows[spoiled * model.width + (size > 1 ? model.latent_at : model.key_at)] =
        std::numeric_limits<float>::infinity();
    for (const Precision precision : precisions()) {
      for (const int64_t batch : {int64_t{11}, tokens}) {
        const Floats actual = model.run({2, precision}, rows, batch);
        CHECK(relative_difference(std::span(actual).first(spoiled * kOut),
                                  std::span(expected).first(spoiled * kOut)) <
              tolerance(precision));
        CHECK(std::ranges::none_of(std::span(actual).subspan(spoiled * kOut),
                                   [](float value) { return std::isfinite(value); }));
      }
    }
  }
}

TEST_CASE("latent attention's integer sums hold when every product is as large as can be") {
  const Model model({1, 32, 64, 512, 32}, false);
  const Floats rows(prompt_tokens() * model.width, 1);
  // Equal numbers all round one way, by up to half a step. 96 weights share 32,000 steps, and the
  // latent's length is as many.
  const double bound = 0.5 * (96 + std::sqrt(512)) / 32000;
  CHECK(relative_difference(model.run({}, rows, 50), model.definition(rows)) < bound);
}

TEST_CASE("latent attention refuses inputs that disagree, and sizes above its limits") {
  const auto build = [](int64_t queries, int64_t turned_queries, int64_t latent, int64_t key) {
    Graph graph;
    graph.latent_attention(1, graph.input(queries), graph.input(turned_queries),
                           graph.input(latent), graph.input(key));
  };
  check_refused("are not the same heads", [&] { build(64, 12, 32, 4); });
  check_refused("a key of 513 is above the limit", [&] { build(513, 4, 513, 4); });
  check_refused("257 heads are above the limit", [&] { build(257, 257, 1, 1); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
