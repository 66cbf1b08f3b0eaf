// The CUDA backend's fused steps, and the launches that they save.
#include <random>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/model_graph.h"
#include "pipeline/quantize/quantize.h"
#include "tests/backends/subject.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("device");

// Graphs of seeded choices, with seeded weights.
class Dice {
 public:
  explicit Dice(uint32_t seed) : engine_(seed) {}

  int64_t below(int64_t count) { return static_cast<int64_t>(engine_() % count); }
  bool flip() { return below(2) == 0; }

  const Tensor* vector(int64_t length, int64_t rows = 1) {
    return graph.hold(
        tensor_in_memory("vector", {length, rows}, gaussian(length * rows, engine_())));
  }
  const Tensor* maybe_vector(int64_t length, int64_t rows = 1) {
    return flip() ? vector(length, rows) : nullptr;
  }
  const Tensor* matrix(const Format& format, int64_t columns, int64_t rows, int64_t count = 1) {
    Tensor stack = encoded(
        format, columns,
        gaussian(columns * rows * count, engine_(), 1 / std::sqrt(static_cast<float>(columns))));
    stack.shape = {columns, rows, count};
    return graph.hold(std::move(stack));
  }
  const Format& format() {
    constexpr std::array kNames = {"Q4_0", "IQ4_KS", "IQ6_K", "Q5_K", "F32", "BF16"};
    return format_named(kNames.at(below(kNames.size())));
  }

  NodeId maybe_norm(NodeId x, int64_t length) {
    return flip() ? x : graph.norm({vector(length), maybe_vector(length), 0.01F, flip()}, x);
  }
  op::Map gate() {
    return {std::array{Function::kSwiglu, Function::kGeglu, Function::kClampedSwiglu}.at(below(3)),
            1.5F};
  }

  Graph graph;

 private:
  std::mt19937 engine_;
};

// Runs batches of those sizes one after another, and returns the launches of the last.
int64_t check_against_the_cpu(const Graph& graph, const std::vector<int64_t>& counts,
                              double limit) {
  const Limits limits{std::ranges::max(counts), 1, 256};
  const auto expected = cpu::make_backend({.precision = Precision::kExact})->compile(graph, limits);
  const auto actual = subject().compile(graph, limits);
  int64_t position = 0;
  int64_t earlier = 0;
  for (const int64_t tokens : counts) {
    CAPTURE(tokens);
    const auto x = gaussian(tokens * graph.width(0), position);
    const Batch batch{
        .count = tokens, .position = std::exchange(position, position + tokens), .rows = x};
    earlier = actual->launches();
    CHECK(relative_difference(actual->run(batch), expected->run(batch)) < limit);
  }
  return actual->launches() - earlier;
}

// A gate multiplies two products, each of which is up to 1.2% off, and its slope can exceed 1.
constexpr double kGatedLimit = 0.03;

TEST_CASE("columns, a norm, sibling products and a gate are one launch for a token") {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Graph& graph = dice.graph;
    const int64_t rows = 60 + dice.below(60);
    const NodeId x = dice.maybe_norm(graph.columns({dice.below(5), 256}, graph.input(261)), 256);
    const auto product = [&](const Format& format) {
      return graph.matmul({dice.matrix(format, 256, rows), dice.maybe_vector(rows)}, x);
    };
    const NodeId other = product(dice.format());
    const Format& format = dice.format();
    const NodeId up = product(format);
    graph.multiply(graph.map(dice.gate(), product(format), up), other);
    CHECK(check_against_the_cpu(graph, {70, 9, 2, 1}, kGatedLimit) == 2);
  }
}

TEST_CASE("a product, a norm or a blend takes in the two sums after it") {
  for (uint32_t seed = 0; seed < 9; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Graph& graph = dice.graph;
    const NodeId x = graph.input(256);
    const NodeId half = graph.scale(0.5F, x);
    NodeId term = 0;
    if (seed % 3 == 0)
      term = graph.matmul({dice.matrix(dice.format(), 256, 256), dice.maybe_vector(256)}, x);
    if (seed % 3 == 1)
      term = graph.norm({dice.vector(64), dice.maybe_vector(64), 0.01F, dice.flip()}, x);
    if (seed % 3 == 2) term = graph.blend(x, graph.route({1}, graph.columns({7, 5}, x)));
    if (seed % 2 == 0) {
      graph.add(half, graph.add(term, x));
    } else {
      graph.add(graph.add(half, x), term);
    }
    CHECK(check_against_the_cpu(graph, {70, 9, 1}, 0.012) == (seed % 3 == 2 ? 3 : 2));
  }
}

TEST_CASE("a router's product routes, a shared expert's blends, and a norm applies its gate") {
  for (uint32_t seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Graph& graph = dice.graph;
    const NodeId x = graph.input(256);
    // With exact scores, a token that rounding would send elsewhere is too rare to meet.
    const NodeId scores = graph.matmul({dice.matrix(format_named("F32"), 256, 8)}, x);
    const NodeId route = graph.route({2, {.groups = dice.flip() ? 1 : 2}}, scores);
    const NodeId routed =
        graph.blend(graph.experts({dice.matrix(dice.format(), 256, 256, 8)}, x, route), route);
    const NodeId normed = graph.norm({dice.vector(64), nullptr, 0.01F}, x);
    const NodeId shared =
        graph.matmul({dice.matrix(dice.format(), 256, 256)}, graph.map(dice.gate(), x, normed));
    const NodeId sum = graph.add(x, graph.add(routed, shared));
    graph.gate_rows({dice.matrix(format_named("F32"), 256, 1)}, dice.maybe_norm(x, 256), sum);
    CHECK(check_against_the_cpu(graph, {9, 2, 1}, 0.012) == 5);
  }
}

