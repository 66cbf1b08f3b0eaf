// The ops of a gated delta net, and a state that cannot go back.
#include <algorithm>
#include <cmath>
#include <random>

#include "backends/cpu/backend.h"
#include "base/cancel.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ops");

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// Sums of up to 256 terms in fp32, in a rule whose errors fade.
constexpr double kTolerance = 1e-5;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Doubles scaled_to(double length, const double* x, int size) {
  double square = 1e-6;
  for (int i = 0; i < size; ++i) square += x[i] * x[i];
  Doubles result(x, x + size);
  for (double& value : result) value *= length / std::sqrt(square);
  return result;
}

// A convolution and the delta rule. A row of its input ends with the two gates.
struct Net {
  Net(const DeltaHeads& own, int own_taps)
      : heads(own),
        taps(own_taps),
        width(heads.width() + 2 * heads.value_heads),
        weights(gaussian(taps * heads.width(), 1, 0.5F)),
        bias(gaussian(heads.value_heads, 2)) {
    // From never forgetting to forgetting so fast that products of decays underflow.
    constexpr float kRates[] = {-0.01F, -40, 0, -0.3F, -3};
    for (int head = 0; head < heads.value_heads; ++head) rates.push_back(kRates[head % 5]);
    const auto hold = [&](std::vector<int64_t> shape, const Floats& values) {
      return graph.hold(tensor_in_memory("weights", std::move(shape), values));
    };
    const int count = heads.value_heads;
    const NodeId x = graph.input(width);
    const NodeId mixed = graph.convolution({hold({taps, heads.width()}, weights)},
                                           graph.columns({0, heads.width()}, x));
    const NodeId forgetting = graph.columns({heads.width(), count}, x);
    const NodeId writing = graph.columns({heads.width() + count, count}, x);
    graph.delta_rule({heads, hold({count}, rates), hold({count}, bias)}, mixed, forgetting,
                     writing);
  }

  Doubles convolved(const Floats& text, int64_t t) const {
    Doubles row(heads.width());
    for (int c = 0; c < heads.width(); ++c) {
      for (int back = 0; back < taps && back <= t; ++back)
        row[c] += double{weights[(c + 1) * taps - 1 - back]} * text[(t - back) * width + c];
      row[c] *= sigmoid(row[c]);
    }
    return row;
  }

  // As the comments in ggml/ops.h say.
  Floats by_definition(const Floats& text) const {
    const int size = heads.key_size;
    std::vector<Doubles> columns(heads.value_width(), Doubles(size));
    Floats out;
    for (int64_t t = 0; t < std::ssize(text) / width; ++t) {
      const Doubles row = convolved(text, t);
      const float* gates = &text[t * width + heads.width()];
      for (int h = 0; h < heads.value_heads; ++h) {
        const int shared =
            heads.take_turns ? h % heads.key_heads : h * heads.key_heads / heads.value_heads;
        const Doubles query = scaled_to(1 / std::sqrt(size), &row[shared * size], size);
        const Doubles key = scaled_to(1, &row[(heads.key_heads + shared) * size], size);
        const double decay = std::pow(1 + std::exp(double{gates[h]} + bias[h]), rates[h]);
        for (int j = h * heads.value_size; j < (h + 1) * heads.value_size; ++j) {
          double* column = columns[j].data();
          double error = row[2 * heads.key_width() + j];
          for (int i = 0; i < size; ++i) error -= key[i] * (column[i] *= decay);
          error *= sigmoid(gates[heads.value_heads + h]);
          double sum = 0;
          for (int i = 0; i < size; ++i) sum += query[i] * (column[i] += key[i] * error);
          out.push_back(static_cast<float>(sum));
        }
      }
    }
    return out;
  }

  Floats text(int64_t tokens, uint32_t seed) const { return gaussian(tokens * width, seed); }

  // The results for the tokens from `first` to `end`, run `batch` at a time.
  Floats run(Program& program, int32_t sequence, const Floats& text, int64_t first, int64_t end,
             int64_t batch) const {
    Floats results;
    for (; first < end; first += batch) {
      const int64_t count = std::min(batch, end - first);
      const auto rows = program.run({.count = count,
                                     .position = first,
                                     .outputs = count,
                                     .rows = std::span(text).subspan(first * width, count * width),
                                     .sequences = std::vector(count, sequence)});
      results.insert(results.end(), rows.begin(), rows.end());
    }
    return results;
  }

