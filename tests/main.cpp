#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>

#include "base/cpu.h"
#include "base/error.h"
#include "tests/backends/subject.h"

// A subject that this machine lacks is skipped.
int main(int count, char** words) {
  constexpr int kSkipped = 77;
  try {
    tileq::default_isa();
    tileq::test::subject_device();
  } catch (const tileq::Error& error) {
    std::printf("skipped: %s\n", error.what());
    return kSkipped;
  }
  return doctest::Context(count, words).run();
}
