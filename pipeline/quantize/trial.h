#pragma once

#include "pipeline/quantize/quantize.h"
#include "pipeline/quantize/sensitivities.h"
#include "pipeline/sweep/parts.h"

namespace tileq {

// One use of one tensor, quantized coarsely to see what that costs. Tied embeddings have two.
struct Trial {
  std::string name;
  const Format* format;
  std::vector<float> importance;  // For each column of the matrices of its RowSample.

  // `stored` is the model's tensor, which the graph may view otherwise, such as a stack.
  static Trial of(const Tensor& stored);

  // The part's share of the tensor. Rows are encoded as they are read, so the guidance must outlive
  // the result. It also notes the importances of that share.
  Tensor quantized(const GraphPart::Weights& weights, const Tensor& stored,
                   const Guidance& guidance);
  // Once all shares have been quantized.
  void add_prices(const Tensor& stored, double divergence, Sensitivities& sensitivities) const;
};

inline constexpr int kTrialEffort = 0;
// Coarse enough for its effect to stand out of the arithmetic's own, and quick to fit.
const Format& usual_trial_format();

}  // namespace tileq
