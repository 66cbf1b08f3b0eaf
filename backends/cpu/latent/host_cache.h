#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/latent_cache.h"
#include "base/buffer.h"

namespace tileq::cpu {

class HostLatentCache final : public LatentCache {
 public:
  HostLatentCache(const LatentShape& shape, const Limits& limits)
      : LatentCache(shape, limits), memory_(bytes()) {}

  uint8_t* at(int64_t sequence, int64_t position) const {
    return memory_.data() + (sequence * slots() + position) * record().bytes();
  }

  void write(const FloatKernels& kernels, const float* latent, const float* turned,
             uint8_t* to) const;
  // Makes floats of all the elements of a record. Says whether they were finite: if not, some are
  // zeros.
  bool read(const PackedKernels& kernels, const uint8_t* from, float* out) const;

  void copy(int64_t from, int64_t to, Extent extent) override;
  void save(int64_t sequence, Extent extent, uint8_t* out) const override;
  void load(int64_t sequence, Extent extent, const uint8_t* bytes) override;

 private:
  Buffer memory_;
};

}  // namespace tileq::cpu
