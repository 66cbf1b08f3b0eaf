// Sequences, the KV cache, and programs that share weights.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <thread>

#include "backends/cpu/backend.h"
#include "base/cancel.h"
#include "base/half.h"
#include "ggml/checksums.h"
#include "ggml/split_backend.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ops");

using Floats = std::vector<float>;

constexpr CacheType kF16 = CacheType::kF16;
constexpr CacheType kQ8 = CacheType::kQ8_0;

Floats kept(std::span<const float> rows) { return {rows.begin(), rows.end()}; }

// To the bit on a CPU. A GPU's sums follow the size of the batch, and it rounds them to fp16.
void check_same(std::span<const float> actual, std::span<const float> expected) {
  REQUIRE(actual.size() == expected.size());
  CHECK(relative_difference(actual, expected) <= 2 * half_rounding());
}

// Two layers of attention with RoPE, of which the second has a window.
struct Model {
  static constexpr int64_t kHead = 40;
  static constexpr int64_t kWidth = 2 * kHead;

  explicit Model(int64_t window, uint32_t seed = 1)
      : matrix(
            tensor_in_memory("matrix", {kWidth, kWidth}, gaussian(kWidth * kWidth, seed, 0.1F))) {
    const NodeId x = graph.input(kWidth);
    const NodeId angles = graph.angles(gaussian(4, 2));
    const auto layer = [&](NodeId input, int64_t own_window) {
      graph.begin_layer(input);
      const NodeId turned = graph.rope({false, kHead}, input, angles);
      const NodeId keys = graph.columns({0, kHead}, turned);
      // Beyond fp16, so that the cache's exponents matter.
      const NodeId values = graph.scale(0x1p20F, graph.columns({kHead, kHead}, input));
      return graph.scale(0x1p-20F, graph.attention({kHead, own_window}, turned, keys, values));
    };
    const NodeId sum = graph.add(layer(x, 0), x);
    graph.matmul({&matrix}, graph.output_rows(layer(sum, window)));
  }

  std::unique_ptr<Program> compile(const Limits& limits) const {
    return subject({.precision = Precision::kExact}).compile(graph, limits);
  }

  Tensor matrix;
  Graph graph;
};

std::span<const float> rows_of(const Floats& text, int64_t first, int64_t count) {
  return std::span(text).subspan(first * Model::kWidth, count * Model::kWidth);
}

// The results for the rows of `text` from `first` to `end`, run `batch` at a time.
Floats run(Program& program, int32_t sequence, const Floats& text, int64_t first, int64_t end,
           int64_t batch) {
  Floats results;
  for (; first < end; first += batch) {
    const int64_t count = std::min(batch, end - first);
    const auto rows = program.run({.count = count,
                                   .position = first,
                                   .outputs = count,
                                   .rows = rows_of(text, first, count),
                                   .sequences = std::vector(count, sequence)});
    results.insert(results.end(), rows.begin(), rows.end());
  }
  return results;
}

