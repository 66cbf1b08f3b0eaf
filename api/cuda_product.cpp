#include "api/cuda_product.h"

#include "base/per_thread.h"

namespace tileq::api {
namespace {

constexpr int64_t kAlignment = 256;

struct Warnings {
  std::mutex mutex;
  std::string text;
};

Warnings& warnings() {
  static Warnings all;
  return all;
}

}  // namespace

cuda::Options cuda_options(Precision precision, int threads) {
  return {.precision = precision,
          .placement = {.host = {.threads = threads, .precision = precision}},
          .measures = true,
          .warn = [](const std::string& sentence) {
            const std::lock_guard lock(warnings().mutex);
            warnings().text += sentence + '\n';
          }};
}

CudaProduct::CudaProduct(std::shared_ptr<cuda::Device> device, const Tensor& weights,
                         Precision precision, int threads)
    : device_(std::move(device)), columns_(static_cast<int>(weights.columns())) {
  const KernelForm form = kernel_form(weights);
  const Tensor usable = form.matrix.value_or(weights);
  cuda::Preparation prepared(device_, cuda_options(precision, threads));
  prepared.add(usable.format, cuda::Use::kPlain);
  choices_ = prepared.choices();
  matrix_ = std::make_unique<cuda::Matrix>(usable);
  matrix_->upload(*device_, threads);
  if (const int64_t bytes = std::ssize(form.sources) * int64_t{sizeof(int32_t)}; bytes > 0) {
    sources_ = device_->allocate(bytes);
    device_->upload(sources_.get(), form.sources.data(), bytes);
    device_->load(device_->kernels().gather);
  }
  cuda::Multiplier(*device_, choices_).load_kernels(*matrix_);
  device_->finish();
}

int64_t CudaProduct::gathered_bytes(int64_t tokens) const {
  return sources_ ? round_up(tokens * matrix_->view().columns * int64_t{sizeof(float)}, kAlignment)
                  : 0;
}

int64_t CudaProduct::workspace_bytes(int64_t tokens) const {
  const std::lock_guard lock(turn_);
  if (measured_tokens_ != tokens) {
    cuda::Multiplier multiplier(*device_, choices_);
    multiplier.reserve(*matrix_, tokens);
    measured_bytes_ = gathered_bytes(tokens) + multiplier.bytes() + kAlignment - 1;
    measured_tokens_ = tokens;
  }
  return measured_bytes_;
}

void CudaProduct::multiply(const tileq_product& product, void* stream) const {
  uint8_t* workspace = static_cast<uint8_t*>(product.workspace) +
                       -reinterpret_cast<uintptr_t>(product.workspace) % kAlignment;
  cuda::Multiplier own(*device_, choices_);
  own.reserve(*matrix_, own.plan(*matrix_, product.tokens), product.tokens);
  own.borrow(workspace + gathered_bytes(product.tokens));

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
  own.multiply(*matrix_, x, product.tokens, product.out);
}

}  // namespace tileq::api

const char* tileq_cuda_warnings() {
  thread_local auto& taken = tileq::per_thread<std::string>();
  const std::lock_guard lock(tileq::api::warnings().mutex);
  taken = std::exchange(tileq::api::warnings().text, {});
  return taken.c_str();
}
