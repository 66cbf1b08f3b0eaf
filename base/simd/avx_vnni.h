#pragma once

#include <cstdint>

#include "base/simd/avx2.h"

TILEQ_BEGIN_AVX2
namespace tileq::simd {

// AVX2 with dot products that sum in int32. Those two instructions are in assembly.
struct AvxVnni : Avx2 {
  static constexpr bool kSplitSums = false;
  static Ints dot_step(Ints partial, Ints unsigned_bytes, Ints signed_bytes) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(unsigned_bytes), "x"(signed_bytes));
    return partial;
  }
  static Ints dot_pairs(Ints sum, Ints a, Ints b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
  static Ints widen(Ints partial) { return partial; }

  // a * b + c in each 16-bit half, wrapping.
  static Ints multiply_add_halves(Ints a, Ints b, Ints c) {
    return ints(_mm256_add_epi16(_mm256_mullo_epi16(raw(a), raw(b)), raw(c)));
  }
  // Each signed byte times 2^stretch, times its half's fraction / 32768, rounded. That must fit.
  static Ints scale_bytes(Ints bytes, int stretch, Ints fractions) {
    const Ints pick_even = splat(0x00010001 << stretch);
    const __m256i even =
        _mm256_mulhrs_epi16(_mm256_maddubs_epi16(raw(pick_even), raw(bytes)), raw(fractions));
    const __m256i odd =
        _mm256_mulhrs_epi16(_mm256_maddubs_epi16(raw(pick_even << 8), raw(bytes)), raw(fractions));
    return (ints(even) & 0x00FF00FF) | ints(_mm256_slli_epi16(odd, 8));
  }
};

// The same, with those instructions in AVX-512VL's encoding.
struct AvxVnniEvex : AvxVnni {
  static Ints dot_step(Ints partial, Ints unsigned_bytes, Ints signed_bytes) {
    asm("%{evex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(unsigned_bytes), "x"(signed_bytes));
    return partial;
  }
  static Ints dot_pairs(Ints sum, Ints a, Ints b) {
    asm("%{evex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};

}  // namespace tileq::simd
TILEQ_END_TARGET
