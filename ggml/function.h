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

// gelu(a) is a * sigmoid(kGeluSlope * (a + kGeluCubic * a^3)).
inline constexpr float kGeluSlope = 1.5957691216F;  // 2 * sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F;
inline constexpr float kClampedSwigluSlope = 1.702F;

}  // namespace tileq
