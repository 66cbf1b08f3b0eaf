#pragma once

namespace tileq {

// What op::Map makes of a value a, the second input's value b, and its parameter p. Device code
// includes this file, so it includes nothing.
enum class Function {
  kScale,    // p * a
  kSoftCap,  // p * tanh(a / p)
  kGelu,     // In the tanh form.
  kAdd,
  kMultiply,
  kSwiglu,         // silu(a) * b
  kGeglu,          // gelu(a) * b
  kSigmoidGate,    // sigmoid(a) * b
  kClampedSwiglu,  // g * sigmoid(kClampedSwigluSlope * g) * (clamp(b, -p, p) + 1), g = min(a, p)
};

inline constexpr float kClampedSwigluSlope = 1.702F;

}  // namespace tileq
