#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>

#include "base/cpu.h"
#include "base/error.h"
#include "tests/backends/subject.h"

// A subject that this machine lacks is skipped.
int main(int count, char** words) {
  constexpr int kSkipped = 77;
#ifndef _WIN32                           // Which has neither the call nor the CUDA backend.
  setenv("TILEQ_CUDA_MEASURE", "0", 0);  // Tests know which kernel a product takes.
#endif
  try {
    tileq::default_isa();
    tileq::test::subject_device();
  } catch (const tileq::Error& error) {
    std::printf("skipped: %s\n", error.what());
    return kSkipped;
  }
  return doctest::Context(count, words).run();
}
