#pragma once

#include "pipeline/quantize/fit_work.h"
#include "pipeline/quantize/output_writer.h"

namespace tileq {

// Some rows of the source's tensor `index`.
struct RowRange {
  size_t index;
  int64_t first;
  int64_t end;
};

// Whole bundles of the interleaved types, and whole vectors of rows for an encoder.
inline constexpr int64_t kRowsTogether = 16;

// Fits ranges of rows for all the outputs that lack them, once for each type. The first rank writes
// a whole tensor straight to its file. All else reaches it through the work folder.
class Fitter {
 public:
  // It keeps references to all of these.
  Fitter(const ModelData& source, std::deque<OutputWriter>& writers, const WriteOptions& options,
         Forecast& forecast);

  // Whether any output lacks the tensor, and would make it with feedback or else without.
  bool is_wanted(size_t index, bool with_feedback) const;
  bool is_fitted(size_t index) const;
  int64_t output_bytes() const;
  int64_t output_bytes(size_t index) const;

  void plan(const RowRange& range, bool with_feedback);
  // In the units of fitting_cost.
  double cost(const RowRange& range) const;
  // For the outputs that take feedback, which may be empty even so, or else for the others.
  void fit(const RowRange& range, const LayerwiseCalibration::Stack& feedback, bool with_feedback);

  // These are for the first rank.
  void share(size_t index);
  void collect(bool counts_as_resumed = false);
  // An earlier run's rows of unfinished tensors may be in other ranges, or from unchecked bytes.
  void drop_leftovers() { rows_.remove_all(); }

  // The output that was being fitted when an error came. It may be null.
  const OutputWriter* busy() const { return busy_; }

 private:
  std::vector<OutputWriter*> takers(size_t index, bool with_feedback) const;
  Work work_of(OutputWriter& writer, const RowRange& range) const;
  void fit_to_folder(OutputWriter& writer, const RowRange& range);

  const ModelData& source_;
  std::deque<OutputWriter>& writers_;
  const WriteOptions& options_;
  Forecast& forecast_;
  FittedRows rows_;
  const OutputWriter* busy_ = nullptr;
};

}  // namespace tileq
