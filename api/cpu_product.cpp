#include "api/cpu_product.h"

#include <new>

namespace tileq::api {
namespace {

constexpr int64_t kAlignment = alignof(cpu::Counter);

template <class T>
T* part(const tileq_product& product, int64_t offset) {
  const uintptr_t padding = -reinterpret_cast<uintptr_t>(product.workspace) % kAlignment;
  return reinterpret_cast<T*>(static_cast<uint8_t*>(product.workspace) + padding + offset);
}

cpu::Multiplier multiplier_of(const Tensor& matrix, const cpu::Options& options) {
  const auto energies = std::make_shared<ColumnEnergies>(matrix, options.threads);
  return {
      {{std::make_shared<const cpu::Matrix>(matrix, options)}}, energies, std::nullopt, options};
}

}  // namespace

CpuProduct::CpuProduct(const Tensor& weights, const cpu::Options& options)
    : CpuProduct(weights, kernel_form(weights), options) {}

CpuProduct::CpuProduct(const Tensor& weights, KernelForm form, const cpu::Options& options)
    : columns_(weights.columns()),
      sources_(std::move(form.sources)),
      multiplier_(multiplier_of(form.matrix.value_or(weights), options)) {}

int64_t CpuProduct::scratch_bytes() const {
  return int64_t{sizeof(cpu::BlockScratch)} + multiplier_.room_bytes();
}

CpuProduct::Parts CpuProduct::parts(int64_t tokens, int threads) const {
  Parts at{};
  at.activations = threads * int64_t{sizeof(cpu::Counter)};
  at.gathered = at.activations + cpu::ActivationBuffer::bytes(tokens * multiplier_.spans());
  at.scratch =
      at.gathered + round_up(tokens * std::ssize(sources_) * int64_t{sizeof(float)}, kAlignment);
  at.end = at.scratch + threads * scratch_bytes() + kAlignment - 1;
  return at;
}

cpu::Operands CpuProduct::operands(const tileq_product& product, const Parts& at) const {
  return {multiplier_.plan(product.tokens),
          product.tokens,
          {part<uint8_t>(product, at.activations), product.tokens * multiplier_.spans()},
          product.out};
}

void CpuProduct::quantize(const tileq_product& product, int thread) const {
  const Parts at = parts(product.tokens, product.threads);
  const cpu::Operands own = operands(product, at);
  new (part<cpu::Counter>(product, 0) + thread) cpu::Counter;
  const int64_t width = multiplier_.columns();
  const auto first_of = [&](int index) {
    return ceil_div(product.tokens * index, product.threads);
  };
  for (int64_t token = first_of(thread); token < first_of(thread + 1); ++token) {
    const float* row = product.x + token * columns_;
    if (!sources_.empty()) {
      float* gathered = part<float>(product, at.gathered) + token * width;
      gather_row(sources_, row, gathered);
      row = gathered;
    }
    multiplier_.prepare(own, token, row);
  }
}

void CpuProduct::multiply(const tileq_product& product, int thread) const {
  const Parts at = parts(product.tokens, product.threads);
  auto* scratch = part<cpu::BlockScratch>(product, at.scratch + thread * scratch_bytes());
  multiplier_.multiply(operands(product, at),
                       cpu::WorkQueue{part<cpu::Counter>(product, 0), thread, product.threads},
                       {*scratch, reinterpret_cast<uint8_t*>(scratch + 1)});
}

}  // namespace tileq::api