TEST_CASE("experts take in their norm, their biases and their gate") {
  for (uint32_t seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Graph& graph = dice.graph;
    const int64_t rows = 40 + dice.below(30);
    const NodeId input = graph.input(dice.flip() ? 256 : 512);
    const NodeId route = graph.route({2}, graph.columns({3, 5}, input));
    const NodeId x = dice.maybe_norm(input, 256);
    const Format& format = dice.format();
    const auto product = [&](int64_t count) {
      return graph.experts({dice.matrix(format, 256, count, 5), dice.maybe_vector(count, 5)}, x,
                           route);
    };
    if (seed % 2 == 0) {
      const NodeId up = product(rows);
      graph.map(dice.gate(), product(rows), up);
    } else {
      const NodeId both = product(2 * rows);
      const NodeId up = graph.columns({rows, rows, 2 * rows}, both);
      graph.map(dice.gate(), graph.columns({0, rows, 2 * rows}, both), up);
    }
    CHECK(check_against_the_cpu(graph, {100, 9, 1}, kGatedLimit) == 2);
  }
}

TEST_CASE("attention takes in columns, norms and RoPE in either order, and stores and merges") {
  for (uint32_t seed = 0; seed < 10; ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    Graph& graph = dice.graph;
    const int64_t size = 2 * (8 + dice.below(seed < 8 ? 60 : 240));
    const NodeId x = graph.input(4 * size + 3);
    std::vector<float> frequencies = gaussian(size / 2 - dice.below(3), seed, 0.1F);
    const NodeId angles = graph.angles(std::move(frequencies), 0.5F);
    const auto head = [&](int64_t first, int64_t count) {
      const bool norms_first = dice.flip();
      NodeId own = graph.columns({first, count * size}, x);
      if (norms_first) own = dice.maybe_norm(own, size);
      own = graph.rope({dice.flip(), size}, own, angles);
      return norms_first ? own : dice.maybe_norm(own, size);
    };
    const NodeId queries = head(1, 2);
    const NodeId keys = head(2 * size + 2, 1);
    const NodeId values = dice.maybe_norm(graph.columns({3 * size + 3, size}, x), size);
    graph.attention({size, dice.flip() ? 0 : 40}, queries, keys, values);
    CHECK(check_against_the_cpu(graph, {1, 62, 1, 1, 30, 1}, 0.003) == 2);
  }
}

// For one token. A graph that ends a layer later takes so many more.
std::vector<int64_t> launches_by_layer(const ModelData& model) {
  const Graph whole = build_model_graph(model, 64);
  const std::vector<int32_t> token = {1};
  std::vector<int64_t> counts;
  int64_t before = 0;
  for (int64_t layers = 0; layers <= whole.layers(); ++layers) {
    const Graph part =
        (layers < whole.layers() ? whole.split_before(layers) : whole.split_before_head()).first;
    const auto program = subject().compile(part, {1, 1, 64});
    const int64_t waits = subject_device()->waits();
    program->run({.count = 1, .outputs = 1, .tokens = token});
    CHECK(subject_device()->waits() == waits + 1);  // For the result.
    // A whole token has these once, and the last norm is its output product's.
    int64_t own = program->launches() - (layers == whole.layers() ? 1 : 0);
    for (const Node& node : part.nodes())
      own -= std::holds_alternative<op::Angles>(node.op) ||
                     std::holds_alternative<op::OutputRows>(node.op)
                 ? 1
                 : 0;
    own -= std::ranges::any_of(
               part.nodes(),
               [](const Node& node) { return std::holds_alternative<op::EveryExpert>(node.op); })
               ? 1
               : 0;
    if (layers > 0) counts.push_back(own - before);
    before = own;
  }
  return counts;
}

TEST_CASE("decoding takes so many launches for each layer, and waits only for its result") {
  using Counts = std::vector<int64_t>;
  for (const auto& [name, expected] :
       std::map<std::string, Counts>{{"checkpoints/llama", {5, 5}},
                                     {"checkpoints/qwen3", {5, 5}},
                                     {"checkpoints/gpt2", {6, 6}},
                                     {"checkpoints/phi3", {5, 5}},
                                     {"checkpoints/gemma3", {7, 7, 7, 7, 7, 7}},
                                     {"checkpoints/qwen3-moe", {7, 7}},
                                     {"families/gpt-oss", {7, 7}},
                                     {"families/glm4-moe", {5, 7, 7}},
                                     {"families/minimax-m2", {9, 9}},
                                     {"families/qwen3.5", {7, 7, 7, 6}},
                                     {"families/qwen3-next", {11, 11, 11, 10}},
                                     {"families/deepseek-v3", {9, 11}}}) {
    const std::string& folder = name;
    CAPTURE(folder);
    CHECK(launches_by_layer(open_model(data_path(name), Need::kWeights)) == expected);
  }
  // The published models use one expert for each token. Each further one takes more.
  ModelData llama4 = open_model(data_path("families/llama4"), Need::kWeights);
  llama4.metadata.set("llama4.expert_used_count", Value::u32(1));
  CHECK(launches_by_layer(llama4) == Counts{5, 10, 5, 10});
  // This preset has another type for the values than for the queries and keys.
  const Quantization mixed(small_llama(), {preset_named("Q3_K_M")}, {.effort = 0});
  CHECK(mixed.result().tensor("blk.0.attn_v.weight").format !=
        mixed.result().tensor("blk.0.attn_q.weight").format);
  CHECK(launches_by_layer(mixed.result()) == Counts{5, 5});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
