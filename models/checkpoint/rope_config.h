// RoPE's settings in config.json. A `config` must already have its head size and its context.
#pragma once

#include "models/checkpoint/config.h"

namespace tileq {

// The settings as transformers 5 gathers them under rope_parameters, from either its spelling or
// that of transformers 4.
Json rope_parameters(const Json& json, Config& config);
std::string rope_type(const Json& parameters);

// For a model that turns all of each head.
void parse_rope(const Json& parameters, Config& config);

// For one that heeds partial_rotary_factor, which is `usual_part` unless it is given.
void parse_partial_rope(Json parameters, double usual_part, Config& config);

// For one with rules of its own: it sets Rope::unrotated by turned_values first.
int64_t turned_values(const Json& parameters, int64_t head_size);
int64_t original_context(const Json& parameters, const Hyperparameters& shape);
void parse_rope_of_type(const std::string& type, const Json& parameters, Config& config);

}  // namespace tileq