  DeltaHeads heads;
  int taps;
  int64_t width;
  Floats weights;
  Floats bias;
  Floats rates;
  Graph graph;
};

constexpr DeltaHeads kSmall = {2, 4, 12, 7};

TEST_CASE("a delta net follows its definition, however its tokens are batched") {
  struct Case {
    DeltaHeads heads;
    int taps;
    int64_t tokens;
  };
  for (const Case& each : {Case{{2, 6, 16, 8}, 4, 75},
                           {{2, 6, 5, 3, true}, 2, 41},
                           {{1, 1, 128, 128}, 4, 34},
                           {{1, 1, 256, 65}, 16, 18},
                           {{1, 1, 1, 1}, 3, 33}}) {
    const Net net(each.heads, each.taps);
    const Floats text = net.text(each.tokens, 3);
    const Floats expected = net.by_definition(text);
    const auto program = subject().compile(net.graph, {75, 75, 75});
    // Each run starts again from position 0, over the state that the one before left.
    for (const int64_t batch : {75, 1, 9}) {
      CAPTURE(concat(each.heads.key_size, " in batches of ", batch));
      CHECK(relative_difference(net.run(*program, 0, text, 0, each.tokens, batch), expected) <
            kTolerance);
    }
  }
}

// Of CUDA's two kernels for the rule, by a program's log.
bool ran_in_chunks(const Program& program) {
  return program.activity().find("scan delta chunks") != std::string::npos;
}
bool ran_token_by_token(const Program& program) {
  return program.activity().find("delta_rule") != std::string::npos;
}

// The largest of each head's own, so that a head with large values hides none with small ones.
double worst_head(const DeltaHeads& heads, const Floats& actual, const Floats& expected) {
  double worst = 0;
  for (int head = 0; head < heads.value_heads; ++head) {
    const auto own = [&](const Floats& all) {
      Floats values;
      for (size_t at = head * heads.value_size; at < all.size(); at += heads.value_width())
        std::copy_n(&all[at], heads.value_size, std::back_inserter(values));
      return values;
    };
    const double difference = relative_difference(own(actual), own(expected));
    if (!(difference <= worst)) worst = difference;
    if (std::isnan(worst)) break;
  }
  return worst;
}

TEST_CASE("a prompt goes through a delta net in chunks, whatever its length and the decay") {
  struct Case {
    DeltaHeads heads;
    int64_t batch;
  };
  for (const Case& each : {Case{{1, 5, 128, 16}, 16},
                           {{2, 4, 100, 70, true}, 17},
                           {{1, 9, 16, 5}, 31},
                           {{1, 2, 1, 1}, 49}}) {
    CAPTURE(each.batch);
    const Net net(each.heads, 4);
    const int64_t tokens = 2 * each.batch;
    const Floats text = net.text(tokens, 3);
    const auto program = subject().compile(net.graph, {each.batch, each.batch, tokens});
    CHECK(worst_head(each.heads, net.run(*program, 0, text, 0, tokens, each.batch),
                     net.by_definition(text)) < kTolerance);
    CHECK(ran_in_chunks(*program) == (subject_device() != nullptr));
    CHECK(!ran_token_by_token(*program));
  }
}

TEST_CASE("a GPU takes few tokens, long keys and exact precision through a delta net one by one") {
  if (!subject_device()) return;
  for (const auto& [key_size, precision, tokens] : {std::tuple{16, Precision::kFast, int64_t{15}},
                                                    {129, Precision::kFast, 16},
                                                    {16, Precision::kExact, 16}}) {
    const Net net({1, 1, key_size, 4}, 4);
    const auto program = subject({.precision = precision}).compile(net.graph, {16, 16, 16});
    net.run(*program, 0, net.text(tokens, 3), 0, tokens, tokens);
    CHECK(ran_token_by_token(*program));
    CHECK(!ran_in_chunks(*program));
  }
}

