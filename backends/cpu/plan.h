// Choosing how to multiply, apart from doing it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "backends/cpu/activations.h"
#include "base/cpu.h"
#include "ggml/backend.h"

namespace tileq::cpu {

enum class Method {
  kFloat,   // Weights as fp32, and activations as they are.
  kDirect,  // Weights unpacked in registers, exactly. For few tokens.
  kFolded,  // Weights unpacked once into a tile with their group scales folded in. For many.
};

struct Plan {
  Method method = Method::kFloat;
  ActivationSpec activations{};
};

std::string_view method_name(Method method);

// `forced` is followed wherever the format allows it.
Plan choose_plan(const Format& format, Isa isa, Precision precision, int64_t tokens,
                 std::optional<Method> forced = {});

}  // namespace tileq::cpu