TEST_CASE("a sequence's results do not depend on its neighbours in interleaved, ragged batches") {
  const Model model(20);
  const std::vector<int32_t> lengths = {150, 3, 70, 1};
  std::mt19937 engine(1);
  for (const CacheType type : {kF16, kQ8}) {
    std::vector<Floats> texts;
    std::vector<Floats> alone;
    std::vector<int32_t> turns;
    for (int32_t sequence = 0; sequence < 4; ++sequence) {
      const int64_t length = lengths[sequence];
      texts.push_back(gaussian(length * Model::kWidth, 3 + sequence));
      alone.push_back(run(*model.compile({length, length, length, 1, type, type}), 0, texts.back(),
                          0, length, length));
      turns.insert(turns.end(), length, sequence);
    }
    std::ranges::shuffle(turns, engine);
    // The window's ring has 64 slots, and comes round twice.
    const auto program = model.compile({45, 45, 150, 4, type, type});
    std::vector<int32_t> done(4);
    Floats actual;
    Floats expected;
    for (std::span<const int32_t> rest = turns; !rest.empty();) {
      const auto sequences = rest.first(std::min<size_t>(rest.size(), 1 + engine() % 45));
      rest = rest.subspan(sequences.size());
      std::vector<int32_t> positions;
      std::vector<int32_t> outputs;
      Floats rows;
      for (const int32_t sequence : sequences) {
        if (engine() % 2 == 0) outputs.push_back(static_cast<int32_t>(positions.size()));
        positions.push_back(done[sequence]++);
        std::ranges::copy(rows_of(texts[sequence], positions.back(), 1), std::back_inserter(rows));
      }
      std::ranges::shuffle(outputs, engine);
      for (const int32_t token : outputs) {
        std::ranges::copy(rows_of(alone[sequences[token]], positions[token], 1),
                          std::back_inserter(expected));
      }
      std::ranges::copy(program->run({.count = std::ssize(sequences),
                                      .outputs = std::ssize(outputs),
                                      .rows = rows,
                                      .sequences = sequences,
                                      .positions = positions,
                                      .output_tokens = outputs}),
                        std::back_inserter(actual));
    }
    check_same(actual, expected);
  }
}

// Each group of 32 of a head, rounded to 127ths of its largest.
void round_to_8_bits(std::span<float> head) {
  for (size_t first = 0; first < head.size(); first += 32) {
    const auto group = head.subspan(first, std::min<size_t>(32, head.size() - first));
    float largest = 0;
    for (const float value : group) largest = std::max(largest, std::fabs(value));
    Half step = to_half(largest / 127);
    if (to_float(step) * 127 < largest) ++step.bits;
    for (float& value : group) value = std::rint(value / to_float(step)) * to_float(step);
  }
}

TEST_CASE("q8_0 is attention over rounded keys or values, of any head size and range") {
  constexpr int64_t kTokens = 67;
  for (const int64_t size : {2, 40, 128, 208}) {
    CAPTURE(size);
    Graph graph;
    for (int i = 0; i < 3; ++i) graph.input(size);
    graph.attention({size}, 0, 1, 2);
    const auto attend = [&](CacheType keys, CacheType values, const std::array<Floats, 3>& x) {
      const std::array<std::span<const float>, 3> inputs = {x[0], x[1], x[2]};
      return kept(subject()
                      .compile(graph, {kTokens, 1, kTokens, 1, keys, values})
                      ->run({.count = kTokens, .inputs = inputs}));
    };
    std::array<Floats, 3> x;
    for (int i = 0; i < 3; ++i) x[i] = gaussian(kTokens * size, 5 + i);
    const Floats plain = attend(kF16, kF16, x);
    for (const int side : {1, 2}) {
      std::array<Floats, 3> rounded = x;
      for (int64_t t = 0; t < kTokens; ++t)
        round_to_8_bits(std::span(rounded[side]).subspan(t * size, size));
      const Floats coded = attend(side == 1 ? kQ8 : kF16, side == 2 ? kQ8 : kF16, x);
      // The reference has been through fp16 as well.
      CHECK(relative_difference(coded, attend(kF16, kF16, rounded)) < 0x1p-11 + half_rounding());
      CHECK(relative_difference(coded, plain) > 0x1p-11);
    }

    Floats expected = attend(kQ8, kQ8, x);
    CHECK(relative_difference(expected, plain) < 0.015);
    for (float& value : x[0]) value *= 0x1p60F;
    for (float& value : x[1]) value *= 0x1p-60F;
    for (float& value : x[2]) value *= 0x1p90F;
    for (float& value : expected) value *= 0x1p90F;
    CHECK(relative_difference(attend(kQ8, kQ8, x), expected) < 1e-5 + 2 * half_rounding());
    x[2][(kTokens - 1) * size] = NAN;
    const Floats spoiled = attend(kQ8, kQ8, x);
    CHECK(std::isnan(spoiled.back()));
    CHECK(std::isfinite(spoiled[(kTokens - 1) * size - 1]));
  }
}

