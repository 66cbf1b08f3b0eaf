// A comparison of quants, as compare and a ladder's model card show it.
#pragma once

#include "pipeline/jobs/compare.h"
#include "tools/report/table.h"

namespace tileq {

// From the largest model to the smallest, after the base.
Table comparison_table(const CompareResult& result);

// KL divergence against size, as an SVG image. `name` is the base's, if it is empty.
std::string comparison_plot(const CompareResult& result, const std::string& name = "");

}  // namespace tileq
