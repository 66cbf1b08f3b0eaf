#pragma once

#include "pipeline/quantize/quantize.h"

namespace tileq {

// Gives the output matrix, if it has no importances, those that the last norm implies, and those
// of the last feed-forward network. An imatrix seldom covers it, and a few of its inputs can be a
// hundred times the others.
void guess_output_importance(const ModelData& source, Quantization& quantization);

}  // namespace tileq