TEST_CASE("a cache is as large as its window, its type and its sequences call for") {
  const auto bytes = [](int64_t window, const Limits& limits) {
    Graph graph;
    const NodeId x = graph.input(128);
    graph.attention({128, window}, x, x, x);
    return subject().compile(graph, limits)->memory().cache;
  };
  const int64_t whole = bytes(0, {29, 1, 1024});
  CHECK(bytes(100, {29, 1, 1024}) == bytes(0, {29, 1, 128}));
  CHECK(bytes(100, {30, 1, 1024}) == bytes(0, {30, 1, 192}));
  CHECK(bytes(100, {.batch = 29, .context = 1024, .rewind = 1024}) == whole);
  CHECK(bytes(0, {29, 1, 1024, 3}) == 3 * whole);
  CHECK(bytes(0, {29, 1, 1024, 1, kQ8, kQ8}) < whole * 54 / 100);
}

TEST_CASE("a sequence goes back as far as its window allows, and is refused beyond") {
  const Model model(20);
  const Floats text = gaussian(100 * Model::kWidth, 3);
  const auto program = model.compile({10, 10, 100});
  const Floats expected = run(*program, 0, text, 0, 100, 10);
  State& state = program->state();
  // Its 64 slots hold the positions from 36 on, and the first of a token's window is 19 back.
  REQUIRE(state.extent(0).earliest == 55);
  check_refused("cannot go back to position 54", [&] { state.cut(0, 54); });
  check_refused("it can go back to 55", [&] { run(*program, 0, text, 1, 2, 1); });
  check_refused("has 100 tokens, so it cannot be cut to 101", [&] { state.cut(0, 101); });
  CHECK(state.extent(0).length == 100);
  state.cut(0, 55);
  check_refused("leaves a gap", [&] { run(*program, 0, text, 56, 57, 1); });
  check_same(run(*program, 0, text, 55, 58, 1), rows_of(expected, 55, 3));
  check_refused("cannot go back", [&] { state.cut(0, 54); });
  check_same(run(*program, 0, text, 0, 9, 9), rows_of(expected, 0, 9));
  check_same(run(*program, 0, text, 1, 2, 1), rows_of(expected, 1, 1));
}

// Three layers that attend to the first one's keys and values.
Graph with_one_set_of_keys(bool borrowed) {
  const op::Attention attention{Model::kHead, 20};
  Graph graph;
  NodeId x = graph.input(Model::kWidth);
  graph.begin_layer(x);
  const NodeId keys = graph.columns({0, Model::kHead}, x);
  const NodeId values = graph.columns({Model::kHead, Model::kHead}, x);
  const NodeId lender = graph.attention(attention, x, keys, values);
  x = graph.add(x, lender);
  for (int layer = 1; layer < 3; ++layer) {
    graph.begin_layer(x);
    x = graph.add(x, borrowed ? graph.attention_over(lender, x)
                              : graph.attention(attention, x, keys, values));
  }
  return graph;
}

TEST_CASE(
    "layers that borrow keys and values have one cache, and save one even if they are split") {
  const Graph graph = with_one_set_of_keys(true);
  const Limits limits{8, 8, 80, 2};
  const Floats text = gaussian(80 * Model::kWidth, 3);
  const auto apart = subject().compile(with_one_set_of_keys(false), limits);
  const auto whole = subject().compile(graph, limits);
  CHECK(3 * whole->memory().cache == apart->memory().cache);
  CHECK(run(*whole, 0, text, 0, 72, 8) == run(*apart, 0, text, 0, 72, 8));
  const auto saved = whole->state().save(0);
  const Floats expected = run(*apart, 0, text, 72, 80, 8);

  const cpu::Options one{.threads = 1};
  for (const int64_t layers : {1, 2}) {
    const auto split = split_backend(cpu::make_backend(one), layers, cpu::make_backend(one))
                           ->compile(graph, limits);
    CHECK(split->memory().cache ==
          2 * cpu::make_backend(one)->compile(graph, limits)->memory().cache);
    split->state().load(0, saved);
    CHECK(split->state().save(0) == saved);
    split->state().copy(0, 1);
    check_same(run(*split, 1, text, 72, 80, 8), expected);
  }
}

