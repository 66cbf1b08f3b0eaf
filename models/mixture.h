// The GGUF keys of a mixture in DeepSeek's manner: dense layers first, then routed experts beside
// shared ones, under a rule that the file states.
#pragma once

#include "models/hyperparameters.h"

namespace tileq {

// It follows read_size_keys. `usual` is for files that do not name their gating.
void read_mixture_keys(const Metadata& keys, Hyperparameters& shape, Gating usual);
// It follows write_size_keys.
void write_mixture_keys(const Hyperparameters& shape, Metadata& keys);

}  // namespace tileq
