#pragma once

#include <cstdint>
#include <random>
#include <span>

namespace tileq {

struct SamplerOptions {
  double temperature = 0;  // Zero takes the likeliest token.
  int64_t top_k = 40;      // Zero keeps them all.
  uint32_t seed = 0;
  // As in llama.cpp, these two go by the probabilities before the temperature.
  double top_p = 1;  // Keeps the likeliest tokens that together have this probability.
  double min_p = 0;  // Keeps those with at least this fraction of the likeliest one's probability.
  // Divides the positive logits of recent tokens, and multiplies their negative ones.
  double repeat_penalty = 1;
  int64_t repeat_window = 64;  // How many tokens count as recent.
};

class Sampler {
 public:
  explicit Sampler(const SamplerOptions& options) : options_(options), engine_(options.seed) {}

  // `history` is the tokens so far. Refuses logits that are not finite.
  int32_t pick(std::span<const float> logits, std::span<const int32_t> history = {});

 private:
  int32_t draw(std::span<const float> logits);

  SamplerOptions options_;
  std::mt19937 engine_;
};

}  // namespace tileq
