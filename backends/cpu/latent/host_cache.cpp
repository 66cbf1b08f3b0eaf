#include "backends/cpu/latent/host_cache.h"

#include <algorithm>
#include <array>
#include <bit>

namespace tileq::cpu {

void HostLatentCache::write(const FloatKernels& kernels, const float* latent, const float* turned,
                            uint8_t* to) const {
  const LatentRecord& layout = record();
  const auto write_vector = [&](const float* x, int size, int first) {
    uint8_t* elements = to + layout.element_at(first);
    if (!layout.is_coded) return kernels.to_halves(x, size, reinterpret_cast<Half*>(elements));
    std::array<Half, kMaxHeadSize / kCacheGroup * kScoreTile> scales;
    const int exponent =
        kernels.to_codes(x, size, reinterpret_cast<int8_t*>(elements), scales.data());
    for (int i = 0; i < size; i += kCacheGroup)
      store_as(to + layout.scale_at(first + i), scales[int64_t{i} / kCacheGroup * kScoreTile]);
    return exponent;
  };
  const int of_latent = write_vector(latent, layout.latent_size, 0);
  const int of_turned = write_vector(turned, layout.turned_size, layout.turned_first());
  store_as(to + layout.exponents_at(), CacheExponents::of(of_turned, of_latent));
}

bool HostLatentCache::read(const PackedKernels& kernels, const uint8_t* from, float* out) const {
  const LatentRecord& layout = record();
  const auto read_vector = [&](int first, int end, int exponent) {
    const uint8_t* elements = from + layout.element_at(first);
    const auto factor = std::bit_cast<float>(power_of_two_bits(exponent));
    if (!layout.is_coded) return kernels.widen_halves(elements, end - first, factor, out + first);
    kernels.widen_codes(elements, from + layout.scale_at(first), end - first, factor, out + first);
  };
  const auto exponents = load_as<CacheExponents>(from + layout.exponents_at());
  const bool is_finite = exponents.key != CacheExponents::kNotFinite;
  read_vector(0, layout.turned_first(), exponents.value);
  read_vector(layout.turned_first(), layout.elements(), is_finite ? exponents.key : 0);
  return is_finite;
}

void HostLatentCache::copy(int64_t from, int64_t to, Extent extent) {
  load(to, extent, at(from, 0));
}

void HostLatentCache::save(int64_t sequence, Extent extent, uint8_t* out) const {
  std::copy_n(at(sequence, 0), saved_bytes(extent), out);
}

void HostLatentCache::load(int64_t sequence, Extent extent, const uint8_t* bytes) {
  std::copy_n(bytes, saved_bytes(extent), at(sequence, 0));
}

}  // namespace tileq::cpu
