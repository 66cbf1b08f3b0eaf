#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/simd/intrinsics.h"
#include "base/simd/target.h"

TILEQ_BEGIN_AVX512
namespace tileq::simd {

// AVX-512 with VNNI. Scalar documents the float functions, and Avx2 those on bytes.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));

  static __m512i raw(Ints a) { return reinterpret_cast<__m512i>(a); }
  static Ints ints(__m512i a) { return reinterpret_cast<Ints>(a); }
  static __m128i load_16_bytes(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static __m256i load_32_bytes(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }

  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static Floats load(const Half* from) { return _mm512_cvtph_ps(load_32_bytes(from)); }
  static Floats load(const Bfloat* from) {
    return from_bits(ints(_mm512_cvtepu16_epi32(load_32_bytes(from))) << 16);
  }
  static void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
  static void store(Half* to, Floats value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
  // Permutes take a fraction of a gather's time.
  template <int kCount>
  static Ints look_up_words(const int32_t* table, Ints index) {
    constexpr int kHalf = kCount / 2;
    if constexpr (kCount == 32) {
      return ints(_mm512_permutex2var_epi32(raw(load_ints(table)), raw(index),
                                            raw(load_ints(table + kHalf))));
    } else {
      return ints(_mm512_mask_blend_epi32(_mm512_test_epi32_mask(raw(index), raw(splat(kHalf))),
                                          raw(look_up_words<kHalf>(table, index)),
                                          raw(look_up_words<kHalf>(table + kHalf, index))));
    }
  }

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static Floats abs(Floats a) { return _mm512_abs_ps(a); }

  static Ints round(Floats a) { return ints(_mm512_cvtps_epi32(a)); }
  static Floats to_floats(Ints a) { return _mm512_cvtepi32_ps(raw(a)); }
  static Floats from_bits(Ints a) { return reinterpret_cast<Floats>(a); }

  static uint32_t lanes_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
  static float sum_lanes(Floats a) { return _mm512_reduce_add_ps(a); }
  static float max_lane(Floats a) { return _mm512_reduce_max_ps(a); }

  static Ints splat(int32_t value) { return ints(_mm512_set1_epi32(value)); }
  static Ints load_ints(const void* from) { return ints(_mm512_loadu_si512(from)); }
  static void store_ints(void* to, Ints a) { _mm512_storeu_si512(to, raw(a)); }
  static Ints load_signed_bytes(const void* from) {
    return ints(_mm512_cvtepi8_epi32(load_16_bytes(from)));
  }
  static void store_signed_bytes(void* to, Ints a) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(raw(a)));
  }
  static void store_low_halves(void* to, Ints a) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(raw(a)));
  }
  static Ints load_parts(const uint8_t* from, int64_t stride) {
    __m512i all = _mm512_castsi128_si512(load_16_bytes(from));
    all = _mm512_inserti32x4(all, load_16_bytes(from + stride), 1);
    all = _mm512_inserti32x4(all, load_16_bytes(from + 2 * stride), 2);
    return ints(_mm512_inserti32x4(all, load_16_bytes(from + 3 * stride), 3));
  }
  static void store_parts(uint8_t* to, int64_t stride, Ints a) {
    store_as(to, _mm512_castsi512_si128(raw(a)));
    store_as(to + stride, _mm512_extracti32x4_epi32(raw(a), 1));
    store_as(to + 2 * stride, _mm512_extracti32x4_epi32(raw(a), 2));
    store_as(to + 3 * stride, _mm512_extracti32x4_epi32(raw(a), 3));
  }
  static void transpose_parts(Ints (&words)[4]) {
    const __m512i pairs[4] = {_mm512_unpacklo_epi32(raw(words[0]), raw(words[1])),
                              _mm512_unpacklo_epi32(raw(words[2]), raw(words[3])),
                              _mm512_unpackhi_epi32(raw(words[0]), raw(words[1])),
                              _mm512_unpackhi_epi32(raw(words[2]), raw(words[3]))};
    for (int i = 0; i < 4; i += 2) {
      words[i] = ints(_mm512_unpacklo_epi64(pairs[i], pairs[i + 1]));
      words[i + 1] = ints(_mm512_unpackhi_epi64(pairs[i], pairs[i + 1]));
    }
  }
  static uint64_t top_bits(Ints a) { return _mm512_movepi8_mask(raw(a)); }
  static Ints shift_left(Ints a, int bits) { return ints(_mm512_slli_epi32(raw(a), bits)); }
  static Ints shift_right(Ints a, int bits) { return ints(_mm512_srli_epi32(raw(a), bits)); }
  static Ints add_bytes(Ints a, Ints b) { return ints(_mm512_add_epi8(raw(a), raw(b))); }
  static Ints subtract_bytes(Ints a, Ints b) { return ints(_mm512_sub_epi8(raw(a), raw(b))); }
  static Ints multiply(Ints a, Ints b) { return ints(_mm512_mullo_epi32(raw(a), raw(b))); }
  static Ints interleave(Ints a, Ints b, int half) {
    return ints(half == 0 ? _mm512_unpacklo_epi8(raw(a), raw(b))
                          : _mm512_unpackhi_epi8(raw(a), raw(b)));
  }

  static constexpr int kTableBytes = 16;
  static constexpr bool kWrapsIndex = true;
  static Ints load_table(const void* from) {
    return ints(_mm512_broadcast_i32x4(load_16_bytes(from)));
  }
  static Ints look_up(Ints table, Ints index) {
    return ints(_mm512_shuffle_epi8(raw(table), raw(index)));
  }
  static Floats look_up_floats(const float* table, Ints index) {
    return _mm512_permutexvar_ps(raw(index), load(table));
  }
  static Ints select_bytes(Ints flags, int bit, Ints clear, Ints set) {
    const __m512i mask = _mm512_set1_epi8(static_cast<char>(1 << bit));
    return ints(
        _mm512_mask_blend_epi8(_mm512_test_epi8_mask(raw(flags), mask), raw(clear), raw(set)));
  }
  // The bits of `set` where `mask` has them, else those of `clear`.
  static Ints select_bits(Ints mask, Ints clear, Ints set) {
    return ints(_mm512_ternarylogic_epi32(raw(set), raw(clear), raw(mask), 0xE4));
  }
  static Ints where_bits(const uint8_t* bits, int64_t /*first*/, Ints value) {
    return ints(_mm512_maskz_mov_epi32(load_as<uint16_t>(bits), raw(value)));
  }
  static Ints select_lanes(const uint8_t* bits, int64_t /*first*/, Ints clear, Ints set) {
    return ints(_mm512_mask_blend_epi32(load_as<uint16_t>(bits), raw(clear), raw(set)));
  }
  static Ints select_by_sign(Ints flags, Ints clear, Ints set) { return flags < 0 ? set : clear; }
  static Ints where_byte_bits(const uint8_t* bits, Ints value) {
    return ints(_mm512_maskz_mov_epi8(load_as<uint64_t>(bits), raw(value)));
  }

  // A lane's partial sum is one int32.
  static constexpr bool kSplitSums = false;
  static constexpr bool kSignedDots = false;
  static Ints dot_step(Ints partial, Ints unsigned_bytes, Ints signed_bytes) {
    // Given the intrinsic, GCC 12 copies and spills the accumulators of a register tile.
    asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(unsigned_bytes), "v"(signed_bytes));
    return partial;
  }
  static Ints widen(Ints partial) { return partial; }

  static constexpr bool kDotsPairs = true;
  static Ints dot_pairs(Ints sum, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  static Ints weigh_differences(Ints a, Ints b, Ints fractions) {
    return ints(_mm512_mulhrs_epi16(_mm512_sub_epi16(raw(a), raw(b)), raw(fractions)));
  }

  // AvxVnni documents these.
  static Ints in_both_halves(Ints a) {
    return ints(_mm512_shuffle_epi8(
        raw(a), _mm512_set4_epi32(0x0D0C0D0C, 0x09080908, 0x05040504, 0x01000100)));
  }
  static Ints multiply_add_halves(Ints a, Ints b, Ints c) {
    return ints(_mm512_add_epi16(_mm512_mullo_epi16(raw(a), raw(b)), raw(c)));
  }
  static Ints scale_bytes(Ints bytes, int stretch, Ints fractions) {
    const Ints pick_even = splat(0x00010001 << stretch);
    const __m512i even =
        _mm512_mulhrs_epi16(_mm512_maddubs_epi16(raw(pick_even), raw(bytes)), raw(fractions));
    const __m512i odd =
        _mm512_mulhrs_epi16(_mm512_maddubs_epi16(raw(pick_even << 8), raw(bytes)), raw(fractions));
    return ints(_mm512_mask_shuffle_epi8(
        even, 0xAAAAAAAAAAAAAAAA, odd,
        _mm512_set4_epi32(0x0E000C00, 0x0A000800, 0x06000400, 0x02000000)));
  }
};