TEST_CASE("a delta net takes values far outside fp16's range, and keys that hardly change") {
  const Net net({1, 3, 32, 6}, 2);
  const auto program = subject().compile(net.graph, {40, 40, 40});
  const int first_value = 2 * net.heads.key_width();
  for (const float size : {1e-12F, 1.0F, 1e12F}) {
    CAPTURE(size);
    Floats text = net.text(40, 3);
    for (int64_t at = net.width; at < std::ssize(text); at += net.width) {
      for (int c = 0; c < first_value; ++c) text[at + c] = text[c] + text[at + c] / 20;
    }
    for (int64_t at = 0; at < std::ssize(text); at += net.width) {
      for (int c = first_value; c < net.heads.width(); ++c) text[at + c] *= size;
    }
    CHECK(worst_head(net.heads, net.run(*program, 0, text, 0, 40, 40), net.by_definition(text)) <
          kTolerance);
  }
}

TEST_CASE("a delta net's bits depend on no number of threads, nor when exact on the batch") {
  const Net net({2, 6, 16, 8, true}, 4);
  const Floats text = net.text(40, 3);
  const auto result = [&](const Setup& setup, int64_t batch) {
    return net.run(*subject(setup).compile(net.graph, {40, 40, 40}), 0, text, 0, 40, batch);
  };
  CHECK(result({.threads = 1}, 40) == result({.threads = 3}, 40));
  CHECK(result({.precision = Precision::kExact}, 40) ==
        result({.precision = Precision::kExact}, 3));
}

TEST_CASE("a delta net keeps interleaved sequences apart") {
  const Net net(kSmall, 4);
  const int64_t out_width = kSmall.value_width();
  std::vector<Floats> texts;
  std::vector<Floats> alone;
  std::vector<int32_t> turns;
  for (const int64_t length : {70, 6, 60, 1}) {
    turns.insert(turns.end(), length, static_cast<int32_t>(texts.size()));
    texts.push_back(net.text(length, static_cast<uint32_t>(length)));
    alone.push_back(net.by_definition(texts.back()));
  }
  std::mt19937 engine(1);
  std::ranges::shuffle(turns, engine);
  const auto program = subject().compile(net.graph, {70, 70, 70, 4});
  std::vector<int32_t> done(4);
  for (std::span<const int32_t> rest = turns; !rest.empty();) {
    // The first has several parts that go in chunks, beside some that are too short.
    const size_t count = rest.size() == turns.size() ? 70 : 1 + engine() % 30;
    const auto sequences = rest.first(std::min(rest.size(), count));
    rest = rest.subspan(sequences.size());
    std::vector<int32_t> positions;
    Floats rows;
    Floats expected;
    for (const int32_t sequence : sequences) {
      const int32_t t = positions.emplace_back(done[sequence]++);
      std::copy_n(&texts[sequence][t * net.width], net.width, std::back_inserter(rows));
      std::copy_n(&alone[sequence][t * out_width], out_width, std::back_inserter(expected));
    }
    const auto actual = program->run({.count = std::ssize(sequences),
                                      .rows = rows,
                                      .sequences = sequences,
                                      .positions = positions});
    CHECK(relative_difference(actual, expected) < kTolerance);
    if (count == 70) CHECK(std::min(done[0], done[2]) > 16);
  }
  CHECK(ran_in_chunks(*program) == (subject_device() != nullptr));
}

TEST_CASE("a recurrent state goes on once copied, or saved and loaded on any backend") {
  const Net net(kSmall, 4);
  const Floats text = net.text(24, 3);
  const auto program = subject().compile(net.graph, {12, 12, 24, 3});
  const auto other = cpu::make_backend({.threads = 1})->compile(net.graph, {5, 5, 30});
  for (const int64_t length : {12, 1, 0}) {
    program->state().cut(0, 0);
    net.run(*program, 0, text, 0, length, 12);
    program->state().copy(0, 1);
    other->state().load(0, program->state().save(0));
    program->state().load(2, other->state().save(0));
    const Floats expected = net.run(*program, 0, text, length, 24, 12);
    CHECK(net.run(*program, 1, text, length, 24, 12) == expected);
    CHECK(net.run(*program, 2, text, length, 24, 12) == expected);
    CHECK(relative_difference(net.run(*other, 0, text, length, 24, 5), expected) < kTolerance);
  }
  const auto reordered = subject().compile(Net({2, 4, 12, 7, true}, 4).graph, {12, 12, 24});
  check_refused("another model", [&] { reordered->state().load(0, program->state().save(0)); });
}