TEST_CASE("a sequence continues alike once copied, or saved and loaded on any backend") {
  const Model model(20);
  const Floats text = gaussian(140 * Model::kWidth, 3);
  const cpu::Options exact{.threads = 1, .precision = Precision::kExact};
  const auto split = split_backend(cpu::make_backend(exact), 1, cpu::make_backend(exact));
  for (const CacheType keys : {kF16, kQ8}) {
    const CacheType values = keys == kF16 ? kQ8 : kF16;
    const auto large = model.compile({100, 100, 140, 2, keys, values});
    const auto small = model.compile({8, 8, 150, 3, keys, values});
    const auto other = split->compile(model.graph, {8, 8, 140, 1, keys, values});
    for (const int64_t length : {132, 30}) {
      run(*large, 1, text, 0, length, 100);
      large->state().copy(1, 0);
      const auto saved = large->state().save(1);
      const Floats expected = run(*large, 1, text, length, length + 8, 8);
      CHECK(run(*large, 0, text, length, length + 8, 8) == expected);
      small->state().load(2, saved);
      other->state().load(0, small->state().save(2));
      small->state().load(1, other->state().save(0));
      CHECK(small->state().extent(1).earliest == (length == 132 ? 87 : 0));
      check_same(run(*small, 1, text, length, length + 8, 8), expected);
      check_same(run(*other, 0, text, length, length + 8, 8), expected);
    }
  }
}

TEST_CASE("a saved sequence that is damaged or does not belong is refused, and nothing is lost") {
  const Model model(20);
  const auto program = model.compile({3, 3, 3});
  run(*program, 0, gaussian(3 * Model::kWidth, 3), 0, 3, 3);
  State& state = program->state();
  const std::vector<uint8_t> saved = state.save(0);
  const auto refused_by = [&](const std::string& cause, const Model& other, const Limits& limits) {
    check_refused(cause, [&] { other.compile(limits)->state().load(0, saved); });
  };
  refused_by("another model", Model(20, 2), {3, 3, 3});
  refused_by("another model", Model(21), {3, 3, 3});
  refused_by("f16 values, but this cache has f16 and q8_0", model, {3, 3, 3, 1, kF16, kQ8});
  refused_by("3 tokens, but the context is 2", model, {2, 2, 2});
  check_refused("sequence 1 is not one of 1", [&] { state.load(1, saved); });
  for (size_t at = 0; at < saved.size(); at += at < 60 ? 1 : 97) {
    std::vector<uint8_t> changed = saved;
    changed[at] ^= 4;
    const char* cause = at < 4 ? "not a saved sequence" : at < 8 ? "saved in form" : "checksum";
    check_refused(cause, [&] { state.load(0, changed); });
    check_refused(at < 48 ? "not a saved sequence" : "cut short",
                  [&] { state.load(0, std::span(saved).first(at)); });
  }
  // A wrong length, under a checksum that agrees with it.
  for (const int64_t length : {-1, 2}) {
    std::vector<uint8_t> changed = saved;
    store_as(&changed[24], length);
    Hasher hasher;
    hasher.add(changed.data(), changed.size() - 8);
    store_as(&changed[changed.size() - 8], hasher.hash());
    check_refused("bytes are not", [&] { state.load(0, changed); });
  }
  CHECK(state.save(0) == saved);
}

