#include "ggml/fusion.h"

#include <algorithm>

#include "backends/cpu/backend.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("panel");

int64_t fused_matmuls(const Graph& graph) {
  return std::ranges::count_if(fuse(graph, {true, true, true}),
                               [](const Node& node) { return node.finish.has_value(); });
}

struct Layer {
  static constexpr int64_t kColumns = 256;

  Layer(const char* type, int64_t rows)
      : first(random_bits(format_named(type), kColumns, rows, 1)),
        second(random_bits(format_named(type), kColumns, rows, 2)),
        bias(tensor_in_memory("bias", {rows}, gaussian(rows, 3))) {}

  // A second reader keeps a matmul from being fused.
  Graph graph(Function finish, bool fusable) const {
    Graph graph;
    const NodeId x = graph.input(kColumns);
    const NodeId a = graph.matmul({&first, &bias}, x);
    const NodeId b = graph.matmul({&second, finish == Function::kAdd ? &bias : nullptr}, x);
    for (const NodeId id : {a, b}) {
      if (!fusable) graph.add(id, id);
    }
    if (finish == Function::kAdd) graph.add(a, b);
    if (finish == Function::kGelu) graph.gelu(a);
    if (finish == Function::kSwiglu) graph.swiglu(b, a);
    if (finish == Function::kGeglu) graph.multiply(b, graph.gelu(a));
    if (finish == Function::kSoftCap) graph.soft_cap(3, a);
    return graph;
  }

  Tensor first;
  Tensor second;
  Tensor bias;
};

TEST_CASE("fusing a matmul with its reader changes no bit") {
  for (const auto& [type, rows, tokens] : {std::tuple{"IQ4_K", 70, 1},
                                           {"IQ4_K", 1091, 140},
                                           {"Q4_0", 451, 515},
                                           {"Q4_K", 5, 100},
                                           {"F16", 130, 7}}) {
    const Layer layer(type, rows);
    const auto x = gaussian(Layer::kColumns * tokens, 4);
    for (const Function finish : {Function::kAdd, Function::kGelu, Function::kSwiglu,
                                  Function::kGeglu, Function::kSoftCap}) {
      const Graph together = layer.graph(finish, true);
      const Graph apart = layer.graph(finish, false);
      REQUIRE(fused_matmuls(together) == 1);
      REQUIRE(fused_matmuls(apart) == 0);
      const auto fused = cpu::make_backend({.threads = 3})->compile(together, {tokens, 1, tokens});
      const auto plain = cpu::make_backend({.threads = 1})->compile(apart, {tokens, 1, tokens});
      const Batch batch{.count = tokens, .rows = x};
      CHECK(std::ranges::equal(fused->run(batch), plain->run(batch)));
    }
  }
}

TEST_CASE("a gate is fused only with a matrix of its format, on its input") {
  const Layer layer("IQ4_K", 64);
  const Layer other("Q4_0", 64);
  Graph graph;
  const NodeId x = graph.input(Layer::kColumns);
  const auto gate = [&](const Tensor& up, NodeId input) {
    const NodeId first = graph.matmul({&layer.first}, x);
    graph.swiglu(first, graph.matmul({&up}, input));
  };
  gate(other.second, x);
  gate(layer.second, graph.gelu(x));
  CHECK(fused_matmuls(graph) == 0);
}

TEST_CASE("a backend gets only the fused steps that it declares") {
  const Layer layer("IQ4_K", 64);
  const Graph graph = layer.graph(Function::kGeglu, true);
  CHECK(fuse(graph, {}).size() == 5);
  CHECK(fuse(graph, {.gated_gelu = true}).size() == 4);
  CHECK(fuse(graph, {.gated_gelu = true, .gated_matmuls = true}).size() == 2);
}

TEST_CASE("a node that is both the input and the angles of a fused RoPE is kept") {
  Graph graph;
  const NodeId both = graph.columns({1, 8}, graph.input(9));
  const NodeId x = graph.rope({}, both, both);
  graph.attention({8}, x, x, x);
  const std::vector<Node> nodes = fuse(graph, {.preludes = true});
  REQUIRE(nodes.size() == 3);
  CHECK(nodes.back().inputs == std::vector<NodeId>{1, 1, 1, 1});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
