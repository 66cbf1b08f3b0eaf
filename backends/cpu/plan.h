// Choosing how to multiply, apart from doing it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "backends/cpu/activations.h"
#include "backends/method.h"
#include "base/cpu.h"
#include "ggml/backend.h"

namespace tileq::cpu {

enum class Kernel {
  kFloats,
  kBfloats,    // In a BfloatTile, as many parts as Plan::weight_parts.
  kRegisters,  // Weights are unpacked to int8 as they are used.
  kTile,       // They are copied or folded into a Tile.
  kMatrixUnit  // That tile is multiplied by AMX.
};

struct Plan {
  Method method = Method::kFloat;
  Kernel kernel = Kernel::kFloats;
  ActivationSpec activations{};
  int weight_parts = 0;

  std::string_view name() const {
    return kernel == Kernel::kBfloats ? "bf16" : method_name(method);
  }
};

struct PlanRequest {
  Isa isa = Isa::kScalar;
  Precision precision = Precision::kFast;
  std::optional<Method> forced{};  // It is followed wherever the format allows it.
  bool sensitive = false;          // See op::Matmul.
  int64_t columns = kSpanWeights;
};

Plan choose_plan(const Format& format, const PlanRequest& request, int64_t tokens);

}  // namespace tileq::cpu
