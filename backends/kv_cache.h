// What the backends' KV caches have in common: their size, and their saved form.
//
// Each sequence has a ring of slots, and position p is in slot p % slots. Without a window, the
// ring holds the whole context. The memory starts zeroed and stays finite, so a slot that a token
// does not see can be multiplied by zero.
#pragma once

#include <cstdint>

#include "ggml/state.h"

namespace tileq {

// Of one attention node's KV cache.
struct CacheShape {
  int64_t heads;
  int64_t head_size;
  int64_t window;    // 0 for none.
  int64_t name = 0;  // See op::Attention::cache_name.
};

class KvCache : public LayerState {
 public:
  static constexpr int64_t kSlotMultiple = 64;

  KvCache(const CacheShape& shape, const Limits& limits);

  int64_t slots() const { return slots_; }
  // How many positions a token sees at most. It is no more than slots().
  int64_t window() const { return window_; }

  int64_t name() const final { return shape_.name; }
  int64_t earliest(int64_t length) const final;
  int64_t saved_bytes(Extent extent) const final;

 protected:
  // Where one head's key and value at one slot lie, in bytes from the start of their sequence.
  struct Place {
    struct Vector {
      int64_t elements;
      int64_t element_stride;
      int64_t scales;  // Of q8_0.
      int64_t scale_stride;
    };
    Vector key;
    Vector value;
    int64_t exponents;
  };
  virtual Place place(int64_t head, int64_t slot) const = 0;

  // save() and load(), on one sequence's memory as the host sees it.
  void save_from(const uint8_t* memory, Extent extent, uint8_t* out) const;
  void load_into(uint8_t* memory, Extent extent, const uint8_t* bytes) const;

  const CacheShape& shape() const { return shape_; }
  int64_t groups() const;
  static int64_t element_bytes(CacheType type) { return type == CacheType::kQ8_0 ? 1 : 2; }

 private:
  int64_t first_held(Extent extent) const;
  int64_t record_bytes() const;
  template <class Move>
  void for_each_piece(Extent extent, const Move& move) const;

  CacheShape shape_;
  CacheType keys_;
  CacheType values_;
  int64_t window_;
  int64_t slots_;
};

}  // namespace tileq
