// Some quantized sources fit a type that every engine reads, with nothing rounded again.
#pragma once

#include "pipeline/monitor.h"
#include "pipeline/quantize/quantize.h"

namespace tileq {

// Both give Q4_0 to symmetric 4-bit tensors whose groups are whole blocks of it, once they have
// read that every scale fits fp16. They log what they find.

// Those that the recipe would quantize to Q4_0, or may under a budget.
ModelData repacked_for(const Recipe& recipe, bool has_budget, ModelData source, int threads,
                       Monitor& monitor);
// Those that the model is published with. One whose scales do not fit becomes F32.
ModelData repacked_for_engines(ModelData source, int threads, Monitor& monitor);

// Says which published tensors stay exact, and how the others could.
void report_published(const Quantization& quantization, Monitor& monitor);

}  // namespace tileq
