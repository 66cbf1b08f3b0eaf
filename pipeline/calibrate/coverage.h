#pragma once

#include <map>
#include <string>
#include <vector>

#include "pipeline/monitor.h"

namespace tileq {

// For each stack of experts, by name, how many tokens each expert saw. Where that is not known,
// any number counts as 1.
using Coverage = std::map<std::string, std::vector<double>>;

// A line for the whole model, and a warning for each layer with experts that saw no token. Empty if
// there are no experts.
std::vector<std::string> coverage_report(const Coverage& coverage);
void report_coverage(const Coverage& coverage, Monitor& monitor);

}  // namespace tileq
