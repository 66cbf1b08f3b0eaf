#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/cpu.h"
#include "quants/element.h"
#include "quants/format.h"
#include "quants/search/groups.h"

namespace tileq {

inline constexpr int kMaxEffort = 3;

using search::ErrorSums;

struct EncodeOptions {
  int effort = 1;  // 0 to kMaxEffort. Each step takes longer and leaves less error.
  // How much an error in each column matters. Empty means equally. Columns of zero importance are
  // still fitted, as if unweighted.
  std::span<const float> importance{};
  Isa isa = default_isa();  // Changes the speed, never the bytes.
  // Takes the place of `importance`, and must outlive the encoder.
  const Feedback* feedback = nullptr;
};

// Encodes rows of one length in one format. Safe to share between threads. Grouped formats are for
// importing, so they get no search.
class Encoder {
 public:
  Encoder(const Format& format, int64_t row_weights, const EncodeOptions& options = {});

  // Writes format.row_bytes() for each of the whole rows in `weights`. Refuses a weight that is not
  // finite or that the format cannot reach, naming its row as counted from `first_row`.
  ErrorSums encode(std::span<const float> weights, uint8_t* out, int64_t first_row = 0) const;

  // As it weighs the columns: all positive, and at most 1.
  std::span<const float> importance() const { return relative_importance_; }

 private:
  void check_row(std::span<const float> row, int64_t index) const;
  template <class Search>
  ErrorSums search_rows(Search search, int64_t at_once, std::span<const float> weights,
                        uint8_t* out) const;

  search::Settings settings_;
  const Format& format_;
  const Feedback* feedback_;
  std::vector<float> importance_;
  std::vector<float> relative_importance_;
  float largest_weight_;
};

}  // namespace tileq
