#include <random>

#include "backends/cpu/backend.h"
#include "ggml/memory_plan.h"
#include "ggml/split_backend.h"
#include "models/random_weights.h"
#include "tests/support.h"
#ifdef TILEQ_HAS_MODELS
#include "models/context.h"
#include "models/model_graph.h"
#include "models/random_model.h"
#include "tools/bench/model_bench.h"
#endif

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("graph");

TEST_CASE("nodes that are alive together never share memory") {
  const Limits limits{.batch = 7, .outputs = 7, .context = 7};
  for (uint32_t seed = 0; seed < 50; ++seed) {
    std::mt19937 engine(seed);
    Graph graph;
    graph.input(500);
    for (NodeId id = 1; id < 40; ++id) {
      const auto source = static_cast<NodeId>(engine() % id);
      if (engine() % 3 == 0) {
        graph.gelu(source);
      } else {
        graph.columns({0, static_cast<int64_t>(1 + engine() % graph.width(source))}, source);
      }
    }
    const MemoryPlan plan = plan_memory(graph, limits);
    const auto end_of = [&](NodeId id) {
      return plan.offsets[id] + graph.width(id) * limits.batch * 4;
    };
    for (NodeId reader = 1; reader < 40; ++reader) {
      const NodeId source = graph.node(reader).inputs[0];
      REQUIRE(end_of(reader) <= plan.bytes);
      for (NodeId between = source + 1; between <= reader; ++between) {
        REQUIRE(
            (end_of(between) <= plan.offsets[source] || end_of(source) <= plan.offsets[between]));
      }
    }
  }
}

#ifdef TILEQ_HAS_MODELS
TEST_CASE("a model's buffers do not grow with its depth") {
  const auto bytes_for = [](int64_t layers) {
    Hyperparameters shape = Hyperparameters::read(small_llama().metadata);
    shape.layers = layers;
    return plan_memory(build_model_graph(random_model(shape, 300)), {64, 1, 64}).bytes;
  };
  CHECK(bytes_for(40) == bytes_for(4));
}
#endif

TEST_CASE("shapes that disagree are refused as the graph is built") {
  const Tensor matrix = gaussian_tensor("m", 8, 4, 1);
  const Tensor vector = gaussian_tensor("v", 5, 1, 1);
  Graph graph;
  const NodeId eight = graph.input(8);
  const NodeId four = graph.matmul({&matrix}, eight);
  check_refused("tensor m has rows of 8, but its input has 4",
                [&] { graph.matmul({&matrix}, four); });
  check_refused("tensor v is 5 x 1, but must be a vector of 4", [&] {
    graph.matmul({&matrix, &vector}, eight);
  });
  check_refused("must be a vector of 8", [&] { graph.norm({&vector}, eight); });
  check_refused("widths 8 and 4", [&] { graph.add(eight, four); });
  check_refused("whole heads", [&] { graph.rope({}, eight, graph.angles({1, 1, 1})); });
  check_refused("within a head of 4", [&] {
    graph.rope({false, 4}, eight, graph.angles({1, 1, 1}));
  });
  check_refused("the window is -1", [&] { graph.attention({4, -1}, four, four, four); });
  check_refused("cannot share", [&] { graph.attention({4}, four, eight, eight); });
  check_refused("do not lie", [&] { graph.columns({6, 3}, eight); });
  check_refused("cannot mix", [&] { graph.add(four, graph.output_rows(four)); });
}

TEST_CASE("batches beyond the limits are refused") {
  const Tensor table = gaussian_tensor("table", 8, 10, 1);
  Graph graph;
  graph.add(graph.embed({&table}), graph.embed({&table, true}));
  check_refused("only 10 positions", [&] { BatchCheck check(graph, {2, 1, 11}); });
  BatchCheck check(graph, {2, 1, 10});
  const std::vector<int32_t> good = {0, 9};
  const std::vector<int32_t> bad = {0, 10};
  check_refused("accepted", [&] { check({2, 8, 1, good}); });
  check_refused("do not fit", [&] { check({2, 9, 1, good}); });
  check_refused("1 to 2 tokens", [&] { check({3, 0, 1, good}); });
  check_refused("up to 1 outputs", [&] { check({2, 0, 2, good}); });
  check_refused("token 10 is outside", [&] { check({2, 0, 1, bad}); });
}

