// Small enough to run under ThreadSanitizer.
#include <algorithm>
#include <deque>

#include "backends/cpu/backend.h"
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

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
