// What the backend suites test. TILEQ_TEST_DEVICE names it: `gpu`, or the emulator as `forward`,
// `backward` or `shuffled`. Otherwise it is the CPU, with the instruction set that TILEQ_ISA names.
#pragma once

#include <memory>
#include <optional>

#include "backends/cuda/device.h"
#include "backends/method.h"
#include "ggml/backend.h"

namespace tileq::test {

// Null for the CPU. Refuses one that this machine lacks.
std::shared_ptr<cuda::Device> subject_device();
// Whether it is another order of the emulator's threads, which needs fewer of the same cases.
bool subject_repeats_another();
// TILEQ_TEST_SLOWED says so, under qemu or a sanitizer. Such a CPU gets fewer still.
bool cpu_is_slowed();

struct Setup {
  int threads = 2;
  Precision precision = Precision::kFast;
  std::optional<Method> method{};

  auto operator<=>(const Setup&) const = default;
};

const Backend& subject(const Setup& setup = {});

Method method_used(const Format& format, Method wanted);

// The relative error of rounding to the 16-bit operands of the subject's float method. Of the CPUs,
// only those with AMX have any, and they take two for each float.
double half_rounding();

}  // namespace tileq::test
