#pragma once

#include <span>
#include <vector>

#include "quants/search/groups.h"

namespace tileq::search {

// Chooses all the terms of a row. It keeps its memory from row to row, so each thread needs its
// own.
class RowSearch {
 public:
  // `importance` has a positive value for each column. The settings must outlive the search.
  RowSearch(const Settings& settings, std::span<const float> importance);

  // One Terms for each span, valid until the next call. The weights must be finite and in range.
  std::span<const Terms> fit(std::span<const float> row);
  const ErrorSums& sums() const { return sums_; }

 private:
  void load(std::span<const float> row);
  void choose_float_scales();
  void choose_byte_scales();
  void choose_shared_scales(std::span<const float> row);
  void try_block_scales(float factor);
  void keep_if_better(size_t first_group, size_t end_group);
  void choose_codes();
  Terms& terms_of(size_t group) { return terms_[group * coding_.group_weights() / kSpanWeights]; }
  int place_of(size_t group) const { return static_cast<int>(group & (span_groups_ - 1)); }
  int groups_in(size_t batch) const;
  std::span<const float> part_of(std::span<const float> row, size_t batch) const;

  const Settings& settings_;
  const Coding& coding_;
  size_t row_groups_;
  size_t span_groups_;
  size_t block_groups_;            // How many groups share a block scale: a span's, or the row's.
  std::vector<float> importance_;  // Relative to the others under its scale.

  // A batch is 16 groups.
  std::vector<Groups> groups_;
  std::vector<Lanes> block_scales_;
  std::vector<Lanes> block_minimums_;
  std::vector<IntegerFit> fits_;
  std::vector<double> best_errors_;
  std::vector<Terms> terms_;
  ErrorSums sums_;
};

}  // namespace tileq::search
