#pragma once

#include <string>

#include "ggml/metadata.h"

namespace tileq {

// What --override-kv sets.
struct Override {
  // From KEY=TYPE:VALUE, where the type is int, float, bool or str.
  static Override parse(const std::string& text);
  // An integer key keeps its width, since engines insist on it. A new one is an i32.
  void apply(Metadata& metadata) const;

  std::string key;
  Value value;
};

}  // namespace tileq
