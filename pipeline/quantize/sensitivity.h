// What each tensor's type costs in KL divergence, by trial.
//
// Each tensor in turn is quantized to one type, with all else left as it is, and a short text is
// run through the rest of the model. Divergence grows in step with squared error, so the costs of
// the other types follow from their errors on a sample of rows.
#pragma once

#include "pipeline/calibrate/layerwise.h"
#include "pipeline/quantize/budget.h"
#include "pipeline/quantize/quantize.h"

namespace tileq {

struct Trial {
  const Format* probe;  // The type to try. It is among the offers.
  std::vector<Offer> offers;
  std::vector<float> importance{};
};

using OnStage = std::function<void(int64_t done, int64_t stages)>;
using Trials = std::map<std::string, Trial>;

// Fills in the cost of every offer. With `calibration`, tensors are tried with its feedback.
void measure_costs(const ModelData& model, const Calibration& probe, const Calibration* calibration,
                   const EncodeOptions& options, Trials& trials, const OnStage& progress);

}  // namespace tileq
