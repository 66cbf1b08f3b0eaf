#include "api/cpu_product.h"

#include <new>

#include "base/error.h"

namespace tileq::api {
namespace {

constexpr int64_t kAlignment = alignof(cpu::Counter);

template <class T>
T* part(const tileq_product& product, int64_t offset) {
  const uintptr_t padding = -reinterpret_cast<uintptr_t>(product.workspace) % kAlignment;
  return reinterpret_cast<T*>(static_cast<uint8_t*>(product.workspace) + padding + offset);
}

template <class Body>
void for_own_share(int64_t items, int thread, int threads, const Body& body) {
  const int64_t end = ceil_div(items * (thread + 1), threads);
  for (int64_t item = ceil_div(items * thread, threads); item < end; ++item) body(item);
}

}  // namespace

CpuProduct::CpuProduct(const Tensor& weights, Kind kind, const cpu::Options& options,
                       bool sensitive)
    : CpuProduct(weights, kernel_form(weights), kind, options, sensitive) {}

CpuProduct::CpuProduct(const Tensor& weights, KernelForm form, Kind kind,
                       const cpu::Options& options, bool sensitive)
    : stored_as_(*weights.format),
      columns_(weights.columns()),
      experts_(kind == Kind::kStack ? weights.matrices() : 0),
      sources_(std::move(form.sources)),
      matrix_(std::make_shared<const cpu::Matrix>(form.matrix.value_or(weights), options)),
      multiplier_({{matrix_}},
                  std::make_shared<ColumnEnergies>(form.matrix.value_or(weights), options.threads),
                  std::nullopt, options, sensitive) {}

int64_t CpuProduct::scratch_bytes() const {
  return int64_t{sizeof(cpu::BlockScratch)} + multiplier_.room_bytes();
}

int64_t CpuProduct::sorting_bytes(int64_t out_rows) const {
  return experts_ == 0 ? 0 : cpu::Sorting::bytes(experts_, out_rows);
}

CpuProduct::Parts CpuProduct::parts(int64_t out_rows, int threads) const {
  const int64_t spans = multiplier_.spans();
  const int64_t gathered = sources_.empty() ? 0 : out_rows * multiplier_.columns();
  Parts at{};
  at.activations = threads * int64_t{sizeof(cpu::Counter)};
  at.gathered = at.activations + (experts_ == 0 ? cpu::ActivationBuffer::bytes(out_rows * spans)
                                                : out_rows * cpu::ActivationBuffer::bytes(spans));
  at.sortings = at.gathered + round_up(gathered * int64_t{sizeof(float)}, kAlignment);
  at.scratch = at.sortings + threads * sorting_bytes(out_rows);
  at.end = at.scratch + threads * scratch_bytes() + kAlignment - 1;
  return at;
}

cpu::Operands CpuProduct::operands(const Multiplication& product, const Parts& at) const {
  return {multiplier_.plan(product.tokens),
          product.tokens,
          {part<uint8_t>(product, at.activations), product.tokens * multiplier_.spans()},
          product.out};
}

// Every thread sorts for itself in each step, which is quicker than one more barrier.
cpu::Sorting CpuProduct::sorted(const Multiplication& product, const Parts& at, int thread) const {
  const int64_t pairs = product.out_rows();
  cpu::Sorting sorting(part<uint8_t>(product, at.sortings + thread * sorting_bytes(pairs)),
                       experts_, pairs);
  sorting.sort(
      multiplier_, pairs, [&](int64_t pair) { return product.expert_of(pair); },
      part<uint8_t>(product, at.activations), product.out);
  return sorting;
}

const float* CpuProduct::input(const Multiplication& product, const Parts& at, int64_t out_row,
                               int64_t expert) const {
  const float* row = product.x + out_row / (product.out_rows() / product.x_rows()) * columns_;
  if (sources_.empty()) return row;
  const int64_t width = multiplier_.columns();
  float* gathered = part<float>(product, at.gathered) + out_row * width;
  gather_row(std::span(sources_).subspan(expert * width % sources_.size(), width), row, gathered);
  return gathered;
}

void CpuProduct::quantize(const Multiplication& product, int thread) const {
  const Parts at = parts(product.out_rows(), product.threads);
  new (part<cpu::Counter>(product, 0) + thread) cpu::Counter;
  if (experts_ == 0) {
    const cpu::Operands own = operands(product, at);
    for_own_share(product.tokens, thread, product.threads, [&](int64_t token) {
      multiplier_.prepare(own, token, input(product, at, token, 0));
    });
    return;
  }
  const cpu::Sorting sorting = sorted(product, at, thread);
  for_own_share(sorting.size(), thread, product.threads, [&](int64_t position) {
    const cpu::Sorting::Pair pair = sorting[position];
    multiplier_.prepare(pair.operands, pair.token,
                        input(product, at, pair.index, pair.operands.expert));
  });
}

void CpuProduct::multiply(const Multiplication& product, int thread) const {
  const Parts at = parts(product.out_rows(), product.threads);
  auto* blocks = part<cpu::BlockScratch>(product, at.scratch + thread * scratch_bytes());
  const cpu::ItemScratch scratch{*blocks, reinterpret_cast<uint8_t*>(blocks + 1)};
  const cpu::WorkQueue queue{part<cpu::Counter>(product, 0), thread, product.threads};
  if (experts_ == 0) return multiplier_.multiply(operands(product, at), queue, scratch);
  const int64_t width = multiplier_.rows();
  for_own_share(product.out_rows(), thread, product.threads, [&](int64_t row) {
    if (product.expert_of(row) < 0) std::fill_n(product.out + row * width, width, 0.0F);
  });
  sorted(product, at, thread).multiply(multiplier_, {}, queue, scratch);
}

void CpuProduct::read(int64_t first_row, int64_t rows, int threads, uint8_t* out) const {
  if (stored_as_.is_grouped() || stored_as_.is_interleaved())
    fail("a matrix of ", stored_as_.name, " cannot be read back");
  const int64_t all = multiplier_.rows() * std::max<int64_t>(1, experts_);
  if (first_row < 0 || rows < 0 || rows > all - first_row)
    fail("there are no ", rows, " rows from row ", first_row, " in a matrix of ", all);
  parallel_for(threads, ceil_div(rows, cpu::kBlockRows), [&](int64_t piece) {
    const int64_t end = std::min(rows, (piece + 1) * cpu::kBlockRows);
    for (int64_t row = piece * cpu::kBlockRows; row < end; ++row)
      matrix_->read_row(first_row + row, out + row * stored_as_.row_bytes(columns_));
  });
}

}  // namespace tileq::api