TEST_CASE("a recurrent state refuses to go back, and loses nothing by that") {
  const Net net(kSmall, 4);
  const Floats text = net.text(12, 3);
  const auto program = subject().compile(net.graph, {12, 12, 12});
  Floats results = net.run(*program, 0, text, 0, 10, 10);
  check_refused("recurrent layers keep only their latest", [&] { program->state().cut(0, 9); });
  check_refused("it can go on from 10", [&] { net.run(*program, 0, text, 4, 5, 1); });
  program->state().cut(0, 10);
  std::ranges::copy(net.run(*program, 0, text, 10, 12, 1), std::back_inserter(results));
  CHECK(relative_difference(results, net.by_definition(text)) < kTolerance);
}

TEST_CASE("a NaN reaches no earlier token of a delta net, nor the next text") {
  const Net net(kSmall, 4);
  const auto program = subject().compile(net.graph, {20, 20, 20});
  const Floats sound = net.run(*program, 0, net.text(20, 3), 0, 20, 20);
  // In the last head's key, its value, its decay and its strength.
  for (const int64_t column : {int64_t{2} * kSmall.key_width(), int64_t{kSmall.width()},
                               net.width - kSmall.value_heads, net.width}) {
    CAPTURE(column);
    Floats text = net.text(20, 3);
    text[9 * net.width + column - 1] = NAN;
    const Floats spoilt = net.run(*program, 0, text, 0, 20, 20);
    CHECK(std::equal(sound.begin(), sound.begin() + 9 * kSmall.value_width(), spoilt.begin()));
    CHECK(std::isnan(spoilt[10 * kSmall.value_width() - 1]));
    CHECK(std::isnan(spoilt.back()));
    CHECK(net.run(*program, 0, net.text(20, 3), 0, 20, 20) == sound);
  }
}

TEST_CASE("a run that is cancelled empties a recurrent sequence") {
  std::atomic<bool> is_cancelled = false;
  Net net(kSmall, 4);
  const auto last = static_cast<NodeId>(net.graph.nodes().size()) - 1;
  net.graph.watch(
      {[&](int64_t /*expert*/, std::span<const float> /*row*/) { is_cancelled = true; }}, last);
  net.graph.scale(1, last);
  const auto program = cpu::make_backend({.threads = 2})->compile(net.graph, {4, 4, 8});
  const Floats text = net.text(8, 3);
  net.run(*program, 0, text, 0, 4, 4);
  is_cancelled = false;
  const CancelScope scope(&is_cancelled);
  CHECK_THROWS_AS(net.run(*program, 0, text, 4, 8, 4), Cancelled);
  CHECK(program->state().extent(0).length == 0);
}

TEST_CASE("a delta net refuses shapes that disagree or are too large") {
  check_refused("2 to 16 taps", [] { return Net(kSmall, 1); });
  check_refused("2 to 16 taps", [] { return Net(kSmall, 17); });
  check_refused("3 value heads of 4 cannot share 2", [] { return Net({2, 3, 4, 4}, 4); });
  check_refused("heads of 256", [] { return Net({1, 1, 257, 4}, 4); });
  Net net(kSmall, 4);
  const op::DeltaRule rule = std::get<op::DeltaRule>(net.graph.nodes().back().op);
  check_refused("its inputs have 84", [&] { net.graph.delta_rule(rule, 0, 0, 0); });
}

TEST_CASE("rows are gated by the sigmoid of a dot product") {
  for (const int64_t length : {5, 300}) {
    const Floats vector = gaussian(length, 1, 0.1F);
    const Floats rows = gaussian(3 * length, 2);
    Graph graph;
    const NodeId x = graph.input(length);
    graph.gate_rows({graph.hold(tensor_in_memory("gate", {length}, vector))}, x,
                    graph.columns({1, length - 1}, x));
    Floats expected;
    for (int64_t first = 0; first < 3 * length; first += length) {
      double score = 0;
      for (int64_t j = 0; j < length; ++j) score += double{vector[j]} * rows[first + j];
      for (int64_t j = 1; j < length; ++j)
        expected.push_back(static_cast<float>(rows[first + j] * sigmoid(score)));
    }
    const auto program = subject().compile(graph, {3, 3, 3});
    CHECK(relative_difference(program->run({.count = 3, .rows = rows}), expected) < kTolerance);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