TEST_CASE("a batch that breaks the rules of sequences is refused whole") {
  const auto program = Model(20).compile({3, 1, 4, 2});
  const Floats rows = gaussian(3 * Model::kWidth, 3);
  using List = std::vector<int32_t>;
  const auto refused = [&](const std::string& cause, const List& sequences, const List& positions,
                           int32_t output = 0) {
    check_refused(cause, [&] {
      program->run({3, 0, 1, {}, rows, sequences, positions, {&output, 1}});
    });
  };
  refused("sequence 2 is not one of 2", {0, 2, 0}, {0, 0, 1});
  refused("sequence -1 is not one of 2", {0, -1, 0}, {0, 0, 1});
  refused("in sequence 0, position 2 follows 0", {0, 1, 0}, {0, 0, 2});
  refused("do not fit in a context of 4", {0, 1, 1}, {0, 3, 4});
  refused("needs 3 positions, not 2", {0, 1, 0}, {0, 0});
  refused("an output is token 3", {0, 1, 0}, {0, 0, 1}, 3);
  refused("sequence 1 so far has 0 tokens", {0, 1, 0}, {0, 1, 1});
  CHECK(program->state().extent(0).length == 0);
  refused("accepted", {0, 1, 0}, {0, 0, 1});
  CHECK(program->state().extent(0).length == 2);
}

TEST_CASE("programs that share weights outlive the first, and run on two threads at once") {
  const Floats text = gaussian(40 * Model::kWidth, 3);
  auto first = Model(20).compile({8, 8, 40});
  const Floats expected = run(*first, 0, text, 0, 40, 8);
  const int64_t free = subject_device() ? subject_device()->free_bytes() : 0;
  Program wide(*first, {20, 20, 64, 2});
  if (subject_device() && subject_device()->info().ordinal < 0)
    CHECK(free - subject_device()->free_bytes() <= wide.memory().cache + wide.memory().buffers);
  Program narrow(*first, {1, 1, 40});
  CHECK(narrow.state().extent(0).length == 0);
  check_refused("1 <= outputs", [&] { const Program none(*first, {1, 2, 40}); });
  first.reset();
  Floats beside;
  std::jthread thread([&] { beside = run(wide, 1, text, 0, 40, 20); });
  const Floats own = run(narrow, 0, text, 0, 40, 1);
  thread.join();
  check_same(own, expected);
  check_same(beside, expected);
}

TEST_CASE("a run that is cancelled half way leaves none of its tokens in the sequence") {
  std::atomic<bool> is_cancelled = false;
  Graph graph;
  const NodeId x = graph.input(16);
  graph.watch({[&](int64_t /*expert*/, std::span<const float> /*row*/) { is_cancelled = true; }},
              x);
  graph.attention({16}, x, x, x);
  const auto program = cpu::make_backend({.threads = 2})->compile(graph, {8, 1, 16});
  const Floats rows = gaussian(8 * 16, 1);
  program->run({.count = 8, .rows = rows});
  is_cancelled = false;
  const CancelScope scope(&is_cancelled);
  CHECK_THROWS_AS(program->run({.count = 8, .position = 5, .rows = rows}), Cancelled);
  CHECK(program->state().extent(0).length == 5);
}

TEST_CASE("several sequences without positions are refused, since they could only be guessed") {
  const std::vector<int32_t> sequences = {0, 1};
  const Floats text = gaussian(2 * Model::kWidth, 1);
  check_refused("positions too", [&] {
    Model(0).compile({2, 1, 8, 2})->run({.count = 2, .rows = text, .sequences = sequences});
  });
}

TEST_CASE("a soft cap that no score nears changes nothing") {
  const Floats rows = gaussian(4 * 16, 1);
  const auto attended = [&](float cap) {
    Graph graph;
    const NodeId x = graph.input(16);
    graph.attention({.head_size = 16, .soft_cap = cap}, x, x, x);
    return kept(subject().compile(graph, {4, 1, 4})->run({.count = 4, .rows = rows}));
  };
  CHECK(relative_difference(attended(std::numeric_limits<float>::max()), attended(0)) < 1e-3);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
