#include <omp.h>

#include "api/boundary.h"
#include "api/cpu_product.h"
#include "api/cuda_product.h"
#include "base/per_thread.h"

using namespace tileq;
using namespace tileq::api;

// One of the two is set.
struct tileq_matrix {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<CpuProduct> on_cpu;
  std::unique_ptr<CudaProduct> on_gpu;
  int64_t rows = 0;
  int64_t columns = 0;
};

namespace {

void check_tokens(int64_t tokens) {
  if (tokens < 1 || tokens > kMaxContext) {
    fail("a product must have from 1 to ", kMaxContext, " tokens, not ", tokens);
  }
}

int64_t workspace_bytes(const tileq_matrix* matrix, int64_t tokens, int threads) {
  check_tokens(tokens);
  return given(matrix, "matrix")->on_cpu ? matrix->on_cpu->workspace_bytes(tokens, threads)
                                         : matrix->on_gpu->workspace_bytes(tokens);
}

void check_choices(const Multiplication& product, int64_t experts) {
  const tileq_choices& choices = *product.choices;
  given(choices.experts, "experts");
  if (choices.used < 1 || choices.used > kMaxContext || choices.stride < choices.used) {
    fail("a token cannot use ", choices.used, " experts at a stride of ", choices.stride);
  }
  check_tokens(product.tokens);
  check_tokens(product.out_rows());
  for (int64_t row = 0; row < product.out_rows(); ++row) {
    const int32_t expert = product.expert_of(row);
    if (expert < -1 || expert >= experts) fail("expert ", expert, " is not one of ", experts);
  }
}

// All but the workspace.
void check_operands(const Multiplication& product, bool on_gpu) {
  if ((given(product.matrix, "matrix")->on_gpu != nullptr) != on_gpu) {
    fail("the matrix was made ", on_gpu ? "without" : "with", " TILEQ_CUDA");
  }
  const int64_t experts = on_gpu ? 0 : product.matrix->on_cpu->experts();
  if ((experts > 0) != (product.choices != nullptr)) {
    fail("the matrix is ", experts > 0 ? "a stack, and needs" : "no stack, and takes no",
         " choices of experts");
  }
  if (experts > 0) check_choices(product, experts);
  given(product.x, "x");
  given(product.out, "out");
}

int64_t workspace_bytes(const Multiplication& product) {
  return workspace_bytes(product.matrix, product.out_rows(), product.threads);
}

void check_workspace(const Multiplication& product) {
  given(product.workspace, "workspace");
  if (const int64_t needed = workspace_bytes(product); product.workspace_bytes < needed) {
    fail("the workspace has ", product.workspace_bytes, " bytes, but needs ", needed);
  }
}

// Of a product that has been checked. The quantizing step goes without, since it ignores `out`.
void check_no_overlap(const Multiplication& product) {
  const auto overlap = [](const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
    const auto distance =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(b) - reinterpret_cast<uintptr_t>(a));
    return distance < a_bytes && distance > -b_bytes;
  };
  const int64_t x_bytes = product.x_rows() * product.matrix->columns * int64_t{sizeof(float)};
  const int64_t out_bytes =
      checked_product(product.out_rows() * int64_t{sizeof(float)}, product.matrix->rows);
  if (overlap(product.x, x_bytes, product.out, out_bytes)) fail("`x` and `out` overlap");
  const int64_t used = workspace_bytes(product);
  if (overlap(product.workspace, used, product.x, x_bytes) ||
      overlap(product.workspace, used, product.out, out_bytes)) {
    fail("the workspace overlaps `x` or `out`");
  }
}

Multiplication plain(const tileq_product* product) { return {*given(product, "product")}; }

Multiplication routed(const tileq_product* product, const tileq_choices* choices) {
  return {*given(product, "product"), given(choices, "choices")};
}

void check_step(const Multiplication& product, int32_t thread) {
  check_threads(product.threads);
  if (thread < 0 || thread >= product.threads) {
    fail("thread ", thread, " is not one of ", product.threads);
  }
  check_operands(product, false);
  check_workspace(product);
}

void quantize_step(const Multiplication& product, int32_t thread) {
  check_step(product, thread);
  product.matrix->on_cpu->quantize(product, thread);
}

void multiply_step(const Multiplication& product, int32_t thread) {
  check_step(product, thread);
  check_no_overlap(product);
  product.matrix->on_cpu->multiply(product, thread);
}

