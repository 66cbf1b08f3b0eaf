// llama-bench's tests: random tokens, no sampling, and logits for the last token of a prompt only.
#pragma once

#include <string>
#include <vector>

#include "models/context.h"

namespace tileq {

struct SpeedTest {
  int64_t prompt = 0;
  int64_t generated = 0;
  int64_t depth = 0;  // Tokens already in the cache, which are not timed.

  int64_t context() const { return depth + prompt + generated; }
  // Such as "pp512" or "tg128 @ d4096".
  std::string name() const;
};

// The seconds that each repetition took, after a warm-up.
std::vector<double> time_test(Context& model, const SpeedTest& test, int repetitions);

}  // namespace tileq
