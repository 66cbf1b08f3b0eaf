// Each engine's mixes. The first rule that applies to a tensor holds.
#pragma once

#include <span>

#include "models/mix_rule.h"

namespace tileq::mix {

struct EngineRules {
  std::span<const Rule> lowest;  // For presets of 1 and 2 bits. They come before an architecture's.
  std::span<const Rule> usual;
};

EngineRules llama_cpp_rules();
EngineRules ik_rules();
EngineRules interleaved_rules();  // ik_llama.cpp's, for the presets that have a plain twin.

}  // namespace tileq::mix
