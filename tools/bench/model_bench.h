// llama-bench's tests: random tokens, no sampling, and logits for the last token of a prompt only.
// With several sequences, their prompts share batches, and each step generates a token for each.
#pragma once

#include <string>
#include <vector>

#include "models/context.h"

namespace tileq {

struct SpeedTest {
  int64_t prompt = 0;
  int64_t generated = 0;
  int64_t depth = 0;  // Tokens already in the cache, which are not timed.
  int64_t sequences = 1;

  int64_t context() const { return depth + prompt + generated; }
  int64_t timed_tokens() const { return sequences * (prompt + generated); }
  // Such as "pp512", "tg128 @ d4096" or "tg128 x 8".
  std::string name() const;
};

struct SpeedSamples {
  std::vector<double> seconds;  // Of each repetition.
  int64_t launches = 0;         // Of GPU kernels, in one.
};

// After a warm-up. The model needs the test's sequences, and
// as many outputs to run them in one batch.
SpeedSamples time_test(Context& model, const SpeedTest& test, int repetitions);

}  // namespace tileq
