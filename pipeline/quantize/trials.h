// Measures sensitivities. Each tensor in turn is quantized, with all else left as it is, and a
// short text is run through the rest of the model.
#pragma once

#include "ggml/model_data.h"
#include "pipeline/calibrate/stage_runner.h"
#include "pipeline/quantize/sensitivities.h"

namespace tileq {

using OnStage = std::function<void(int64_t done, int64_t stages)>;
// The tensors to try, by name, each with its importances if it has any.
using Trials = std::map<std::string, std::vector<float>>;

// All whose type a budget could choose, whatever the recipe. They have no importances yet.
Trials possible_trials(const ModelData& model);

struct TrialOptions {
  const Calibration* calibration = nullptr;  // If not null, tensors are tried with its feedback.
  size_t most_runs = 16;                     // See PerturbedRuns.
  OnStage progress{};
};

// The starts of a few chunks, spread over the text.
Chunks probe_from(const Chunks& text);
// As many tokens, which the model writes.
Chunks probe_written_by(const ModelData& model, const Backend& backend);

Sensitivities measure_sensitivities(const ModelData& model, const Trials& trials,
                                    const Calibration& probe, const TrialOptions& options = {});

}  // namespace tileq
