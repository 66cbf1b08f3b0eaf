#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "base/half.h"

namespace tileq::simd {

// The float half of the SIMD interface, one lane wide. It defines what the wider wrappers do in
// each lane. Arithmetic and comparisons are plain operators.
struct Scalar {
  static constexpr int kLanes = 1;
  static constexpr int kRegisters = 16;
  using Floats = float;
  using Ints = int32_t;

  static Floats splat(float value) { return value; }
  template <class Element>
  static Floats load(const Element* from) {
    return to_float(*from);
  }
  static void store(float* to, Floats value) { *to = value; }
  static void store(Half* to, Floats value) { *to = to_half(value); }
  static Ints load_ints(const void* from) { return load_as<Ints>(from); }
  static void store_ints(int32_t* to, Ints value) { *to = value; }
  // Entry `index` modulo kCount, which is 32, 64 or 128.
  template <int kCount>
  static Ints look_up_words(const int32_t* table, Ints index) {
    return table[index & (kCount - 1)];
  }

  static Floats look_up_floats(const float* table, Ints index) { return table[index & 15]; }
  static Ints shift_right(Ints a, int bits) {
    return static_cast<Ints>(static_cast<uint32_t>(a) >> bits);
  }
  static Ints multiply(Ints a, Ints b) { return static_cast<Ints>(int64_t{a} * b); }  // Wrapping.

  // Fused on the wider sets, but not here: baseline x86 has no such instruction.
  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  // Both give b if either is NaN.
  static Floats min(Floats a, Floats b) { return a < b ? a : b; }
  static Floats max(Floats a, Floats b) { return a > b ? a : b; }
  static Floats abs(Floats a) { return std::fabs(a); }

  static Ints round(Floats a) { return static_cast<Ints>(std::lrint(a)); }
  static Floats to_floats(Ints a) { return static_cast<Floats>(a); }
  static Floats from_bits(Ints a) { return std::bit_cast<Floats>(a); }

  // Adds the products of the two int16 halves of a with those of b, wrapping. A wrapper has it only
  // where it is faster than two multiply-adds of floats, and says so in kDotsPairs.
  static Ints dot_pairs(Ints sum, Ints a, Ints b) {
    const int low = static_cast<int16_t>(a) * static_cast<int16_t>(b);
    const int high = (a >> 16) * (b >> 16);
    return static_cast<Ints>(int64_t{sum} + low + high);
  }

  // For each int16 half, (a - b) * fraction / 2^15, rounded. The difference must fit.
  static Ints weigh_differences(Ints a, Ints b, Ints fractions) {
    const auto half = [&](int bit) {
      const int difference = static_cast<int16_t>(a >> bit) - static_cast<int16_t>(b >> bit);
      return (difference * static_cast<int16_t>(fractions >> bit) + 0x4000) >> 15;
    };
    return (half(0) & 0xFFFF) | half(16) << 16;
  }

  // A bit for each lane in which a > b.
  static uint32_t lanes_above(Floats a, Floats b) { return a > b ? 1 : 0; }
  static float sum_lanes(Floats a) { return a; }
  static float max_lane(Floats a) { return a; }
};

}  // namespace tileq::simd
