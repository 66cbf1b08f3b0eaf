#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>

#include "base/cpu.h"
#include "base/error.h"

// The kernel suites test the instruction set that TILEQ_ISA names, or else the best.
int main(int count, char** words) {
  constexpr int kSkipped = 77;
  try {
    tileq::default_isa();
  } catch (const tileq::Error& error) {
    std::printf("skipped: %s\n", error.what());
    return kSkipped;
  }
  return doctest::Context(count, words).run();
}
