// What the caller's threads and stacks may be like. MinGW needs help with both.
#include <tileq.h>

#include <set>
#include <thread>

#include "base/per_thread.h"
#include "tests/api/held.h"
#include "tests/api/status.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("api");

// Quantizes, multiplies and attends, all on this thread.
std::vector<float> run_vector_kernels(const char* type_name) {
  constexpr int64_t kSize = 256;
  constexpr int32_t kTokens = 40;
  const std::vector<float> x = gaussian(kSize * kSize, 1);
  const Held held(encoded(format_named(type_name), kSize, x));

  std::vector<float> out(kSize);
  const auto matrix = held.matrix(0);
  const tileq_product product{matrix.get(), 1, x.data(), out.data(), 1, nullptr, 0};
  require_ok(tileq_multiply(&product));

  tileq_graph* graph = nullptr;
  require_ok(tileq_graph_create(&graph));
  const tileq_node h =
      tileq_gelu(graph, tileq_matmul(graph, tileq_input(graph, kSize), &held.view, nullptr));
  tileq_attention(graph, h, h, h, 64, 0);
  tileq_program* program = nullptr;
  require_ok(tileq_program_create(graph, kTokens, kTokens, kTokens, 0, 1, &program));
  const tileq_batch batch{kTokens, 0, 0, nullptr, x.data()};
  const float* result = nullptr;
  int64_t count = 0;
  require_ok(tileq_program_run(program, &batch, &result, &count));
  out.insert(out.end(), result, result + count);
  tileq_program_free(program);
  tileq_graph_free(graph);
  return out;
}

[[gnu::noinline]] void call_further_down(size_t bytes, const std::function<void()>& work) {
  auto* gap = static_cast<volatile char*>(__builtin_alloca(bytes));
  work();
  *gap = 0;  // So that it lasts over the call.
}

TEST_CASE("the kernels give the same bits wherever the stack stands within a cache line") {
  for (const char* type : {"IQ4_K", "Q4_K", "IQ2_XS", "F16"}) {
    const std::vector<float> expected = run_vector_kernels(type);
    std::set<uintptr_t> places;
    for (const size_t bytes : {16, 32, 48, 64}) {
      call_further_down(bytes, [&] {
        places.insert(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) % 64);
        CHECK((run_vector_kernels(type) == expected));
      });
    }
#ifdef _WIN32  // Elsewhere the compiler, or a sanitizer, may align the gap itself.
    CHECK(places.size() == 4);
#endif
  }
}

TEST_CASE("what a thread keeps is its own, and is destroyed whole when it ends") {
  const auto shared = std::make_shared<int>();
  const auto kept = []() -> std::shared_ptr<int>& {
    thread_local auto& own = per_thread<std::shared_ptr<int>>();
    return own;
  };
  const std::vector<float> ones(32, 1);
  const tileq_tensor weights{"w", 0, 2, {32, 1, 1, 1}, ones.data(), 128, nullptr};
  tileq_matrix* matrix = nullptr;
  require_ok(tileq_matrix_create(&weights, 0, 1, &matrix));
  for (int round = 0; round < 50; ++round) {
    bool was_fresh = false;
    bool was_kept = false;
    float sum = 0;
    // No checks on that thread, since doctest's own thread_locals have destructors.
    std::thread([&] {
      was_fresh = kept() == nullptr;
      kept() = shared;
      was_kept = shared.use_count() == 2;
      const tileq_product product{matrix, 1, ones.data(), &sum, 1, nullptr, 0};
      tileq_multiply(&product);  // It keeps a workspace for each thread.
    }).join();
    CHECK(was_fresh);
    CHECK(was_kept);
    CHECK(sum == 32);
    CHECK(shared.use_count() == 1);
  }
  tileq_matrix_free(matrix);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
