#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "models/checkpoint/json_file.h"

namespace tileq {

struct Config {
  Hyperparameters shape;
  bool tied_embeddings = false;
  std::set<std::string_view> biased;  // The modules that have a bias, by their GGUF names.
  // Of RoPE's frequencies, by the name of their tensor.
  std::map<std::string, std::vector<float>> rope_divisors;
  std::string weights_file;  // Empty unless the config names it.
  std::vector<std::string> warnings;
};

// Reads config.json, refusing any setting that would make our graph differ from transformers'.
Config parse_config(const Json& json);

}  // namespace tileq
