// Code between TILEQ_BEGIN_<ISA> and TILEQ_END_TARGET may use that instruction set.
//
// No file is compiled with -m flags. If one were, its copies of inline functions such as std::min
// would hold wide instructions, and the linker might keep those for every CPU. So include all
// shared headers first, and inside a region define only code whose name mentions the instruction
// set: a member of its namespace, or a template over its SIMD wrapper.
#pragma once

#define TILEQ_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define TILEQ_BEGIN_TARGET(features) \
  TILEQ_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TILEQ_END_TARGET TILEQ_PRAGMA(clang attribute pop)
#else
#define TILEQ_BEGIN_TARGET(features) \
  TILEQ_PRAGMA(GCC push_options) TILEQ_PRAGMA(GCC target(features))
#define TILEQ_END_TARGET TILEQ_PRAGMA(GCC pop_options)
#endif

#define TILEQ_BEGIN_AVX2 TILEQ_BEGIN_TARGET("avx2,fma,f16c")
#define TILEQ_BEGIN_AVX512 \
  TILEQ_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#ifdef __clang__
#define TILEQ_BEGIN_NEON TILEQ_BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)  // GCC would not inline code for a later -mcpu into the next.
#define TILEQ_BEGIN_NEON TILEQ_PRAGMA(GCC push_options)
#else
#define TILEQ_BEGIN_NEON TILEQ_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

// The constraint of an operand in inline assembly.
#ifdef __aarch64__
#define TILEQ_VECTOR_REGISTER "w"
#else
#define TILEQ_VECTOR_REGISTER "v"
#endif

// With a sanitizer's checks in every copy, the kernels would take many minutes to compile.
#ifdef __has_feature
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define TILEQ_INLINE inline
#define TILEQ_UNROLL
#endif
#endif

#ifndef TILEQ_INLINE
#define TILEQ_INLINE __attribute__((always_inline)) inline
// For loops over arrays that have to live in registers.
#define TILEQ_UNROLL TILEQ_PRAGMA(GCC unroll 32)
#endif
