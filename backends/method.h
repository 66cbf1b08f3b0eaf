// The three ways to multiply that every backend has.
#pragma once

#include <array>
#include <string_view>

#include "quants/format.h"

namespace tileq {

enum class Method {
  kFloat,   // Weights and activations as floats: fp32 on a CPU, and fp16 on a GPU.
  kDirect,  // Exact int8 weights, with a scale applied after each group.
  kFolded,  // Group scales are multiplied into the int8 weights first. For many tokens.
};

inline constexpr std::array kMethods = {Method::kDirect, Method::kFolded, Method::kFloat};

constexpr std::string_view method_name(Method method) {
  constexpr std::array<std::string_view, 3> kNames = {"float", "direct", "folded"};
  return kNames.at(static_cast<size_t>(method));
}

// Folding and its coarser activations add about as much KL divergence as 6-bit weights do. It is
// spent where ik_llama.cpp spends it, so that no type is less accurate here than there.
// A tile takes GPTQ's weights as they are, and pays if their scales outlast a slice.
constexpr bool folds_by_default(const Coding& coding) {
  if (coding.has<RealLevels>()) return true;
  if (coding.has<FloatScales>()) {
    return coding.code_bits() < 8 && coding.get<FloatScales>().weights > kSliceWeights;
  }
  return coding.has_integer_scales() &&
         (coding.has_table() || coding.has_codewords() || coding.code_bits() < 4);
}

}  // namespace tileq
