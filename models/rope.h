// Rotary position embeddings: their GGUF keys, and the angles that follow from them.
#pragma once

#include <span>

#include "ggml/graph.h"
#include "models/architecture.h"

namespace tileq {

// Reading needs the head size and the context of `shape`.
void read_rope_keys(const Metadata& metadata, Hyperparameters& shape);
void write_rope_keys(const Hyperparameters& shape, Metadata& metadata);

// What YaRN scales the turned values by. Some configs give the logarithm a `weight`.
double yarn_magnitude(double factor, double weight = 1);

// For a run of `context` positions. Each pair's frequency is divided by its entry in `divisors`.
op::Angles rope_angles(const Hyperparameters& shape, int64_t context,
                       std::span<const float> divisors);

}  // namespace tileq
