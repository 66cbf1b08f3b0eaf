// What quantize says about its plan and its result.
#pragma once

#include "pipeline/quantize/quantize.h"

namespace tileq::cli {

// Fallbacks, and whatever in the plan may surprise.
void log_plan(const Quantization& quantization, const Recipe& recipe, const ModelData& source);

// Each tensor's type, the reason for it, and the size of the file.
std::string plan_table(const Quantization& quantization, const Shards& shards);

// Which engines run the result.
std::string engines_line(const Quantization& quantization, const ModelData& source);

// Sizes and errors by role.
std::string closing_table(const Quantization& quantization);

}  // namespace tileq::cli
