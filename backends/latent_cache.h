// What the backends' latent caches have in common. A sequence has a record for each position, in
// order, and saves them as they are. The memory starts zeroed and stays finite.
#pragma once

#include <cstdint>

#include "backends/latent_record.h"
#include "base/arithmetic.h"
#include "ggml/state.h"

namespace tileq {

struct LatentShape {
  int64_t latent_size;
  int64_t turned_size;
};

class LatentCache : public LayerState {
 public:
  static constexpr int64_t kSlotMultiple = 32;

  // The one vector is both key and value, and has the keys' type.
  LatentCache(const LatentShape& shape, const Limits& limits)
      : record_{static_cast<int>(shape.latent_size), static_cast<int>(shape.turned_size),
                limits.keys == CacheType::kQ8_0},
        slots_(round_up(limits.context, kSlotMultiple)),
        bytes_(checked_product(limits.sequences, sequence_bytes())) {}

  const LatentRecord& record() const { return record_; }
  int64_t slots() const { return slots_; }
  int64_t sequence_bytes() const { return checked_product(slots_, record_.bytes()); }

  int64_t bytes() const final { return bytes_; }
  int64_t earliest(int64_t /*length*/) const final { return 0; }
  int64_t saved_bytes(Extent extent) const final { return extent.length * record_.bytes(); }

 private:
  LatentRecord record_;
  int64_t slots_;
  int64_t bytes_;
};

}  // namespace tileq
