// What quantize says about its plan and its result.
#pragma once

#include "pipeline/jobs/quantize.h"

namespace tileq {

// Fallbacks, and whatever in the plan may surprise.
void report_plan(const Quantization& quantization, const Recipe& recipe, const ModelData& source,
                 Monitor& monitor);
// Tensors that an imatrix leaves without importances.
void report_gaps(const Quantization& quantization, Monitor& monitor);
void report_shards(const Quantization& quantization, const Shards& shards,
                   const QuantizeOptions& options, Monitor& monitor);

// Those that run the model. `is_known` says that tileq runs its architecture.
std::vector<std::string> engines_for(const ModelData& model, bool is_known);

// The fields that follow from the plan, and the errors of the tensors written so far.
QuantizeResult summarize(const Quantization& quantization, const ModelData& source,
                         const Shards& shards, const std::string& output);

}  // namespace tileq
