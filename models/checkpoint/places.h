// Where a checkpoint's tensors go in a GGUF file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tileq {

struct Module {
  std::string_view source;
  std::string_view gguf;
  bool transposed = false;  // GPT-2's Conv1D stores inputs by outputs.
};

struct Place {
  int64_t layer;  // -1 before the layers, and the largest int64 after them.
  const Module* module;
  bool is_bias;
  int32_t expert = -1;  // Its place in the stack of that name, if it is an expert's.

  // In the order of the file.
  bool operator<(const Place& other) const;
  std::string name() const;
};

// Nothing for a name that none of the architectures has.
std::optional<Place> place_of(std::string_view name);

Place embeddings_place();

// Old checkpoints saved constants that are computed from the config.
bool is_derived(std::string_view name);

}  // namespace tileq
