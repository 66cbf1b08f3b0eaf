// Takes a text through a model one layer at a time, so that memory holds one layer and, for each
// token, only what later layers read.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "ggml/model_data.h"
#include "pipeline/calibrate/covariance.h"
#include "pipeline/calibrate/coverage.h"
#include "pipeline/calibrate/stage_runner.h"
#include "quants/feedback.h"

namespace tileq {

class LayerwiseCalibration {
 public:
  // For each matrix in a tensor. Null for an expert that saw no token.
  using Stack = std::vector<std::shared_ptr<const Feedback>>;
  using Feedbacks = std::map<std::string, Stack>;

  // Of the tensors `wanted`, it serves those that the model multiplies by. The model and the
  // calibration must outlive it.
  LayerwiseCalibration(const ModelData& model, const Calibration& calibration,
                       const std::set<std::string>& wanted);
  LayerwiseCalibration(const LayerwiseCalibration&) = delete;
  LayerwiseCalibration& operator=(const LayerwiseCalibration&) = delete;

  bool is_done() const { return inputs_.empty(); }
  // Runs the next of Graph::stages, and returns the feedback for its matrices.
  Feedbacks advance();
  // Of the stages so far.
  const Coverage& coverage() const { return coverage_; }

 private:
  // The rows that some matrices multiply.
  struct Input {
    std::vector<const Tensor*> matrices;
    int64_t rows_per_token = 1;
    float first_row_factor = 1;  // In each chunk.
    // Of the last chunk, with the expert of each. Their room is reserved before it runs.
    std::vector<float> rows;
    std::vector<int64_t> experts;
    std::vector<Covariance> sums;  // For each matrix in the stack.

    void add_rows(int threads);
  };

  void add_head_inputs(Input& input) const;
  Feedbacks factor(std::span<Input* const> inputs);

  const Calibration& calibration_;
  std::deque<Input> inputs_;  // Those still to come, in the order of their watches.
  Graph graph_;
  int64_t stage_ = 0;
  TextRows rows_;
  Coverage coverage_;
};

}  // namespace tileq
