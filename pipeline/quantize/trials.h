// Measures sensitivities. Each tensor in turn is quantized, with all else left as it is, and a
// short text is run through the rest of the model.
#pragma once

#include "ggml/model_data.h"
#include "pipeline/calibrate/layerwise.h"
#include "pipeline/quantize/sensitivities.h"
#include "pipeline/sweep/late_checksums.h"
#include "pipeline/sweep/memory.h"

namespace tileq {

// The tensors to try, by name, each with its importances if it has any.
using Trials = std::map<std::string, std::vector<float>>;

// All whose type a budget could choose, whatever the recipe. They have no importances yet.
Trials possible_trials(const ModelData& model);

struct TrialOptions {
  const Calibration* calibration = nullptr;  // If not null, tensors are tried with its feedback.
  size_t most_runs = 16;                     // See PerturbedRuns.
  std::function<void(const Progress& progress)> progress{};
  MemoryCap cap{};
  LateChecksums* checksums = nullptr;

  WorkFolder* folder = nullptr;  // If null, the runs are kept in memory.
  std::string name{};            // It stands for all that the result follows from.
  bool resume = false;
  std::function<void(int64_t layers)> on_reused_layers{};
};

// The result depends neither on the cap nor on any stop.
Sensitivities measure_sensitivities(const ModelData& model, const Trials& trials,
                                    const Calibration& probe, const TrialOptions& options = {});
Estimate estimate_trials(const ModelData& model, const Trials& trials, const Calibration& probe,
                         const TrialOptions& options, bool with_time);

}  // namespace tileq
