#include "backends/cpu/activation_buffer.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"

namespace tileq::cpu {
namespace {

// Beyond this a typical value is about three steps of the scale. That matters even beside a large
// product, which a softmax or a later sum may cancel. A Gaussian span's is 4.
constexpr float kMaxCrest = 40;

}  // namespace

int64_t ActivationBuffer::bytes(int64_t spans) {
  return round_up(checked_product(spans, sizeof(ActivationSpan) + sizeof(OutlierList) + 1), 64);
}

void ActivationBuffer::fill(const Kernels& kernels, const ActivationSpec& spec, const float* x,
                            const float* energies, int count, int64_t index) const {
  ActivationSpan& span = spans_[index];
  // The hardware follows neither rows of a few pages, nor writes that leap from span to span.
  for (int j = 0; j < kSpanWeights; j += 16) __builtin_prefetch(x + 1024 + j);
  for (size_t i = 0; i < sizeof(span); i += 64)
    __builtin_prefetch(reinterpret_cast<char*>(&span + 1) + i, 0, 2);

  const auto measure = [&](const float* values) {
    kernels.choose_scales(spec, values, count, span);
    return kernels.floats.measure_span(values, energies, count, span.scales.data(),
                                       spec.scale_weights);
  };
  const auto has_outliers = [&](const SpanSizes& sizes) {
    return sizes.crest > kMaxCrest || sizes.powers.is_too_coarse(spec.weight_step);
  };
  SpanSizes sizes = measure(x);
  has_outliers_[index] = has_outliers(sizes) ? 1 : 0;
  if (has_outliers_[index] == 0) return kernels.quantize(spec, x, count, span);

  OutlierList& list = outliers_[index];
  list.steps = 0;
  list.count = 0;
  alignas(64) std::array<float, kSpanWeights> rest;
  // Each round takes at least the largest value that is left.
  do {
    kernels.floats.take_outliers(x, count, sizes.largest / 2, rest.data(), list);
    x = rest.data();
    sizes = measure(x);
  } while (has_outliers(sizes));
  std::fill_n(list.items.begin() + list.count, OutlierList::kBatch - 1,
              Outlier(0, list.items[0].column()));
  kernels.quantize(spec, x, count, span);
}

std::span<const uint16_t> ActivationBuffer::find_outliers(int64_t index,
                                                          std::span<uint16_t> room) const {
  const uint8_t* flags = has_outliers_ + index;
  if (std::memchr(flags, 1, room.size()) == nullptr) return {};
  size_t found = 0;
  // Without a branch, which would often be mispredicted.
  for (size_t i = 0; i < room.size(); ++i) {
    room[found] = static_cast<uint16_t>(i);
    found += flags[i];
  }
  return room.first(found);
}

}  // namespace tileq::cpu
