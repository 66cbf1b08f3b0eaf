// Choosing how to multiply, apart from doing it.
#pragma once

#include <cstdint>
#include <optional>

#include "backends/cpu/activations.h"
#include "backends/method.h"
#include "base/cpu.h"
#include "ggml/backend.h"

namespace tileq::cpu {

struct Plan {
  Method method = Method::kFloat;
  ActivationSpec activations{};
  bool tiled = false;  // Always if folded. Direct weights are then copied to a tile.
};

// `forced` is followed wherever the format allows it.
Plan choose_plan(const Format& format, Isa isa, Precision precision, int64_t tokens,
                 std::optional<Method> forced = {});

}  // namespace tileq::cpu
