// A text on its way through a model, beside runs of it in which one tensor was quantized.
//
// Taking each such run to the end would cost the square of the depth. But small perturbations add
// up, and among those that look alike, their sizes tell what they will cost. So once there are too
// many runs, the two most alike become one that has the sum of their perturbations. Each keeps a
// share of it, by its size.
#pragma once

#include "pipeline/calibrate/stage_runner.h"

namespace tileq {

class PerturbedRuns {
 public:
  struct Share {
    size_t trial;
    double fraction;  // Of the divergence that its run ends with.
  };
  struct Run {
    TextRows rows;
    std::vector<Share> shares;
    double age = 1;  // In stages; the mean of its trials.
  };

  // At most `most_runs` go on from one stage to the next.
  PerturbedRuns(const Chunks& text, size_t most_runs) : text_(text), most_runs_(most_runs) {}

  // For each stage, these three are called in this order. `start` may be called many times.
  void advance_perturbed(StageRunner& stage);
  void start(size_t trial, StageRunner& changed_stage);
  void advance_base(StageRunner& stage);

  const TextRows& base() const { return base_; }
  const std::vector<Run>& perturbed() const { return runs_; }

 private:
  void merge_surplus();

  const Chunks& text_;
  size_t most_runs_;
  TextRows base_;
  std::vector<Run> runs_;
};

}  // namespace tileq
