// Models of seeded noise, for measuring speed. No weight exists until it is read.
#pragma once

#include <cstdint>

#include "ggml/model_data.h"
#include "models/architecture.h"
#include "models/random_weights.h"

namespace tileq {

// Of any architecture, with the tensors that its graph needs, an output matrix, and a vocabulary of
// bytes and fillers that other engines accept too.
ModelData random_model(const Hyperparameters& shape, int64_t vocabulary);
// For an architecture with keys of its own.
ModelData random_model(const Metadata& keys, int64_t vocabulary);

// By Architecture::write_speed_keys, with 32,000 tokens. Refuses an architecture that has none,
// listing those that do.
ModelData speed_model_of(std::string_view architecture);

}  // namespace tileq
