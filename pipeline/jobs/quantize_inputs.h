// Turns quantize's options into what it works from, refusing and warning before any work.
#pragma once

#include "pipeline/calibrate/imatrix.h"
#include "pipeline/evaluate/chunks.h"
#include "pipeline/jobs/quantize.h"

namespace tileq {

Recipe parse_recipe(QuantizeOptions options, Monitor& monitor);
// The words of quantize that give this recipe, which names no file.
std::string recipe_words(const Recipe& recipe, const QuantizeOptions& options);

// For an architecture whose gates other engines want fused: also those that the recipe makes agree.
ModelData with_gates_fused(ModelData source, const Recipe& recipe);

// Without the entries that the options leave out. Refuses one that does not fit the model.
Imatrix load_imatrix(const QuantizeOptions& options, const ModelData& source, Monitor& monitor);
void apply_imatrix(const Imatrix& imatrix, const QuantizeOptions& options,
                   Quantization& quantization);

Chunks load_calibration_text(const QuantizeOptions& options, const ModelData& source,
                             Monitor& monitor);

}  // namespace tileq
