#include "api/cuda_product.h"

#include <set>
#include <tuple>

#include "backends/cuda/backend.h"

namespace tileq::api {
namespace {

constexpr int64_t kAlignment = 256;

// An engine makes hundreds of matrices, of a few formats.
void check_once(const std::shared_ptr<cuda::Device>& device, const Format& format,
                const cuda::Choices& choices) {
  static std::mutex mutex;
  static std::set<std::tuple<int, uint32_t, Precision>> checked;
  const std::lock_guard lock(mutex);
  const std::tuple use(device->info().ordinal, format.gguf_id, choices.precision);
  if (checked.contains(use)) return;
  cuda::check_against_cpu(device, format, cuda::Use::kPlain, choices);
  if (device->info().ordinal >= 0) checked.insert(use);
}

}  // namespace

CudaProduct::CudaProduct(std::shared_ptr<cuda::Device> device, const Tensor& weights,
                         Precision precision, int threads)
    : device_(std::move(device)),
      choices_{precision},
      columns_(static_cast<int>(weights.columns())) {
  const KernelForm form = kernel_form(weights);
  const Tensor usable = form.matrix.value_or(weights);
  check_once(device_, *usable.format, choices_);
  matrix_ = std::make_unique<cuda::Matrix>(usable);
  matrix_->upload(usable, *device_, threads);
  if (const int64_t bytes = std::ssize(form.sources) * int64_t{sizeof(int32_t)}; bytes > 0) {
    sources_ = device_->allocate(bytes);
    device_->upload(sources_.get(), form.sources.data(), bytes);
    device_->load(device_->kernels().gather);
  }
  cuda::Multiplier(*device_, choices_).load_kernels(*matrix_);
  device_->finish();
}

cuda::Multiplier CudaProduct::multiplier(int64_t tokens) const {
  cuda::Multiplier result(*device_, choices_);
  result.reserve(*matrix_, tokens);
  return result;
}

int64_t CudaProduct::gathered_bytes(int64_t tokens) const {
  return sources_ ? round_up(tokens * matrix_->view().columns * int64_t{sizeof(float)}, kAlignment)
                  : 0;
}

int64_t CudaProduct::workspace_bytes(int64_t tokens) const {
  return gathered_bytes(tokens) + multiplier(tokens).bytes() + kAlignment - 1;
}

void CudaProduct::multiply(const tileq_product& product, void* stream) const {
  uint8_t* workspace = static_cast<uint8_t*>(product.workspace) +
                       -reinterpret_cast<uintptr_t>(product.workspace) % kAlignment;
  cuda::Multiplier own = multiplier(product.tokens);
  own.borrow(workspace + gathered_bytes(product.tokens));
  const cuda::MatmulPlan plan = own.plan(*matrix_, product.tokens);

  const std::lock_guard lock(turn_);
  device_->use_stream(stream);
  const float* x = product.x;
  if (sources_) {
    auto* gathered = reinterpret_cast<float*>(workspace);
    const int width = matrix_->view().columns;
    device_->launch(
        device_->kernels().gather, cuda::plan_each_value(product.tokens, width),
        {x, reinterpret_cast<const int32_t*>(sources_.get()), gathered, width, columns_});
    x = gathered;
  }
  own.quantize(*matrix_, plan.method, x, product.tokens);
  own.multiply(*matrix_, plan, product.tokens, nullptr, product.out);
}

}  // namespace tileq::api
