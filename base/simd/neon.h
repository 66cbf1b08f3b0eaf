#pragma once

#include <arm_neon.h>

#include <cstdint>

#include "base/half.h"
#include "base/simd/target.h"

TILEQ_BEGIN_NEON
namespace tileq::simd {

// NEON with the dot-product instructions. Scalar documents the float functions, and Avx2 and
// AvxVnni those on bytes.
struct Neon {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 32;
  using Floats = float32x4_t;
  using Ints = int32x4_t;

  static uint8x16_t bytes(Ints a) { return vreinterpretq_u8_s32(a); }
  static int16x8_t halves(Ints a) { return vreinterpretq_s16_s32(a); }
  static Ints ints(uint8x16_t a) { return vreinterpretq_s32_u8(a); }
  static Ints ints(int16x8_t a) { return vreinterpretq_s32_s16(a); }

  static Floats splat(float value) { return vdupq_n_f32(value); }
  static Floats load(const float* from) { return load_as<Floats>(from); }
  static Floats load(const Half* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
  static Floats load(const Bfloat* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(load_as<uint16x4_t>(from), 16));
  }
  static void store(float* to, Floats value) { vst1q_f32(to, value); }
  static void store(Half* to, Floats value) { store_as(to, vcvt_f16_f32(value)); }

  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  // NEON's own minimum and maximum treat NaN otherwise.
  static Floats min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
  static Floats max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
  static Floats abs(Floats a) { return vabsq_f32(a); }

  static Ints round(Floats a) { return vcvtnq_s32_f32(a); }
  static Floats to_floats(Ints a) { return vcvtq_f32_s32(a); }
  static Floats from_bits(Ints a) { return vreinterpretq_f32_s32(a); }

  static uint32_t lanes_above(Floats a, Floats b) {
    return vaddvq_u32(vcgtq_f32(a, b) & uint32x4_t{1, 2, 4, 8});
  }
  static float sum_lanes(Floats a) { return vaddvq_f32(a); }
  static float max_lane(Floats a) { return vmaxvq_f32(a); }

