// What a model's name says about it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ggml/model_data.h"

namespace tileq {

// Of "Qwen/Qwen2.5-7B-Instruct-v2", in that order. Those that a name lacks are empty.
struct ModelId {
  std::string organization;
  std::string name;  // All after the slash.
  std::string basename;
  std::string size_label;
  std::string finetune;
  std::string version;
};

// The number of `weights` tells a size from a context length, such as "128k".
ModelId parse_model_id(std::string_view id, int64_t weights);

// "smol-talk-v2" becomes "Smol Talk v2".
std::string title_of(std::string_view name);

// Such as "135M", or "8x7.2B" for eight experts.
std::string size_label_of(const ModelData& model);

}  // namespace tileq
