#pragma once

#include <span>
#include <vector>

#include "quants/search/groups.h"

namespace tileq::search {

// Chooses all the terms of a row. It keeps its memory from row to row, so each thread needs its
// own.
class RowSearch {
 public:
  // `importance` has a positive value for each column. Both arguments must outlive the search.
  RowSearch(const Settings& settings, std::span<const float> importance);

  // One Terms for each span, valid until the next call. The weights must be finite and in range.
  std::span<const Terms> fit(std::span<const float> row);

 private:
  void load(std::span<const float> row);
  void choose_float_scales();
  void try_units(float factor);
  void keep_if_better(int64_t first_group, int64_t end_group);
  void choose_codes(std::span<const float> row);

  const Settings& settings_;
  const Coding& coding_;
  std::span<const float> importance_;
  int64_t row_groups_;
  int span_groups_;
  int64_t unit_groups_;  // How many groups share a unit: a span's, or the row's.

  std::vector<float> w_;
  std::vector<Groups> groups_;
  std::vector<Lanes> units_;
  std::vector<Lanes> minimum_units_;
  std::vector<IntegerFit> fits_;
  std::vector<double> best_errors_;
  std::vector<Terms> terms_;
};

}  // namespace tileq::search
