#pragma once

#include <vector>

#include "tools/checkpoint/json_file.h"
#include "tools/models/architecture.h"

namespace tileq {

struct Config {
  Hyperparameters shape;
  bool tied_embeddings = false;
  std::vector<float> rope_divisors;  // Llama 3's, for rope_freqs.weight. Otherwise empty.
};

// Reads config.json, refusing any setting that would make our graph differ from transformers'.
Config parse_config(const Json& json);

}  // namespace tileq
