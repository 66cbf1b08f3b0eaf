#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/simd/intrinsics.h"
#include "base/simd/target.h"

TILEQ_BEGIN_AVX2
namespace tileq::simd {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));

  static __m256i raw(Ints a) { return reinterpret_cast<__m256i>(a); }
  static Ints ints(__m256i a) { return reinterpret_cast<Ints>(a); }
  static __m128i load_16_bytes(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }

  // Floats: see Scalar.

  static Floats splat(float value) { return _mm256_set1_ps(value); }
  static Floats load(const float* from) { return _mm256_loadu_ps(from); }
  static Floats load(const Half* from) { return _mm256_cvtph_ps(load_16_bytes(from)); }
  static Floats load(const Bfloat* from) {
    return from_bits(ints(_mm256_cvtepu16_epi32(load_16_bytes(from))) << 16);
  }
  static void store(float* to, Floats value) { _mm256_storeu_ps(to, value); }
  static void store(Half* to, Floats value) {
    store_as(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
  template <int kCount>
  static Ints look_up_words(const int32_t* table, Ints index) {
    return ints(_mm256_i32gather_epi32(table, raw(index & (kCount - 1)), 4));
  }

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Floats abs(Floats a) { return _mm256_andnot_ps(splat(-0.0F), a); }

  static Ints round(Floats a) { return ints(_mm256_cvtps_epi32(a)); }
  static Floats to_floats(Ints a) { return _mm256_cvtepi32_ps(raw(a)); }
  static Floats from_bits(Ints a) { return reinterpret_cast<Floats>(a); }

  // Exchanges each lane with the one 1, 2 or 4 away.
  static Floats swap_1(Floats a) { return _mm256_permute_ps(a, 0xB1); }
  static Floats swap_2(Floats a) { return _mm256_permute_ps(a, 0x4E); }
  static Floats swap_4(Floats a) { return _mm256_permute2f128_ps(a, a, 1); }

  static uint32_t lanes_above(Floats a, Floats b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
  }
  static float sum_lanes(Floats a) {
    a += swap_4(a);
    a += swap_2(a);
    return a[0] + a[1];
  }
  static float max_lane(Floats a) {
    a = max(a, swap_4(a));
    a = max(a, swap_2(a));
    return max(a, swap_1(a))[0];
  }

  // Bytes, four to a lane.

  static Ints splat(int32_t value) { return ints(_mm256_set1_epi32(value)); }
  static Ints load_ints(const void* from) {
    return ints(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
  }
  static void store_ints(void* to, Ints a) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), raw(a));
  }
  // One signed byte for each lane.
  static Ints load_signed_bytes(const void* from) {
    return ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
  }
  // The low byte of each lane, whose value must fit a signed one.
  static void store_signed_bytes(void* to, Ints a) {
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(raw(a)), _mm256_extracti128_si256(raw(a), 1));
    _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(words, words));
  }
  static void store_low_halves(void* to, Ints a) {
    const __m256i low = raw(a & 0xFFFF);
    store_as(to, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
  }
  // A vector's parts are its pieces of 16 bytes. These two have them `stride` apart.
  static Ints load_parts(const uint8_t* from, int64_t stride) {
    return ints(_mm256_set_m128i(load_16_bytes(from + stride), load_16_bytes(from)));
  }
  static void store_parts(uint8_t* to, int64_t stride, Ints a) {
    store_as(to, _mm256_castsi256_si128(raw(a)));
    store_as(to + stride, _mm256_extracti128_si256(raw(a), 1));
  }
  // In each part, word i of vector j changes places with word j of vector i.
  static void transpose_parts(Ints (&words)[4]) {
    const __m256i pairs[4] = {_mm256_unpacklo_epi32(raw(words[0]), raw(words[1])),
                              _mm256_unpacklo_epi32(raw(words[2]), raw(words[3])),
                              _mm256_unpackhi_epi32(raw(words[0]), raw(words[1])),
                              _mm256_unpackhi_epi32(raw(words[2]), raw(words[3]))};
    for (int i = 0; i < 4; i += 2) {
      words[i] = ints(_mm256_unpacklo_epi64(pairs[i], pairs[i + 1]));
      words[i + 1] = ints(_mm256_unpackhi_epi64(pairs[i], pairs[i + 1]));
    }
  }
  // The highest of each byte.
  static uint64_t top_bits(Ints a) { return static_cast<uint32_t>(_mm256_movemask_epi8(raw(a))); }
  static Ints shift_left(Ints a, int bits) { return ints(_mm256_slli_epi32(raw(a), bits)); }
  static Ints shift_right(Ints a, int bits) { return ints(_mm256_srli_epi32(raw(a), bits)); }
  static Ints add_bytes(Ints a, Ints b) { return ints(_mm256_add_epi8(raw(a), raw(b))); }
  static Ints add_halves(Ints a, Ints b) { return ints(_mm256_add_epi16(raw(a), raw(b))); }
  static Ints subtract_bytes(Ints a, Ints b) { return ints(_mm256_sub_epi8(raw(a), raw(b))); }
  // Of whole lanes, wrapping.
  static Ints multiply(Ints a, Ints b) { return ints(_mm256_mullo_epi32(raw(a), raw(b))); }
  // b in the lanes whose bit is set; else a.
  template <int kMask>
  static Ints blend_lanes(Ints a, Ints b) {
    return ints(_mm256_blend_epi32(raw(a), raw(b), kMask));
  }
  // Bytes of a and b in turn, from half 0 or 1 of each 16.
  static Ints interleave(Ints a, Ints b, int half) {
    return ints(half == 0 ? _mm256_unpacklo_epi8(raw(a), raw(b))
                          : _mm256_unpackhi_epi8(raw(a), raw(b)));
  }

  // A table of 16 bytes, and a look-up of each byte of `index` (0 to 15) in it. In every
  // wrapper, a lane whose index names its own bytes of `table` gets them, whatever the rest holds.
  static constexpr int kTableBytes = 16;
  static constexpr bool kWrapsIndex = true;  // An index up to 127 counts modulo the table's size.
  static Ints load_table(const void* from) {
    return ints(_mm256_broadcastsi128_si256(load_16_bytes(from)));
  }
  static Ints look_up(Ints table, Ints index) {
    return ints(_mm256_shuffle_epi8(raw(table), raw(index)));
  }
  // The float, of 16, that the low four bits of each lane name.
  static Floats look_up_floats(const float* table, Ints index) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), raw(index)),
                            _mm256_permutevar8x32_ps(load(table + 8), raw(index)),
                            from_bits(shift_left(index, 28)));
  }
  // For each byte, `set` where that byte of `flags` has the bit, else `clear`.
  static Ints select_bytes(Ints flags, int bit, Ints clear, Ints set) {
    // Given the intrinsics, GCC 12 adds a comparison to each blend.
    Ints chosen;
    asm("vpblendvb %3, %2, %1, %0"
        : "=x"(chosen)
        : "x"(clear), "x"(set), "x"(shift_left(flags, 7 - bit)));
    return chosen;
  }
  // `value` in the lanes whose bit, of 16 and from `first` on, is set; else zero. Reads four bytes.
  static Ints where_bits(const uint8_t* bits, int64_t first, Ints value) {
    const Ints lane_bits = {1, 2, 4, 8, 16, 32, 64, 128};
    return ((splat(load_as<int32_t>(bits + first / 8)) & lane_bits) == lane_bits) & value;
  }
  // Likewise, `set` or `clear`.
  static Ints select_lanes(const uint8_t* bits, int64_t first, Ints clear, Ints set) {
    const Ints to_top = Ints{31, 30, 29, 28, 27, 26, 25, 24} - static_cast<int32_t>(first);
    const __m256i flags = _mm256_sllv_epi32(raw(splat(load_as<int32_t>(bits))), raw(to_top));
    return select_by_sign(ints(flags), clear, set);
  }
  static Ints select_by_sign(Ints flags, Ints clear, Ints set) {
    Ints chosen;
    asm("vblendvps %3, %2, %1, %0" : "=x"(chosen) : "x"(clear), "x"(set), "x"(flags));
    return chosen;
  }
  // `value` in the bytes whose bit is set; else zero.
  static Ints where_byte_bits(const uint8_t* bits, Ints value) {
    const Ints spread =
        look_up(splat(load_as<int32_t>(bits)), Ints{0, 0, 1, 1, 2, 2, 3, 3} * 0x01010101);
    const __m256i byte_bits = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
    return ints(_mm256_cmpeq_epi8(raw(spread) & byte_bits, byte_bits)) & value;
  }

  // Dot products of unsigned and signed bytes. A lane's partial sum is two 16-bit halves here, one
  // for its first two bytes and one for its last two. Each pair of products must fit 16 bits; the
  // additions wrap, so only the final halves have to.
  static constexpr bool kSplitSums = true;
  static constexpr bool kSignedDots = false;  // If true, the first operand is signed too.
  static Ints dot_step(Ints partial, Ints unsigned_bytes, Ints signed_bytes) {
    const __m256i pairs = _mm256_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes));
    Ints sum = ints(_mm256_add_epi16(raw(partial), pairs));
    // Keeps the compiler from regrouping a chain into a tree, whose products spill.
    asm("" : "+x"(sum));
    return sum;
  }
  static constexpr bool kDotsPairs = true;
  static Ints dot_pairs(Ints sum, Ints a, Ints b) {
    sum = ints(_mm256_add_epi32(raw(sum), _mm256_madd_epi16(raw(a), raw(b))));
    asm("" : "+x"(sum));
    return sum;
  }
  static Ints weigh_differences(Ints a, Ints b, Ints fractions) {
    return ints(_mm256_mulhrs_epi16(_mm256_sub_epi16(raw(a), raw(b)), raw(fractions)));
  }
  // Partial sums as int32, alone or times a multiplier made by one of the two functions below.
  static Ints widen(Ints partial) { return widen(partial, splat(0x00010001)); }
  static Ints widen(Ints partial, Ints multiplier) {
    return ints(_mm256_madd_epi16(raw(partial), raw(multiplier)));
  }
  // The low half of each lane, in both.
  static Ints in_both_halves(Ints a) { return (a & 0xFFFF) | shift_left(a, 16); }
  static Ints load_multipliers(const void* signed_bytes) {
    const Ints bytes = ints(_mm256_set1_epi64x(load_as<int64_t>(signed_bytes)));
    const Ints spread = Ints{0, 1, 2, 3, 4, 5, 6, 7} * 0x01010101;
    return ints(_mm256_srai_epi16(raw(look_up(bytes, spread)), 8));
  }
};

}  // namespace tileq::simd
TILEQ_END_TARGET