#ifdef TILEQ_HAS_MODELS
TEST_CASE("a model split between two backends gives the same bits") {
  const ModelData data = small_llama();
  const auto split_after = [](int64_t layers) {
    return split_backend(cpu::make_backend({}), layers, cpu::make_backend({}));
  };
  CHECK(logits_of(data, *split_after(1), some_tokens(), 5, 32) ==
        logits_of(data, *cpu::make_backend({}), some_tokens(), 5, 32));
  check_refused("2 layers cannot be split after 2",
                [&] { logits_of(data, *split_after(2), some_tokens(), 5, 32); });
}
#endif

TEST_CASE("a graph is not split where a layer reads more than its input") {
  Graph graph;
  const NodeId early = graph.input(4);
  const NodeId late = graph.gelu(early);
  graph.begin_layer(late);
  graph.add(early, late);
  check_refused("reads more than its input", [&] { graph.split_before(0); });
}

// Each layer reads some of the earlier layers' nodes, and leaves one of its own for later ones.
Graph randomly_carrying(uint32_t seed) {
  std::mt19937 engine(seed);
  Graph graph;
  NodeId x = graph.input(4);
  std::vector<NodeId> left = {x};
  graph.carry(x);
  for (int layer = 0; layer < 5; ++layer) {
    graph.begin_layer(x);
    for (const NodeId earlier : left) {
      if (engine() % 2 == 0)
        x = graph.add(x, graph.columns({0, 4}, graph.concat(graph.gelu(earlier), x)));
    }
    x = graph.add(x, graph.scale(0.5F, x));
    left.push_back(engine() % 4 == 0 ? x : graph.columns({1, 1 + layer % 3}, x));
    graph.carry(left.back());
  }
  graph.end_layers(x);
  graph.gelu(x);
  return graph;
}

TEST_CASE("carried nodes cross any split, and a first part can be split again") {
  const std::vector<float> rows = gaussian(12, 1);
  const auto result = [&](const Graph& graph, const Backend& backend) {
    const auto program = backend.compile(graph, {3, 3, 3});
    const auto values = program->run({.count = 3, .rows = rows});
    return std::vector(values.begin(), values.end());
  };
  const auto one = [] { return cpu::make_backend({.threads = 1}); };
  for (uint32_t seed = 0; seed < 20; ++seed) {
    const Graph graph = randomly_carrying(seed);
    for (int64_t layers = 1; layers < 5; ++layers) {
      CHECK(result(graph, *split_backend(one(), layers, one())) == result(graph, *one()));
      if (layers == 4) continue;
      CHECK(result(graph, *split_backend(split_backend(one(), layers, one()), 4, one())) ==
            result(graph, *one()));
    }
  }
}

#ifdef TILEQ_HAS_MODELS
TEST_CASE("a context packs several sequences into batches, and gives each its own logits") {
  const ModelData data = small_llama();
  const auto backend = split_backend(cpu::make_backend({.threads = 1}), 1, cpu::make_backend({}));
  const std::vector<int32_t> tokens = some_tokens();
  const std::span all(tokens);
  const std::vector<SequenceTokens> sequences = {
      {2, 0, all.first(21), 3}, {0, 0, all.last(1), 1}, {1, 0, all.subspan(5, 9), 2}};
  std::vector<float> expected;
  for (const SequenceTokens& each : sequences) {
    std::ranges::copy(logits_of(data, *backend, each.tokens, each.outputs, 8),
                      std::back_inserter(expected));
  }
  const Context first(data, *backend, {1, 1, 32});
  check_refused("loaded for one of 32", [&] { const Context longer(first, {1, 1, 33}); });
  Context model(first, {16, 2, 21, 3});
  std::vector<float> logits;
  model.evaluate(sequences, [&](int64_t index, std::span<const float> rows) {
    CHECK(index * model.vocabulary() == std::ssize(logits));
    logits.insert(logits.end(), rows.begin(), rows.end());
  });
  CHECK(logits == expected);
}

TEST_CASE("a speed test runs all its sequences, and returns to a depth that a window has left") {
  const Tensor table = gaussian_tensor("table", 8, 10, 1);
  Graph graph;
  const NodeId x = graph.embed({&table});
  graph.output_rows(graph.attention({8, 4}, x, x, x));
  const SpeedTest test{.prompt = 70, .generated = 5, .depth = 9, .sequences = 3};
  Context model(graph, *cpu::make_backend({.threads = 1}), {8, 3, test.context(), 3});
  CHECK(time_test(model, test, 2).seconds.size() == 2);
  CHECK(model.state().extent(2).length == test.context());
  CHECK(test.name() == "pp70+tg5 @ d9 x 3");
}
#endif

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
