// How much the matmul suite covers. By default it runs every kernel, and leaves out the cases that
// only repeat one on a subject that is slow.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "base/cpu.h"
#include "tests/backends/subject.h"
#include "tests/support.h"

namespace tileq::test {

inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// TILEQ_TEST_THOROUGH=1 asks for every case, and a real GPU always gets them.
inline bool is_thorough() {
  return variable("TILEQ_TEST_THOROUGH") == "1" || variable("TILEQ_TEST_DEVICE").ends_with("gpu");
}

inline cpu::KernelTraits subject_traits() {
  return subject_device() ? cpu::KernelTraits{} : cpu::kernels_for(default_isa()).traits;
}
inline bool subject_has_vectors() { return subject_traits().is_vector; }

// Rounding to bf16 costs 0.17% on average, and both operands may be rounded.
inline constexpr double kBfloatLimit = 0.003;

// Whether the subject is spared the cases that it would be slow at.
inline bool subject_is_spared() { return !is_thorough() && !subject_has_vectors(); }

// A trellis's levels have a root mean square of only 37. Folded to three quarters of that, they
// round by 1.05%, which adds in squares to the 0.8% that activations are allowed.
inline double folded_limit(const Format& format) {
  return format.coding.has<Trellis>() ? 0.0132 : 0.012;
}

// Another order of the emulator's threads can only show faults in waiting and in the use of shared
// memory. For that it keeps the smallest and the largest tiles, each kind of scale, the one
// table that lies in shared memory, and the largest codebook.
inline std::vector<const Format*> swept(std::vector<const Format*> formats) {
  constexpr std::string_view kKept[] = {"IQ1_M", "Q2_K",         "IQ4_KS", "IQ6_K",
                                        "Q8_0",  "GPTQ4_G128_Z", "F32"};
  if (subject_repeats_another() && !is_thorough()) {
    std::erase_if(formats,
                  [&](const Format* each) { return std::ranges::count(kKept, each->name) == 0; });
  }
  return formats;
}

}  // namespace tileq::test