void both_steps(Multiplication whole) {
  whole.threads = threads_of(whole.threads);
  check_operands(whole, false);
  if (whole.workspace == nullptr) {
    thread_local auto& kept = per_thread<Buffer>();
    whole.workspace_bytes = workspace_bytes(whole);
    if (kept.size() < whole.workspace_bytes) kept = Buffer(whole.workspace_bytes);
    whole.workspace = kept.data();
  }
  check_workspace(whole);
  check_no_overlap(whole);
#pragma omp parallel num_threads(whole.threads)
  {
    Multiplication own = whole;
    own.threads = omp_get_num_threads();
    own.matrix->on_cpu->quantize(own, omp_get_thread_num());
#pragma omp barrier
    own.matrix->on_cpu->multiply(own, omp_get_thread_num());
  }
}

std::unique_ptr<tileq_matrix> load(const Tensor& tensor, CpuProduct::Kind kind, uint32_t flags,
                                   int32_t threads) {
  const bool sensitive = (flags & TILEQ_SENSITIVE) != 0;
  const Flags wanted(flags & ~uint32_t{TILEQ_SENSITIVE});
  auto result = std::make_unique<tileq_matrix>();
  result->rows = tensor.matrix_rows();
  result->columns = tensor.columns();
  if (wanted.cuda) {
    if (sensitive || kind == CpuProduct::Kind::kStack)
      fail(sensitive ? "TILEQ_SENSITIVE" : "a stack", " is for the CPU. On a GPU, use a graph");
    result->on_gpu = std::make_unique<CudaProduct>(cuda::open_gpu(), tensor, wanted.precision,
                                                   threads_of(threads));
  } else {
    const cpu::Options options{
        .threads = threads_of(threads), .precision = wanted.precision, .repack = !wanted.borrow};
    result->on_cpu = std::make_unique<CpuProduct>(tensor, kind, options, sensitive);
  }
  return result;
}

}  // namespace

tileq_status tileq_matrix_create(const tileq_tensor* weights, uint32_t flags, int32_t threads,
                                 tileq_matrix** matrix) {
  return created(matrix, [&] {
    const Tensor tensor = tensor_of(weights);
    check_matrix(tensor);
    return load(tensor, CpuProduct::Kind::kMatrix, flags, threads);
  });
}

tileq_status tileq_stack_create(const tileq_tensor* weights, uint32_t flags, int32_t threads,
                                tileq_matrix** stack) {
  return created(stack, [&] {
    const Tensor tensor = tensor_of(weights);
    tensor.check_decodable();
    return load(tensor, CpuProduct::Kind::kStack, flags, threads);
  });
}

void tileq_matrix_free(tileq_matrix* matrix) { delete matrix; }

tileq_status tileq_matrix_read(const tileq_matrix* matrix, int64_t first_row, int64_t rows,
                               int32_t threads, void* out) {
  return guarded([&] {
    if (given(matrix, "matrix")->on_gpu) fail("a matrix on a GPU cannot be read back");
    matrix->on_cpu->read(first_row, rows, threads_of(threads),
                         static_cast<uint8_t*>(given(out, "out")));
  });
}

tileq_status tileq_workspace_bytes(const tileq_matrix* matrix, int64_t tokens, int32_t threads,
                                   int64_t* bytes) {
  return guarded(
      [&] { *given(bytes, "bytes") = workspace_bytes(matrix, tokens, threads_of(threads)); });
}

tileq_status tileq_multiply(const tileq_product* product) {
  return guarded([&] { both_steps(plain(product)); });
}

tileq_status tileq_step_quantize(const tileq_product* product, int32_t thread) {
  return guarded([&] { quantize_step(plain(product), thread); });
}

tileq_status tileq_step_multiply(const tileq_product* product, int32_t thread) {
  return guarded([&] { multiply_step(plain(product), thread); });
}

tileq_status tileq_multiply_experts(const tileq_product* product, const tileq_choices* choices) {
  return guarded([&] { both_steps(routed(product, choices)); });
}

tileq_status tileq_step_quantize_experts(const tileq_product* product, const tileq_choices* choices,
                                         int32_t thread) {
  return guarded([&] { quantize_step(routed(product, choices), thread); });
}

tileq_status tileq_step_multiply_experts(const tileq_product* product, const tileq_choices* choices,
                                         int32_t thread) {
  return guarded([&] { multiply_step(routed(product, choices), thread); });
}

tileq_status tileq_multiply_cuda(const tileq_product* product, void* stream) {
  return guarded([&] {
    const Multiplication whole = plain(product);
    check_operands(whole, true);
    check_workspace(whole);
    check_no_overlap(whole);
    whole.matrix->on_gpu->multiply(whole, stream);
  });
}