  static Ints splat(int32_t value) { return vdupq_n_s32(value); }
  static Ints load_ints(const void* from) { return load_as<Ints>(from); }
  static void store_ints(void* to, Ints a) { store_as(to, a); }
  static Ints load_signed_bytes(const void* from) {
    const int8x8_t four = vreinterpret_s8_s32(vdup_n_s32(load_as<int32_t>(from)));
    return vmovl_s16(vget_low_s16(vmovl_s8(four)));
  }
  static void store_signed_bytes(void* to, Ints a) {
    const int16x4_t words = vmovn_s32(a);
    store_as(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
  }
  static Ints shift_left(Ints a, int bits) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_s32(a) << bits);
  }
  static Ints shift_right(Ints a, int bits) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_s32(a) >> bits);
  }
  static Ints add_bytes(Ints a, Ints b) { return ints(vaddq_u8(bytes(a), bytes(b))); }
  static Ints subtract_bytes(Ints a, Ints b) { return ints(vsubq_u8(bytes(a), bytes(b))); }
  static Ints multiply(Ints a, Ints b) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_s32(a) * vreinterpretq_u32_s32(b));
  }
  static Ints interleave(Ints a, Ints b, int half) {
    return ints(half == 0 ? vzip1q_u8(bytes(a), bytes(b)) : vzip2q_u8(bytes(a), bytes(b)));
  }
  // Lanes of a and b in turn, from their lower or upper halves.
  static Ints interleave_words(Ints a, Ints b, int half) {
    return half == 0 ? vzip1q_s32(a, b) : vzip2q_s32(a, b);
  }
  // That half of a, and then that of b.
  static Ints join_halves(Ints a, Ints b, int half) {
    return half == 0 ? vcombine_s32(vget_low_s32(a), vget_low_s32(b))
                     : vcombine_s32(vget_high_s32(a), vget_high_s32(b));
  }
  static Ints load_parts(const uint8_t* from, int64_t /*stride*/) { return load_ints(from); }
  static void store_parts(uint8_t* to, int64_t /*stride*/, Ints a) { store_ints(to, a); }
  static void transpose_parts(Ints (&words)[4]) {
    const Ints pairs[4] = {
        interleave_words(words[0], words[1], 0), interleave_words(words[2], words[3], 0),
        interleave_words(words[0], words[1], 1), interleave_words(words[2], words[3], 1)};
    for (int i = 0; i < 4; ++i) words[i] = join_halves(pairs[i & 2], pairs[(i & 2) + 1], i & 1);
  }
  static uint64_t top_bits(Ints a) {
    const uint8x16_t bits =
        vcltzq_s8(vreinterpretq_s8_s32(a)) & vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    return vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
  }
  static void store_low_halves(void* to, Ints a) { store_as(to, vmovn_s32(a)); }

  static constexpr int kTableBytes = 16;
  static constexpr bool kWrapsIndex = false;
  static Ints load_table(const void* from) { return load_ints(from); }
  static Ints look_up(Ints table, Ints index) {
    return ints(vqtbl1q_u8(bytes(table), bytes(index)));
  }
  static Floats look_up_floats(const float* table, Ints index) {
    const Ints byte_index = (index & 15) * 0x04040404 + 0x03020100;
    const uint8x16x4_t entries = vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table));
    return vreinterpretq_f32_u8(vqtbl4q_u8(entries, bytes(byte_index)));
  }
  static Ints select_bytes(Ints flags, int bit, Ints clear, Ints set) {
    const uint8x16_t mask = vtstq_u8(bytes(flags), vdupq_n_u8(static_cast<uint8_t>(1 << bit)));
    return ints(vbslq_u8(mask, bytes(set), bytes(clear)));
  }
  static Ints where_bits(const uint8_t* bits, int64_t first, Ints value) {
    const Ints lane_bits = Ints{1, 2, 4, 8} << static_cast<int32_t>(first);
    return vreinterpretq_s32_u32(vtstq_s32(splat(load_as<int32_t>(bits)), lane_bits)) & value;
  }
  static Ints where_byte_bits(const uint8_t* bits, Ints value) {
    const uint8x16_t spread = vcombine_u8(vdup_n_u8(bits[0]), vdup_n_u8(bits[1]));
    return ints(vtstq_u8(spread, vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)))) & value;
  }

  static constexpr bool kSplitSums = false;
  static constexpr bool kSignedDots = true;
  static constexpr bool kDotsPairs = false;
  static Ints dot_step(Ints partial, Ints a, Ints b) {
    // Before version 16, Clang declares the intrinsic only if the whole file may use it.
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(a), "w"(b));
    return partial;
  }
  static Ints widen(Ints partial) { return partial; }

  static Ints in_both_halves(Ints a) { return ints(vtrn1q_s16(halves(a), halves(a))); }
  static Ints multiply_add_halves(Ints a, Ints b, Ints c) {
    return ints(vreinterpretq_s16_u16(
        vmlaq_u16(vreinterpretq_u16_s32(c), vreinterpretq_u16_s32(a), vreinterpretq_u16_s32(b))));
  }
  static Ints scale_bytes(Ints signed_bytes, int stretch, Ints fractions) {
    const int16x8_t pairs = halves(signed_bytes);
    const int16x8_t even = vqrdmulhq_s16(vshlq_n_s16(pairs, 8) >> (8 - stretch), halves(fractions));
    const int16x8_t odd = vqrdmulhq_s16((pairs & -256) >> (8 - stretch), halves(fractions));
    return ints(vsliq_n_s16(even, odd, 8));
  }
};

struct NeonI8mm : Neon {
  // Each operand is two rows of eight signed bytes. It adds their four dot products: those of a's
  // first row, and then those of its second. It names its own extension, so that it can
  // share a target region with code for CPUs that lack it.
  static Ints multiply_pairs(Ints sums, Ints a, Ints b) {
    asm(".arch_extension i8mm\nsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
  static Ints load_octets(const int8_t* first, const int8_t* second) {
    return vreinterpretq_s32_s8(vcombine_s8(vld1_s8(first), vld1_s8(second)));
  }
};

}  // namespace tileq::simd
TILEQ_END_TARGET
