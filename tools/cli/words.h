// Turns a command line that was written for either peer into tileq's own.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tileq::cli {

// Whether the command's own option of that name takes a value. Empty if it has no such option.
using TakesValue = std::function<std::optional<bool>(const std::string& name)>;

// Drops the peers' harmless options with a note, and refuses their others and unknown ones.
std::vector<std::string> own_words(const std::string& command, std::span<const std::string> words,
                                   const TakesValue& takes_value);

}  // namespace tileq::cli
