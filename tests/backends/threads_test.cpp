// Small enough to run under ThreadSanitizer.
#include <algorithm>
#include <deque>

#include <omp.h>

#include "backends/cpu/backend.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/work_queue.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("threads");

// A layer with every kind of step that threads share.
struct Layer {
  static constexpr int64_t kWidth = 64;

  explicit Layer(bool fusable) {
    const NodeId x = graph.input(kWidth);
    const NodeId normed = graph.norm({weights("F32", 1), nullptr, 1e-5F}, x);
    const NodeId keys = graph.rope({}, graph.matmul({weights("Q4_0", kWidth)}, normed),
                                   graph.angles(gaussian(8, 1)));
    const NodeId attended = graph.attention({16}, normed, keys, x);
    const NodeId sum = graph.add(x, graph.matmul({weights("Q8_0", kWidth)}, attended));
    const NodeId route = graph.route({2}, graph.matmul({weights("F32", 5)}, sum));
    const NodeId gate = graph.experts({weights("IQ4_NL", kWidth, 5)}, sum, route);
    if (!fusable) graph.add(gate, gate);
    const NodeId hidden =
        graph.swiglu(gate, graph.experts({weights("IQ4_NL", kWidth, 5)}, sum, route));
    graph.blend(graph.experts({weights("F16", 7, 5)}, hidden, route), route);
  }

  const Tensor* weights(const char* type, int64_t rows, int64_t experts = 1) {
    Tensor& tensor = tensors.emplace_back(
        random_bits(format_named(type), kWidth, rows * experts, tensors.size()));
    tensor.shape = {kWidth, rows, experts};
    return &tensor;
  }

  std::deque<Tensor> tensors;
  Graph graph;
};

TEST_CASE("twice as many threads as cores give one thread's bits, twenty times over") {
  constexpr int64_t kMostTokens = 130;
  const Limits limits{kMostTokens, 1, kMostTokens};
  const auto alone = cpu::make_backend({.threads = 1})->compile(Layer(false).graph, limits);
  const auto crowded =
      cpu::make_backend({.threads = 2 * default_threads()})->compile(Layer(true).graph, limits);
  for (int run = 0; run < 20; ++run) {
    const int64_t tokens = run == 0 ? kMostTokens : run;
    const std::vector<float> x = gaussian(tokens * Layer::kWidth, run);
    const Batch batch{.count = tokens, .rows = x};
    CHECK(std::ranges::equal(crowded->run(batch), alone->run(batch)));
  }
}

// It notes what it is asked to bind.
struct NotedNodes final : cpu::NumaNodes {
  struct Range {
    const uint8_t* start;
    int64_t bytes;
    int node;
  };

  int count() const override { return 3; }
  int cores() const override { return 64; }
  void release_thread() const override { ++releases; }
  void bind_thread(int node) const override { thread_nodes.at(omp_get_thread_num()) = node; }
  void bind_memory(void* start, int64_t bytes, int node) const override {
    ranges.push_back({static_cast<uint8_t*>(start), bytes, node});
  }

  mutable std::array<int, 64> thread_nodes{};
  mutable int releases = 0;
  mutable std::vector<Range> ranges;
};

TEST_CASE("64 threads on three nodes give those bits too") {
  const auto nodes = std::make_shared<NotedNodes>();
  const Limits limits{40, 1, 40};
  const auto alone = cpu::make_backend({.threads = 1})->compile(Layer(false).graph, limits);
  const auto many =
      cpu::make_backend({.threads = 64, .numa = nodes})->compile(Layer(true).graph, limits);
  for (const int64_t tokens : {1, 3, 40}) {
    const std::vector<float> x = gaussian(tokens * Layer::kWidth, tokens);
    const Batch batch{.count = tokens, .rows = x};
    CHECK(std::ranges::equal(many->run(batch), alone->run(batch)));
  }
  CHECK(nodes->releases == 3);
  CHECK(std::ranges::is_sorted(nodes->thread_nodes));
  for (int node = 0; node < 3; ++node) CHECK(std::ranges::count(nodes->thread_nodes, node) >= 21);
}

void check_within(const cpu::Block& block, int64_t row_bytes, const NotedNodes::Range& range) {
  CHECK(block.bytes >= range.start);
  CHECK(block.row_panel(cpu::kBlockRows - 1) + cpu::kPanelRows * row_bytes <=
        range.start + range.bytes);
}

