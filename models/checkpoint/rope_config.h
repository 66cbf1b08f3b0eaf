#pragma once

#include "models/checkpoint/config.h"

namespace tileq {

// Reads RoPE's settings from config.json, in the spelling of transformers 4 or 5, into a config
// that already has its head size and its context.
void parse_rope(const Json& json, Config& config);

}  // namespace tileq
