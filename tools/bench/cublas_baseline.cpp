#include "tools/bench/cublas_baseline.h"

#include "base/error.h"

#ifdef TILEQ_HAS_CUBLAS

#include <cublas_v2.h>
#include <dlfcn.h>

#include "base/arithmetic.h"
#include "tools/bench/device_bench.h"

namespace tileq {
namespace {

void* open_library() {
  static void* const kLibrary = [] {
    void* library = dlopen(concat("libcublas.so.", CUBLAS_VER_MAJOR).c_str(), RTLD_NOW);
    if (library == nullptr) fail("cannot load cuBLAS: ", dlerror());
    return library;
  }();
  return kLibrary;
}

template <class Function>
Function* find(const char* name) {
  void* address = dlsym(open_library(), name);
  if (address == nullptr) fail("cuBLAS lacks ", name);
  return reinterpret_cast<Function*>(address);
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed with status ", status);
}

// The header overloads cublasGemmEx, so decltype cannot name it.
using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                            const void*, const void*, cudaDataType, int, const void*, cudaDataType,
                            int, const void*, void*, cudaDataType, int, cublasComputeType_t,
                            cublasGemmAlgo_t);
static_assert(requires { static_cast<Gemm*>(cublasGemmEx); });

class CublasBench final : public DeviceBench {
 public:
  CublasBench(std::shared_ptr<cuda::Device> on, CublasBaseline baseline, const Tensor& matrix,
              const BenchSize& size, int threads)
      : DeviceBench(std::move(on), matrix, size, threads),
        baseline_(baseline),
        half_bytes_(2 * matrix.rows() * round_up(matrix.columns(), cuda::kTileColumns)),
        activations_(device().allocate(2 * size.tokens * matrix.columns())) {
    // Like the quantized copies, plain ones have to outgrow the cache together.
    const int64_t copies =
        is_plain() ? std::min(ceil_div(size.bytes, half_bytes_), size.copies(matrix)) : 1;
    while (std::ssize(weights_) < copies) {
      weights_.push_back(device().allocate(half_bytes_));
      dequantize(first_copy(), weights_.back());
    }
    cublasHandle_t handle = nullptr;
    check(find<decltype(cublasCreate_v2)>("cublasCreate_v2")(&handle));
    handle_.reset(handle, find<decltype(cublasDestroy_v2)>("cublasDestroy_v2"));
    check(find<decltype(cublasSetStream_v2)>("cublasSetStream_v2")(
        handle, static_cast<cudaStream_t>(device().stream())));
  }

  std::string_view method(int64_t /*tokens*/) const override { return method_name(baseline_); }
  std::optional<int64_t> weight_bytes() const override {
    return is_plain() ? std::optional(half_bytes_) : std::nullopt;
  }

 private:
  bool multiplies_halves(int64_t /*tokens*/) const override { return true; }
  // cuBLAS allocates under capture. Its products are long enough to hide their launches.
  bool can_be_recorded() const override { return false; }

  bool is_plain() const { return baseline_ == CublasBaseline::kPlain; }

  void dequantize(const cuda::Matrix& matrix, const cuda::Allocation& halves) const {
    device().launch(device().kernels().dequantize, cuda::plan_dequantize(matrix.view()),
                    {matrix.view(), reinterpret_cast<uint16_t*>(halves.get())});
  }

  void prepare(const float* x, int64_t tokens) override {
    device().overlap_launches(false);
    const int columns = first_copy().view().columns;
    device().launch(device().kernels().copy, cuda::plan_each_value(tokens, columns),
                    {{x, columns}, activations_.get(), columns, nullptr, true});
  }

  void multiply(const cuda::Matrix& matrix, const float* x, int64_t tokens, float* out) override {
    const cuda::MatrixView& view = matrix.view();
    const cuda::Allocation& weights = weights_[turn_++ % weights_.size()];
    if (!is_plain()) {
      dequantize(matrix, weights);
      prepare(x, tokens);
    }
    const float one = 1;
    const float zero = 0;
    check(gemm_(handle_.get(), CUBLAS_OP_T, CUBLAS_OP_N, view.rows, static_cast<int>(tokens),
                view.columns, &one, weights.get(), CUDA_R_16F,
                view.tile_columns * cuda::kTileColumns, activations_.get(), CUDA_R_16F,
                view.columns, &zero, out, CUDA_R_32F, view.rows, CUBLAS_COMPUTE_32F,
                CUBLAS_GEMM_DEFAULT));
  }

  Gemm* gemm_ = find<Gemm>("cublasGemmEx");
  CublasBaseline baseline_;
  int64_t half_bytes_;
  std::vector<cuda::Allocation> weights_;
  size_t turn_ = 0;
  cuda::Allocation activations_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace

void load_cublas() { open_library(); }

std::unique_ptr<MatmulBench> make_cublas_bench(std::shared_ptr<cuda::Device> device,
                                               CublasBaseline baseline, const Tensor& matrix,
                                               const BenchSize& size, int threads) {
  if (!matrix.format->is_coded())
    fail("the baseline is for quantized types, not ", matrix.format->name);
  return std::make_unique<CublasBench>(std::move(device), baseline, matrix, size, threads);
}

}  // namespace tileq

#else

namespace tileq {

void load_cublas() { fail("this tileq was built without cuBLAS"); }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<MatmulBench> make_cublas_bench(std::shared_ptr<cuda::Device> /*device*/,
                                               CublasBaseline /*baseline*/,
                                               const Tensor& /*matrix*/, const BenchSize& /*size*/,
                                               int /*threads*/) {
  load_cublas();
  return nullptr;
}

}  // namespace tileq

#endif
