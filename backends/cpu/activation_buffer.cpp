#include "backends/cpu/activation_buffer.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"

namespace tileq::cpu {

int64_t ActivationBuffer::bytes(int64_t spans) {
  return round_up(checked_product(spans, sizeof(ActivationSpan) + sizeof(OutlierList) + 1), 64);
}

void ActivationBuffer::fill(const Kernels& kernels, const ActivationSpec& spec, const float* x,
                            const float* energies, int count, int64_t index) const {
  // The hardware follows neither rows of a few pages, nor writes that leap from span to span.
  for (int j = 0; j < kSpanWeights; j += 16) __builtin_prefetch(x + 1024 + j);
  if (spec.scale_weights != 0) return round_to_bytes(kernels, spec, x, energies, count, index);
  static_assert(sizeof(FloatSpan) <= sizeof(ActivationSpan) + sizeof(OutlierList));
  FloatSpan& span = float_spans()[index];
  if (spec.bfloat_parts != 0) return kernels.bfloats.pack(x, count, spec.bfloat_parts, span);
  std::copy_n(x, count, span.values.begin());
}

void ActivationBuffer::round_to_bytes(const Kernels& kernels, const ActivationSpec& spec,
                                      const float* x, const float* energies, int count,
                                      int64_t index) const {
  ActivationSpan& span = spans_[index];
  for (size_t i = 0; i < sizeof(span); i += 64)
    __builtin_prefetch(reinterpret_cast<char*>(&span + 1) + i, 0, 2);

  // Most lists are short or empty, so only what is used goes to the buffer.
  OutlierList list;
  list.steps = 0;
  list.count = 0;
  alignas(64) std::array<float, kSpanWeights> rest;
  if (spec.peak_crest != 0 &&
      kernels.floats.take_peaks(x, count, spec.peak_crest, rest.data(), list))
    x = rest.data();
  // Each round takes at least the largest value that is left.
  for (;; x = rest.data()) {
    kernels.choose_scales(spec, x, count, span);
    const SpanSizes sizes =
        kernels.floats.measure_span(x, energies, count, span.scales.data(), spec.scale_weights);
    if (!sizes.powers.has_outliers(sizes.crest, spec.weight_step)) break;
    kernels.floats.take_outliers(x, count, sizes.largest / 2, rest.data(), list);
  }
  kernels.quantize(spec, x, count, span);

  has_outliers_[index] = list.count > 0 ? 1 : 0;
  if (list.count == 0) return;
  std::fill_n(list.items.begin() + list.count, OutlierList::kBatch - 1,
              Outlier(0, list.items[0].column()));
  OutlierList& kept = outliers_[index];
  kept.steps = list.steps;
  kept.count = list.count;
  std::copy_n(list.items.begin(), list.count + OutlierList::kBatch - 1, kept.items.begin());
}

std::span<const uint16_t> ActivationBuffer::list_outliers(int64_t index,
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
