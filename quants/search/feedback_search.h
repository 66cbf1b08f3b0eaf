#pragma once

#include <span>
#include <vector>

#include "quants/search/row_search.h"

namespace tileq::search {

// What the next `count` weights in the feedback's order would have to gain, to make up for the
// `errors` of all those before them.
Columns find_moves(const Kernels& kernels, const Feedback& feedback, std::span<const Lanes> errors,
                   int count);

// Chooses the terms of up to 16 rows, one in each lane, under error feedback. The scales above the
// groups come from the plain search. Each group's own is chosen when its turn comes, for the
// weights as the earlier errors have left them. Each thread needs its own.
class FeedbackSearch {
 public:
  // `importance` is the feedback's own. The other arguments must outlive the search.
  FeedbackSearch(const Settings& settings, const Feedback& feedback,
                 std::span<const float> importance);

  // One Terms for each span of each row, valid until the next call.
  std::span<const Terms> fit(std::span<const float> rows);
  const ErrorSums& sums() const { return sums_; }

 private:
  // `first` is the place in the order at which the group starts.
  void load_group(std::span<const float> rows, int64_t first);
  void fit_group(std::span<const float> rows, int64_t first);
  FreeFit fit_halves() const;

  Groups groups_;
  const Settings& settings_;
  const Coding& coding_;
  const Feedback& feedback_;
  int64_t columns_;
  int64_t spans_;
  RowSearch plain_;

  std::vector<Lanes> errors_;  // In the order of rounding.
  std::vector<Terms> terms_;
  GroupFactor factor_{};
  ErrorSums sums_;
};

}  // namespace tileq::search
