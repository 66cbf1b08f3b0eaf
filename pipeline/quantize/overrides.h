#pragma once

#include <string>
#include <vector>

#include "ggml/metadata.h"

namespace tileq {

// What --override-kv sets.
struct Override {
  // From KEY=TYPE:VALUE, where the type is int, float, bool or str.
  static Override parse(const std::string& text);
  // Engines insist on each key's type, so an int takes the one that the key has, or usually has.
  void apply(Metadata& metadata) const;

  std::string key;
  Value value;
};

// Each text is a comma list, as in llama.cpp. Throws UsageError.
std::vector<Override> parse_overrides(const std::vector<std::string>& lists);

}  // namespace tileq
