#pragma once

#include <span>
#include <vector>

#include "quants/search/codewords/slice_feedback.h"

namespace tileq::search {

// Chooses the terms of up to 16 rows, one in each lane, for a format whose codes stand for several
// weights. Each thread needs its own.
//
// 1. A group's scale is estimated from the size of its weights, and the largest estimate sets the
//    scale of the block or row.
// 2. Each group tries the stored scales around its estimate, with the nearest codewords for each.
// 3. The scale of the block or row is fitted again, to the codewords that were chosen.
class CodewordSearch {
 public:
  // `importance` has a positive value for each column, and `feedback` may be null. The arguments
  // must outlive the search.
  CodewordSearch(const Settings& settings, const Format& format, const Feedback* feedback,
                 std::span<const float> importance);

  // One Terms for each span of each row, valid until the next call.
  std::span<const Terms> fit(std::span<const float> rows);
  const ErrorSums& sums() const { return sums_; }

 private:
  struct StoredScale {
    float size;
    float value;
    int code;
  };

  void load(std::span<const float> rows);
  void find_emphasis(const Lanes* x, int count, Lanes* out) const;
  Lanes estimate_scale(const Lanes* x, const Lanes* emphasis, const float* importance) const;
  void choose_block_scales();
  void fit_slice(int64_t place);
  void fit_group(const GroupTask& task, const Lanes& estimate, const Lanes& block_scale,
                 float multiple);
  void store_slice(int64_t first);
  Lanes refit(int64_t first) const;
  void finish_block(int64_t first);

  const Settings& settings_;
  const Coding& coding_;
  const Book& book_;
  const Feedback* feedback_;
  std::span<const float> importance_;
  int64_t columns_;
  int64_t spans_;
  int64_t block_weights_;                   // Under one scale: a span's, or the row's.
  std::vector<StoredScale> stored_scales_;  // By size.
  std::vector<float> relative_importance_;  // To the largest in the slice.
  std::vector<SliceFeedback> slice_feedback_;

  int rows_ = 0;
  std::vector<Lanes> weights_;
  Lanes inverse_squares_{};  // Of each row's root mean square.
  std::vector<Lanes> decoded_;
  std::vector<Lanes> errors_;  // In the feedback's order.
  std::vector<Lanes> block_scales_;
  GroupFit fit_{};
  std::vector<Terms> terms_;
  ErrorSums sums_;
};

}  // namespace tileq::search
