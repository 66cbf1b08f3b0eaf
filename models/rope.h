// Rotary position embeddings: their settings, their GGUF keys, and the angles that follow.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ggml/metadata.h"

namespace tileq {

struct Hyperparameters;

// Under all but kNone, a file's tensors of divisors count too.
enum class RopeScaling { kNone, kLinear, kYarn, kLongRope, kDynamic };

// YaRN leaves alone the pairs that turn over `beta_fast` times in the original context, slows those
// that turn under `beta_slow` times by the whole factor, and blends those between.
struct YarnRamp {
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // The blend starts and ends on whole pairs.

  bool operator==(const YarnRamp&) const = default;
};

struct Rope {
  double base = 10000;
  RopeScaling scaling = RopeScaling::kLinear;
  double factor = 1;
  double magnitude = 1;  // Scales the turned values, on top of YaRN's own scale.
  YarnRamp yarn{};
  int64_t unrotated = 0;         // The last values of each head, which are left alone.
  int64_t original_context = 0;  // Before YaRN or LongRoPE stretched it. 0 if not given.

  int64_t pairs(int64_t head_size) const { return (head_size - unrotated) / 2; }
  bool operator==(const Rope&) const = default;
};

// Reading needs the head size and the context of `shape`.
void read_rope_keys(const Metadata& keys, Hyperparameters& shape);
void write_rope_keys(const Hyperparameters& shape, Metadata& keys);

[[noreturn]] void refuse_rope_type(std::string_view type);

// What YaRN scales the turned values by. Some configs give the logarithm a `weight`.
double yarn_magnitude(double factor, double weight = 1);
// What `rope` scales them by in all.
float rope_magnitude(const Rope& rope);

// One for each of `divisors`, which has an entry for each pair. `reach` is the context of the run
// over the trained one.
std::vector<float> rope_frequencies(const Rope& rope, double reach,
                                    std::span<const float> divisors);

}  // namespace tileq
