#pragma once

#include <tileq.h>

#include <memory>

#include "api/boundary.h"
#include "ggml/backend.h"
#include "tests/api/status.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// A tensor's bytes, and a view of them.
struct Held {
  explicit Held(Tensor source) : tensor(std::move(source)), bytes(tensor.read(0, tensor.rows())) {
    view = api::view_of(tensor);
    view.data = bytes.data();
  }

  Owned<tileq_matrix> matrix(uint32_t flags) const {
    tileq_matrix* made = nullptr;
    require_ok(tileq_matrix_create(&view, flags, 1, &made));
    return {made, tileq_matrix_free};
  }

  // Its rows, as that many experts.
  Owned<tileq_matrix> stack(int64_t experts, uint32_t flags) const {
    tileq_tensor stacked = view;
    stacked.rank = 3;
    stacked.shape[1] /= experts;
    stacked.shape[2] = experts;
    tileq_matrix* made = nullptr;
    require_ok(tileq_stack_create(&stacked, flags, 1, &made));
    return {made, tileq_matrix_free};
  }

  std::vector<float> product(const Backend& backend, std::span<const float> x,
                             bool sensitive = false) const {
    Graph graph;
    graph.matmul({.matrix = &tensor, .sensitive = sensitive}, graph.input(tensor.columns()));
    const int64_t tokens = std::ssize(x) / tensor.columns();
    const auto program = backend.compile(graph, {tokens, 1, tokens});
    const auto result = program->run({.count = tokens, .rows = x});
    return {result.begin(), result.end()};
  }

  Tensor tensor;
  std::vector<uint8_t> bytes;
  tileq_tensor view{};
};

inline std::vector<Tensor> some_matrices() {
  return {gaussian_matrix(format_named("IQ4_K"), 200, 512, 1),
          gaussian_matrix(format_named("Q5_0_R4"), 20, 96, 1),
          gaussian_matrix(format_named("BF16"), 7, 50, 1),
          with_act_order(gaussian_matrix(format_named("GPTQ4_G48_Z"), 70, 200, 1))};
}

}  // namespace tileq::test
