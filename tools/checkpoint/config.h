#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/checkpoint/json_file.h"
#include "tools/models/architecture.h"

namespace tileq {

struct Config {
  Hyperparameters shape;
  bool tied_embeddings = false;
  // Llama 3's or LongRoPE's, by the name of their tensor.
  std::map<std::string, std::vector<float>> rope_divisors;
};

// Reads config.json, refusing any setting that would make our graph differ from transformers'.
Config parse_config(const Json& json);

}  // namespace tileq
