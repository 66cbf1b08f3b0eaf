// Matrices and stacks through the C API, on the CPU.
#include <tileq.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <thread>

#include "api/cpu_product.h"
#include "backends/cpu/backend.h"
#include "tests/api/held.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("api");

// The workspace is as small as allowed, at an odd address, and full of rubbish.
void multiply_on_own_threads(tileq_product product, const tileq_choices* choices = nullptr) {
  require_ok(tileq_workspace_bytes(product.matrix, product.tokens * (choices ? choices->used : 1),
                                   product.threads, &product.workspace_bytes));
  std::vector<uint8_t> workspace(product.workspace_bytes + 1, 0xA5);
  product.workspace = &workspace[1];
  std::atomic<int32_t> arrived = 0;  // MinGW's std::barrier can miss its wake-up.
  std::vector<std::jthread> threads;
  for (int32_t i = 0; i < product.threads; ++i) {
    threads.emplace_back([&, i] {
      CHECK((choices ? tileq_step_quantize_experts(&product, choices, i)
                     : tileq_step_quantize(&product, i)) == TILEQ_OK);
      for (++arrived; arrived < product.threads;) std::this_thread::yield();
      CHECK((choices ? tileq_step_multiply_experts(&product, choices, i)
                     : tileq_step_multiply(&product, i)) == TILEQ_OK);
    });
  }
}

TEST_CASE("a product has a graph's bits: on our threads or the caller's, repacked or borrowed") {
  for (const Tensor& tensor : some_matrices()) {
    const Held held(tensor);
    for (const uint32_t flags : {0, +TILEQ_BORROW, +TILEQ_EXACT}) {
      const auto matrix = held.matrix(flags);
      for (const int32_t tokens : {1, 9, 140}) {
        const std::vector<float> x = gaussian(tokens * tensor.columns(), tokens);
        const auto expected =
            held.product(*cpu::make_backend({.precision = api::Flags(flags).precision}), x);
        std::vector<float> out(expected.size());
        tileq_product product{matrix.get(), tokens, x.data(), out.data(), 0, nullptr, 0};
        require_ok(tileq_multiply(&product));
        CHECK((out == expected));
        std::ranges::fill(out, 0);
        product.threads = 1 + tokens % 7;
        multiply_on_own_threads(product);
        CHECK((out == expected));
      }
    }
  }
}

TEST_CASE("a sensitive matrix has the bits of a graph's") {
  const Held held(gaussian_matrix(format_named("Q6_K"), 70, 512, 1));
  const std::vector<float> x = gaussian(int64_t{140} * 512, 1);
  const auto backend = cpu::make_backend({});
  const std::vector<float> expected = held.product(*backend, x, true);
  std::vector<float> out(expected.size());
  const auto matrix = held.matrix(TILEQ_SENSITIVE);
  const tileq_product product{matrix.get(), 140, x.data(), out.data(), 0, nullptr, 0};
  require_ok(tileq_multiply(&product));
  CHECK((out == expected));
}

// Each expert's tokens, as a product of their own with that expert's rows.
std::vector<float> expert_by_expert(const Held& all, int64_t experts,
                                    const api::Multiplication& job) {
  const int64_t columns = all.tensor.columns();
  tileq_tensor view = all.view;
  const int64_t rows = view.shape[1] /= experts;
  view.bytes /= experts;
  std::vector<float> result(job.out_rows() * rows);
  for (int64_t expert = 0; expert < experts; ++expert) {
    std::vector<int64_t> uses;
    std::vector<float> x;
    for (int64_t use = 0; use < job.out_rows(); ++use) {
      if (job.expert_of(use) != expert) continue;
      uses.push_back(use);
      const float* row =
          job.x + (job.choices->x_for_each ? use : use / job.choices->used) * columns;
      x.insert(x.end(), row, row + columns);
    }
    if (uses.empty()) continue;
    view.data = &all.bytes[expert * view.bytes];
    tileq_matrix* matrix = nullptr;
    require_ok(tileq_matrix_create(&view, 0, 1, &matrix));
    std::vector<float> out(uses.size() * rows);
    const tileq_product product{matrix, std::ssize(uses), x.data(), out.data(), 1, nullptr, 0};
    require_ok(tileq_multiply(&product));
    tileq_matrix_free(matrix);
    for (size_t i = 0; i < uses.size(); ++i)
      std::copy_n(&out[i * rows], rows, &result[uses[i] * rows]);
  }
  return result;
}

