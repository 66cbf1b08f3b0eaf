// The scale of a block that is longer than a group, and has only a few evenly spaced levels.
#pragma once

#include <span>

#include "quants/search/groups.h"

namespace tileq::search {

// An fp16. Weights that are already multiples of one, by the format's levels, get it back.
float fit_shared_scale(const Settings& settings, std::span<const float> weights,
                       std::span<const float> importance);

}  // namespace tileq::search
