// A text on its way through a model, beside runs of it in which one tensor was quantized.
//
// Taking each such run to the end would cost the square of the depth. But small perturbations add
// up, and among those that look alike, their sizes tell what they will cost. So once there are too
// many runs, the two most alike become one that has the sum of their perturbations. Each keeps a
// share of it, by its size.
#pragma once

#include "ggml/bytes.h"
#include "pipeline/sweep/batches.h"
#include "pipeline/sweep/text_rows.h"

namespace tileq {

class PerturbedRuns {
 public:
  struct Share {
    size_t trial;
    double fraction;  // Of the divergence that its run ends with.
  };
  struct Run {
    int64_t number;  // It names the rows.
    TextRows rows;
    std::vector<Share> shares;
    double age = 1;  // In stages; the mean of its trials.
  };

  // At most `most_runs` go on from one stage to the next. It keeps references to the first three.
  PerturbedRuns(const GraphParts& parts, const TextBatches& text, WorkFolder& folder,
                std::string name, size_t most_runs);
  PerturbedRuns(const PerturbedRuns&) = delete;
  PerturbedRuns& operator=(const PerturbedRuns&) = delete;

  // Between these two, the caller takes all runs through the stage. Call the second only once the
  // result of state() is safe, since it removes what an earlier state needs.
  void begin_stage(int64_t stage);
  void end_stage(int64_t stage);
  // A run that is the base so far. It returns its index, which holds until the next stage.
  size_t start(size_t trial);

  TextRows& base() { return base_; }
  std::vector<Run>& perturbed() { return runs_; }

  std::string state() const;
  // From the state before that stage. It changes nothing if any rows are missing.
  bool restore(std::string_view state, int64_t stage);

 private:
  Run new_run();
  std::vector<float> residual_of(const TextRows& rows, int64_t stage) const;
  Run merged(const Run& to, const Run& from, double fraction, int64_t stage);
  void merge_surplus(int64_t stage);

  const GraphParts& parts_;
  const TextBatches& text_;
  std::string name_;
  size_t most_runs_;
  TextRows base_;
  std::vector<Run> runs_;
  std::vector<TextRows> retired_;
  int64_t next_number_ = 0;
};

}  // namespace tileq
