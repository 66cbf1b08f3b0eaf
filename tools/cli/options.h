#pragma once

#include <string>
#include <vector>

namespace tileq::cli {

// Runs the command that the words name. Without one, it prints the help and returns false.
bool run_command(const std::vector<std::string>& words);

}  // namespace tileq::cli
