// Takes a text through a model one layer at a time, so that memory holds one layer and one row for
// each token.
#pragma once

#include <map>
#include <set>

#include "ggml/backend.h"
#include "ggml/model_data.h"
#include "pipeline/calibrate/covariance.h"
#include "pipeline/calibrate/coverage.h"
#include "pipeline/evaluate/chunks.h"
#include "quants/feedback.h"

namespace tileq {

struct Calibration {
  Chunks text;  // With any BOS in place.
  const Backend& backend;
  int threads = 1;
};

// One stage of a model's graph, ready to run.
class StageRunner {
 public:
  StageRunner(const Graph& stage, const Calibration& calibration);

  // Turns the rows of every token of the text into this stage's. They are empty before the first.
  // `after_chunk` is called as each chunk is done.
  void advance(std::vector<float>& rows, const std::function<void()>& after_chunk = {});

 private:
  const Calibration& calibration_;
  int64_t width_;
  std::unique_ptr<Program> program_;
};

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
    // Of the last chunk, with the expert of each. Their room is reserved before it runs.
    std::vector<float> rows;
    std::vector<int64_t> experts;
    std::vector<Covariance> sums;  // For each matrix in the stack.

    void add_rows(int threads);
  };
  using Key = std::pair<NodeId, bool>;  // Whether for experts, which come after their router.

  void add_head_inputs(Input& input) const;
  Feedbacks factor(std::span<Input* const> inputs);

  const Calibration& calibration_;
  std::map<Key, Input> inputs_;  // Those still to come.
  Graph graph_;
  int64_t stage_ = 0;
  std::vector<float> rows_;
  Coverage coverage_;
};

}  // namespace tileq