TEST_CASE("a stack's product is that of each expert with its tokens") {
  constexpr int64_t kExperts = 5;
  std::mt19937 random(1);
  for (const Tensor& tensor : some_matrices()) {
    if (tensor.rows() % kExperts != 0) continue;
    const Held held(tensor);
    const auto stack = held.stack(kExperts, 0);
    for (const int32_t tokens : {1, 9, 300}) {
      std::vector<int32_t> experts(size_t{4} * tokens);
      for (int32_t& expert : experts) expert = static_cast<int32_t>(random() % (kExperts + 1)) - 1;
      const std::vector<float> x = gaussian(int64_t{3} * tokens * tensor.columns(), tokens);
      for (const int32_t x_for_each : {0, 1}) {
        const tileq_choices choices{experts.data(), 3, 4, x_for_each};
        std::vector<float> out(int64_t{3} * tokens * tensor.rows() / kExperts, 1);
        tileq_product product{stack.get(), tokens, x.data(), out.data(), 0, nullptr, 0};
        const std::vector<float> expected = expert_by_expert(held, kExperts, {product, &choices});
        require_ok(tileq_multiply_experts(&product, &choices));
        CHECK((out == expected));
        std::ranges::fill(out, 1);
        product.threads = 1 + tokens % 7;
        multiply_on_own_threads(product, &choices);
        CHECK((out == expected));
      }
    }
  }
}

TEST_CASE("a stack refuses choices that it cannot follow") {
  const Held held(gaussian_matrix(format_named("Q8_0"), 8, 32, 1));
  const auto stack = held.stack(4, 0);
  const auto matrix = held.matrix(0);
  const std::vector<float> x(32);
  std::vector<float> out(8);
  const std::vector<int32_t> experts{3, 4, -2};
  tileq_product product{stack.get(), 1, x.data(), out.data(), 1, nullptr, 0};
  const auto status_of = [&](tileq_choices choices) {
    return tileq_multiply_experts(&product, &choices);
  };
  check_status(status_of({experts.data(), 2, 2, 0}), "expert 4 is not one of 4");
  check_status(status_of({&experts[2], 1, 1, 0}), "expert -2 is not one of 4");
  check_status(status_of({experts.data(), 2, 1, 0}), "2 experts at a stride of 1");
  check_status(status_of({experts.data(), 0, 1, 0}), "0 experts");
  check_status(tileq_multiply(&product), "needs choices");
  product.matrix = matrix.get();
  check_status(status_of({experts.data(), 1, 1, 0}), "no stack");
}

TEST_CASE("every plain type's bytes can be read back from its panels") {
  for (const Format& format : all_formats()) {
    CAPTURE(format.name);
    const Held held(gaussian_matrix(format, 144, format.block_weights > 32 ? 512 : 288, 1));
    const auto stack = held.stack(2, 0);
    std::vector<uint8_t> bytes(held.tensor.row_bytes() * 141, 0xA5);
    const tileq_status status = tileq_matrix_read(stack.get(), 3, 141, 2, bytes.data());
    if (format.is_interleaved()) {
      check_status(status, "cannot be read back");
      continue;
    }
    require_ok(status);
    CHECK((bytes == held.tensor.read(3, 141)));
    check_status(tileq_matrix_read(stack.get(), 4, 141, 1, bytes.data()), "no 141 rows from row 4");
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
