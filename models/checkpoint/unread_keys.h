#pragma once

#include <string>
#include <vector>

#include "models/checkpoint/config.h"

namespace tileq {

// The keys of a config that are switched on, but that its parser neither honours nor refuses, and
// that are not known to leave the maths alone. The config must be one that the parser accepts.
std::vector<std::string> unread_keys(Json json, const Architecture& architecture,
                                     const ModelType& type);

}  // namespace tileq