// Its multiply-add takes lanes that are two bf16 each, and adds both products.
struct Avx512BfloatDots : Avx512 {
  static Floats fma(Floats a, Floats b, Floats c) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
};

struct Avx512Vbmi : Avx512 {
  // Looks up the low six bits of each byte of `index` in a table of 64. In assembly, so that it can
  // share a target region with code for CPUs that lack it.
  static constexpr int kTableBytes = 64;
  static Ints load_table(const void* from) { return load_ints(from); }
  static Ints look_up(Ints table, Ints index) {
    Ints found;
    asm("vpermb %2, %1, %0" : "=v"(found) : "v"(index), "v"(table));
    return found;
  }
  // A look-up in 2^kBits bytes. The index's bits above the eighth are 64-bit masks, one after
  // another.
  template <int kBits>
  TILEQ_INLINE static Ints look_up_wide(const uint8_t* table, Ints index, const uint8_t* masks) {
    if constexpr (kBits == 7) {
      asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(load_ints(table)), "v"(load_ints(table + 64)));
      return index;
    } else if constexpr (kBits == 8) {
      const __mmask64 upper = _mm512_movepi8_mask(raw(index));
      return look_up_where(upper, table + 128, look_up_where(_knot_mask64(upper), table, index));
    } else {
      const Ints lower = look_up_wide<kBits - 1>(table, index, masks);
      const Ints upper = look_up_wide<kBits - 1>(table + (1 << (kBits - 1)), index, masks);
      return ints(_mm512_mask_blend_epi8(load_as<uint64_t>(masks + int64_t{8} * (kBits - 9)),
                                         raw(lower), raw(upper)));
    }
  }
  // Byte j of a lane gets nibble j of the lane's half 0 or 1, under whatever lies above it.
  static Ints spread_nibbles(Ints a, int half) {
    const __m512i bits = _mm512_set1_epi64(0x2C2824200C080400 + half * 0x1010101010101010);
    Ints spread;
    asm("vpmultishiftqb %2, %1, %0" : "=v"(spread) : "v"(bits), "v"(a));
    return spread;
  }

 private:
  // In a table of 128. The other bytes keep their index.
  static Ints look_up_where(__mmask64 where, const uint8_t* table, Ints index) {
    asm("vpermi2b %2, %1, %0%{%3%}"
        : "+v"(index)
        : "v"(load_ints(table)), "vm"(load_ints(table + 64)), "Yk"(where));
    return index;
  }
};

}  // namespace tileq::simd
TILEQ_END_TARGET
