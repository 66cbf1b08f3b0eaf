// Each kernel serves all layouts, and branches to the matrix's own to unpack. All of a block's
// threads branch alike, so that costs a few instructions, and the rest is compiled only once.
#pragma once

#include "backends/cuda/kernels/simt.h"
#include "backends/cuda/layout_list.h"

namespace tileq::cuda::TILEQ_TARGET {

template <int kBranch>
struct LayoutAt {
  static constexpr Layout kLayout = kLayouts.all[kBranch];

  // Device code can use a constant's value, but not its address.
  static constexpr Layout layout() {
    constexpr Layout kCopy = kLayout;
    return kCopy;
  }
};

struct EveryLayout {
  static constexpr bool serves(const Layout& /*layout*/) { return true; }
};

template <class Family, int kFirst, int kEnd>
inline constexpr bool kServesAny = [] {
  for (int i = kFirst; i < kEnd; ++i) {
    if (Family::serves(kLayouts.all[i])) return true;
  }
  return false;
}();

// Calls visit(LayoutAt<branch>()), which has to be in the range and one that Family::serves.
template <class Family, int kFirst, int kEnd, class Visit>
TILEQ_DEVICE void visit_layout(int branch, const Visit& visit) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
    visit(LayoutAt<kFirst>());
  } else {
    constexpr bool kInLower = kServesAny<Family, kFirst, kMiddle>;
    constexpr bool kInUpper = kServesAny<Family, kMiddle, kEnd>;
    if constexpr (kInLower) {
      if (!kInUpper || branch < kMiddle)
        return visit_layout<Family, kFirst, kMiddle>(branch, visit);
    }
    if constexpr (kInUpper) visit_layout<Family, kMiddle, kEnd>(branch, visit);
  }
}

// These are for a whole block. The first leaves the waiting to its caller.
TILEQ_DEVICE void request_book(const MatrixView& matrix) {
  TILEQ_ROLLED
  for (int at = 16 * thread_index(); at < matrix.book_bytes; at += 16 * block_threads()) {
    copy_async(shared_memory() + at, matrix.book + at);
  }
  commit_copies();
}

TILEQ_DEVICE void fetch_book(const MatrixView& matrix) {
  if (matrix.book_bytes == 0) return;
  request_book(matrix);
  wait_copies<0>();
  sync_block();
}

}  // namespace tileq::cuda::TILEQ_TARGET
