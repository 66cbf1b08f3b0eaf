#include "tools/bench/device_bench.h"

#include "backends/cuda/multiplier.h"
#include "base/arithmetic.h"
#include "pipeline/evaluate/statistics.h"

namespace tileq {
namespace {

constexpr double kLeastSeconds = 0.004;
constexpr int kSpinThreads = cuda::kTileKernelWarps * cuda::kWarpLanes;

class KernelBench final : public DeviceBench {
 public:
  KernelBench(std::shared_ptr<cuda::Device> on, const cuda::Choices& choices, const Tensor& matrix,
              const BenchSize& size, int threads)
      : DeviceBench(std::move(on), matrix, size, threads),
        multiplier_(device(), choices),
        has_graphs_(choices.paths.graphs) {
    multiplier_.reserve(first_copy(), size.tokens);
    multiplier_.allocate();
  }

  std::string_view method(int64_t tokens) const override {
    const cuda::MatmulPlan plan = multiplier_.plan(first_copy(), tokens);
    if (plan.kind == cuda::MatmulPlan::Kind::kWgmma)
      return plan.method == Method::kFloat ? "wgmma-float" : "wgmma-folded";
    return plan.kind == cuda::MatmulPlan::Kind::kGemv ? "gemv" : method_name(plan.method);
  }
  int shared_bytes(int64_t tokens) const override {
    const cuda::MatmulPlan plan = multiplier_.plan(first_copy(), tokens);
    if (plan.kind != cuda::MatmulPlan::Kind::kGemv) return plan.launch.shared_bytes;
    cuda::GemvArguments gemv{
        .x = {}, .parts = {{first_copy().view(), {}}}, .tokens = static_cast<int>(tokens)};
    return cuda::plan_gemv(gemv, 1, device().info().multiprocessors).shared_bytes;
  }

 private:
  bool multiplies_halves(int64_t tokens) const override {
    return multiplier_.plan(first_copy(), tokens).method == Method::kFloat;
  }
  bool can_be_recorded() const override { return has_graphs_; }

  void multiply(const cuda::Matrix& matrix, const float* x, int64_t tokens, float* out) override {
    multiplier_.multiply(matrix, x, tokens, out);
  }

  cuda::Multiplier multiplier_;
  bool has_graphs_;
};

}  // namespace

DeviceBench::DeviceBench(std::shared_ptr<cuda::Device> device, const Tensor& matrix,
                         const BenchSize& size, int threads)
    : device_(std::move(device)),
      matrix_(matrix),
      outliers_(size.outliers),
      scratch_bytes_(
          std::max(size.bytes, int64_t{4} * kSpinThreads * device_->info().multiprocessors)),
      scratch_(device_->allocate(2 * scratch_bytes_)),
      input_(device_->allocate(checked_product(4 * size.tokens, matrix.columns()))),
      output_(device_->allocate(checked_product(4 * size.tokens, matrix.rows()))) {
  if (!matrix.format->has_whole_slices(matrix.columns()) || !matrix.column_order.empty()) {
    fail("on a GPU, only matrices that need no gather of the activations can be measured");
  }
  copies_.emplace_back(matrix).upload(*device_, threads);
  while (std::ssize(copies_) < size.copies(matrix)) copies_.push_back(first_copy().copy(*device_));
  std::vector<float> x(size.tokens * matrix.columns());
  fill_activations(x, 0);
  outliers_.enlarge(x, matrix.columns());
  device_->upload(input_.get(), x.data(), 4 * std::ssize(x));
  device_->clear(scratch_.get(), 2 * scratch_bytes_);
}

void DeviceBench::multiply_input(const cuda::Matrix& matrix, int64_t tokens) {
  multiply(matrix, input(), tokens, reinterpret_cast<float*>(output_.get()));
}

double DeviceBench::time(const std::function<void()>& launches) const {
  launches();
  device_->finish();
  for (int calls = 1;; calls *= 4) {
    const Stopwatch watch;
    for (int i = 0; i < calls; ++i) launches();
    device_->finish();
    if (const double seconds = watch.seconds(); seconds >= kLeastSeconds) return seconds / calls;
  }
}

double DeviceBench::error(int64_t tokens) {
  std::vector<float> result(tokens * matrix_.rows());
  const auto through_device = [&](std::span<const float> x) {
    device_->upload(input_.get(), x.data(), 4 * std::ssize(x));
    prepare(input(), tokens);
    multiply_input(copies_.back(), tokens);
    device_->download(result.data(), output_.get(), 4 * std::ssize(result));
    device_->finish();
    return std::span<const float>(result);
  };
  return relative_error(through_device, matrix_, tokens, outliers_);
}

double DeviceBench::seconds(int64_t tokens) {
  prepare(input(), tokens);
  const std::function<void()> launches = [&] {
    for (const cuda::Matrix& copy : copies_) multiply_input(copy, tokens);
  };
  return time(can_be_recorded() ? device_->record(launches) : launches) /
         static_cast<double>(copies_.size());
}

double DeviceBench::ceiling_of_operations(int64_t tokens) {
  const bool halves = multiplies_halves(tokens);
  double& ceiling = operation_ceilings_.at(halves ? 1 : 0);
  const int blocks = device_->info().multiprocessors;
  const double per_round =
      2.0 * 16 * 8 * (halves ? 16 : 32) * cuda::kSpinProducts * cuda::kTileKernelWarps * blocks;
  // Longer and longer, until the launch is a small part of it.
  for (int rounds = 16; ceiling == 0; rounds *= 8) {
    const double seconds = time([&] {
      device_->launch(device_->kernels().spin, {{blocks}, kSpinThreads},
                      {reinterpret_cast<uint32_t*>(scratch_.get()), rounds, halves});
    });
    if (seconds > kLeastSeconds / 16) ceiling = per_round * rounds / seconds;
  }
  return ceiling;
}

double DeviceBench::ceiling_of_bytes() {
  const auto copy = [&] {
    device_->copy(scratch_.get() + scratch_bytes_, scratch_.get(), scratch_bytes_);
  };
  if (byte_ceiling_ == 0) byte_ceiling_ = 2 * static_cast<double>(scratch_bytes_) / time(copy);
  return byte_ceiling_;
}

std::unique_ptr<MatmulBench> make_device_bench(std::shared_ptr<cuda::Device> device,
                                               const cuda::Choices& choices, const Tensor& matrix,
                                               const BenchSize& size, int threads) {
  return std::make_unique<KernelBench>(std::move(device), choices, matrix, size, threads);
}

}  // namespace tileq