TEST_CASE("each block of each expert lies on the node of the thread that is dealt it") {
  constexpr int64_t kBlocks = 11;
  constexpr int64_t kExperts = 3;
  Tensor stack = random_bits(format_named("Q4_0"), 64, kExperts * kBlocks * cpu::kBlockRows, 1);
  stack.shape = {64, kBlocks * cpu::kBlockRows, kExperts};
  for (const int threads : {2, 7, 64}) {
    const auto nodes = std::make_shared<NotedNodes>();
    const cpu::Options options{.threads = threads, .numa = nodes};
    const cpu::Matrix matrix(stack, options);
    for (int thread = 0; thread < threads; ++thread) {
      // With the others' ranges used up, it takes only its own.
      std::vector<cpu::Counter> cursors(threads);
      for (int other = 0; other < threads; ++other)
        cursors[other].value = other == thread ? 0 : kBlocks;
      cpu::WorkQueue{cursors.data(), thread, threads}.take(kBlocks, [&](int64_t block) {
        const NotedNodes::Range& range = nodes->ranges.at(options.shares().node_of(thread));
        CHECK(reinterpret_cast<uintptr_t>(range.start) % 4096 == 0);
        for (int64_t expert = 0; expert < kExperts; ++expert)
          check_within(matrix.block(expert * kBlocks + block), stack.row_bytes(), range);
      });
    }
    std::vector<float> row(64);
    for (int64_t r = 0; r < stack.rows(); r += 61) {
      matrix.decode_row(r, row);
      CHECK(row == stack.decode(r, 1));
    }
  }
}

TEST_CASE("padding a node's streams keeps them out of the next node's memory") {
  // Streams of whole pages are padded. Some of these fill their parts exactly without that.
  for (const int64_t blocks : {24, 25, 26, 48}) {
    const Tensor tensor = random_bits(format_named("F16"), 1024, blocks * cpu::kBlockRows, 1);
    const auto nodes = std::make_shared<NotedNodes>();
    const cpu::Options options{.threads = 3, .numa = nodes};
    const cpu::Matrix matrix(tensor, options);
    CHECK(matrix.block(0).stride % 4096 != 0);
    for (int64_t block = 0; block < blocks; ++block) {
      const auto& range = nodes->ranges.at(options.shares().node_of_block(block, blocks));
      check_within(matrix.block(block), tensor.row_bytes(), range);
    }
  }
}

TEST_CASE("a mixture with several blocks for each node gives one thread's bits") {
  Tensor stack = random_bits(format_named("Q4_0"), 64, int64_t{4} * 300, 1);
  stack.shape = {64, 300, 4};
  Graph graph;
  const NodeId x = graph.input(64);
  graph.experts({&stack}, x, graph.route({2}, graph.columns({0, 4}, x)));
  for (const int64_t tokens : {1, 30}) {
    const std::vector<float> rows = gaussian(tokens * 64, 2);
    const auto results = [&](const cpu::Options& options) {
      const auto program = cpu::make_backend(options)->compile(graph, {tokens, 1, tokens});
      const auto own = program->run({.count = tokens, .rows = rows});
      return std::vector(own.begin(), own.end());
    };
    for (const int threads : {2, 5, 64})
      CHECK(results({.threads = threads, .numa = std::make_shared<NotedNodes>()}) ==
            results({.threads = 1}));
  }
}

// For one token, in a layer of Llama's or of Qwen3-MoE's shape.
int64_t barriers_in_a_layer(bool has_experts) {
  constexpr int64_t kWidth = 256;
  std::deque<Tensor> tensors;
  const auto weights = [&](const char* type, int64_t rows, int64_t experts = 1) {
    Tensor& tensor =
        tensors.emplace_back(random_bits(format_named(type), kWidth, rows * experts, 1));
    tensor.shape = {kWidth, rows, experts};
    return &tensor;
  };
  const auto barriers = [&](int layers) {
    Graph graph;
    NodeId x = graph.input(kWidth);
    const NodeId angles = graph.angles(gaussian(32, 1));
    const auto product = [&](NodeId of) { return graph.matmul({weights("IQ4_K", kWidth)}, of); };
    const auto normed = [&] { return graph.norm({weights("F32", 1), nullptr, 1e-5F}, x); };
    for (int layer = 0; layer < layers; ++layer) {
      NodeId in = normed();
      const std::array heads = {product(in), product(in), product(in)};
      const NodeId queries = graph.rope({}, heads[0], angles);
      x = graph.add(
          x, product(graph.attention({64}, queries, graph.rope({}, heads[1], angles), heads[2])));
      in = normed();
      const NodeId route =
          has_experts ? graph.route({2}, graph.matmul({weights("F32", 4)}, in)) : -1;
      const auto feed = [&](NodeId of) {
        return has_experts ? graph.experts({weights("IQ4_K", kWidth, 4)}, of, route) : product(of);
      };
      const NodeId gate = feed(in);
      const NodeId down = feed(graph.swiglu(gate, feed(in)));
      x = graph.add(x, has_experts ? graph.blend(down, route) : down);
    }
    const Executor* executor = nullptr;
    Program program(graph, {}, [&] {
      auto own = cpu::make_backend({.threads = 2})->load(graph, {});
      executor = own.get();
      return own;
    });
    program.run({.count = 1, .rows = gaussian(kWidth, 2)});
    return cpu::barriers_of(*executor);
  };
  return barriers(2) - barriers(1);
}

TEST_CASE("a token takes 10 barriers in a dense layer, and 12 in one with experts") {
  CHECK(barriers_in_a_layer(false) == 10);
  CHECK(barriers_in_a_layer(true) == 12);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
