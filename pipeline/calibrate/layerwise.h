// Gathers the covariances of a model's matrices as a text sweeps through it, and turns them into
// feedback. Memory holds those of one part.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "ggml/model_data.h"
#include "pipeline/calibrate/coverage.h"
#include "pipeline/calibrate/matrix_inputs.h"
#include "pipeline/sweep/forecast.h"
#include "pipeline/sweep/part_runner.h"
#include "pipeline/sweep/relay.h"

namespace tileq {

struct Calibration {
  Chunks text;  // With any BOS in place.
  const Backend& backend;
  int threads = 1;
  Precision precision = Precision::kExact;  // Unless exact, the layers' weights are rounded.
};

// Called around each batch.
struct BatchCalls {
  std::function<void()> before = [] {};
  std::function<void()> after = [] {};
};

// Its functions take the parts of graph().
class LayerwiseCalibration {
 public:
  // For each matrix in a tensor. Null for an expert that saw no token, or is in another part.
  using Stack = std::vector<std::shared_ptr<const Feedback>>;
  using Feedbacks = std::map<std::string, Stack>;

  // Of the tensors `wanted`, it serves those that the model multiplies by. The model and the
  // calibration must outlive it.
  LayerwiseCalibration(const ModelData& model, const Calibration& calibration,
                       const std::set<std::string>& wanted);
  LayerwiseCalibration(const LayerwiseCalibration&) = delete;
  LayerwiseCalibration& operator=(const LayerwiseCalibration&) = delete;

  const Graph& graph() const { return graph_; }
  const TextBatches& text() const { return text_; }

  // The tensors that a part gives feedback for.
  std::vector<const Tensor*> served(const GraphPart& part) const;
  // At its peak.
  int64_t bytes(const GraphPart& part, int threads) const;
  // In multiply-adds, without the fit.
  Relay::Cost cost(const GraphPart& part) const;
  void plan(const GraphPart& part, Forecast& forecast) const;

  // Takes the whole text through the part. The bits do not depend on how the graph was cut.
  Feedbacks run(const GraphPart& part, TextRows& rows, Forecast& forecast,
                const BatchCalls& calls = {});
  // Of the parts so far.
  const Coverage& coverage() const { return coverage_; }

 private:
  bool is_head(const GraphPart& part) const { return part.stage + 1 == graph_.stages(); }
  std::vector<MatrixInputs*> inputs_of(const GraphPart& part) const;
  Work running(const GraphPart& part) const;
  Work factoring(const GraphPart& part, int threads) const;
  Feedbacks factor(const std::vector<MatrixInputs*>& inputs);

  const Calibration& calibration_;
  TextBatches text_;
  std::deque<MatrixInputs> inputs_;
  Graph graph_;
  std::map<NodeId, MatrixInputs*> by_watch_;  // Those that are wanted.
  Coverage coverage_;
};

}  // namespace tileq
