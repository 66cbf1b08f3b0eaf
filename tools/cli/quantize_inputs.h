// Turns quantize's options into what it works from, refusing and warning before any work.
#pragma once

#include "pipeline/calibrate/imatrix.h"
#include "pipeline/evaluate/chunks.h"
#include "pipeline/quantize/quantize.h"
#include "tools/cli/commands.h"

namespace tileq::cli {

Recipe parse_recipe(const QuantizeArguments& arguments);

// Without the entries that the options leave out. Refuses one that does not fit the model.
Imatrix load_imatrix(const QuantizeArguments& arguments, const ModelData& source);
void apply_imatrix(const Imatrix& imatrix, const QuantizeArguments& arguments,
                   Quantization& quantization);
void log_coverage(const Quantization& quantization);

Chunks load_calibration_text(const QuantizeArguments& arguments, const ModelData& source);

}  // namespace tileq::cli
