#include <omp.h>

#include "api/boundary.h"
#include "api/cpu_product.h"
#include "api/cuda_product.h"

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

int64_t workspace_bytes(const tileq_matrix* matrix, int64_t tokens, int threads) {
  if (tokens < 1 || tokens > kMaxContext) {
    fail("a product must have from 1 to ", kMaxContext, " tokens, not ", tokens);
  }
  return given(matrix, "matrix")->on_cpu ? matrix->on_cpu->workspace_bytes(tokens, threads)
                                         : matrix->on_gpu->workspace_bytes(tokens);
}

void check(const tileq_product& product, bool on_gpu) {
  if ((given(product.matrix, "matrix")->on_gpu != nullptr) != on_gpu) {
    fail("the matrix was made ", on_gpu ? "without" : "with", " TILEQ_CUDA");
  }
  given(product.x, "x");
  given(product.out, "out");
  given(product.workspace, "workspace");
  const int64_t needed = workspace_bytes(product.matrix, product.tokens, product.threads);
  if (product.workspace_bytes < needed) {
    fail("the workspace has ", product.workspace_bytes, " bytes, but needs ", needed);
  }
}

// Of a product that has been checked. The quantizing step goes without, since it ignores `out`.
void check_no_overlap(const tileq_product& product) {
  const auto overlap = [](const void* a, int64_t a_bytes, const void* b, int64_t b_bytes) {
    const auto distance =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(b) - reinterpret_cast<uintptr_t>(a));
    return distance < a_bytes && distance > -b_bytes;
  };
  const int64_t x_bytes = product.tokens * product.matrix->columns * int64_t{sizeof(float)};
  const int64_t out_bytes =
      checked_product(product.tokens * int64_t{sizeof(float)}, product.matrix->rows);
  if (overlap(product.x, x_bytes, product.out, out_bytes)) fail("`x` and `out` overlap");
  const int64_t used = workspace_bytes(product.matrix, product.tokens, product.threads);
  if (overlap(product.workspace, used, product.x, x_bytes) ||
      overlap(product.workspace, used, product.out, out_bytes)) {
    fail("the workspace overlaps `x` or `out`");
  }
}

const CpuProduct& checked_for_step(const tileq_product* product, int32_t thread) {
  check_threads(given(product, "product")->threads);
  if (thread < 0 || thread >= product->threads) {
    fail("thread ", thread, " is not one of ", product->threads);
  }
  check(*product, false);
  return *product->matrix->on_cpu;
}

}  // namespace

tileq_status tileq_matrix_create(const tileq_tensor* weights, uint32_t flags, int32_t threads,
                                 tileq_matrix** matrix) {
  return created(matrix, [&] {
    const Flags wanted(flags);
    const Tensor tensor = tensor_of(weights);
    check_matrix(tensor);
    auto result = std::make_unique<tileq_matrix>();
    result->rows = tensor.rows();
    result->columns = tensor.columns();
    if (wanted.cuda) {
      result->on_gpu = std::make_unique<CudaProduct>(cuda::open_gpu(), tensor, wanted.precision,
                                                     threads_of(threads));
    } else {
      result->on_cpu =
          std::make_unique<CpuProduct>(tensor, cpu::Options{.threads = threads_of(threads),
                                                            .precision = wanted.precision,
                                                            .repack = !wanted.borrow});
    }
    return result;
  });
}

void tileq_matrix_free(tileq_matrix* matrix) { delete matrix; }

tileq_status tileq_workspace_bytes(const tileq_matrix* matrix, int64_t tokens, int32_t threads,
                                   int64_t* bytes) {
  return guarded(
      [&] { *given(bytes, "bytes") = workspace_bytes(matrix, tokens, threads_of(threads)); });
}

tileq_status tileq_multiply(const tileq_product* product) {
  return guarded([&] {
    tileq_product whole = *given(product, "product");
    whole.threads = threads_of(whole.threads);
    if (whole.workspace == nullptr) {
      thread_local Buffer kept;
      whole.workspace_bytes = workspace_bytes(whole.matrix, whole.tokens, whole.threads);
      if (kept.size() < whole.workspace_bytes) kept = Buffer(whole.workspace_bytes);
      whole.workspace = kept.data();
    }
    check(whole, false);
    check_no_overlap(whole);
#pragma omp parallel num_threads(whole.threads)
    {
      tileq_product own = whole;
      own.threads = omp_get_num_threads();
      own.matrix->on_cpu->quantize(own, omp_get_thread_num());
#pragma omp barrier
      own.matrix->on_cpu->multiply(own, omp_get_thread_num());
    }
  });
}

tileq_status tileq_step_quantize(const tileq_product* product, int32_t thread) {
  return guarded([&] { checked_for_step(product, thread).quantize(*product, thread); });
}

tileq_status tileq_step_multiply(const tileq_product* product, int32_t thread) {
  return guarded([&] {
    const CpuProduct& matrix = checked_for_step(product, thread);
    check_no_overlap(*product);
    matrix.multiply(*product, thread);
  });
}

tileq_status tileq_multiply_cuda(const tileq_product* product, void* stream) {
  return guarded([&] {
    check(*given(product, "product"), true);
    check_no_overlap(*product);
    product->matrix->on_gpu->multiply(*product, stream);
  });
}
