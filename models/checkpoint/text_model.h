// Finds the text model in a checkpoint that holds more: a vision tower, or prediction layers.
#pragma once

#include "models/checkpoint/config.h"
#include "models/checkpoint/safetensors.h"

namespace tileq {

// Where tileq knows only the model_type under text_config, this is that config, with the outer
// one's settings that concern it. Otherwise it is `json` itself.
Json text_config(const Json& json);

// Takes the other tensors out of `source`, and out of `config` the prediction layers that it only
// announces, or that the architecture does not carry.
void keep_text_model(Config& config, Safetensors& source);

}  // namespace tileq
