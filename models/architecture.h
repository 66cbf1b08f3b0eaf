#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "ggml/metadata.h"

namespace tileq {

// What sets one decoder apart from the others. Biases are used wherever the file has
// their tensors.
struct Architecture {
  enum class Positions { kLearned, kRopeAdjacent, kRopeHalves };

  std::string_view name;
  Positions positions;
  bool layer_norm = false;  // Or else RMS norm.
  bool fused_qkv = false;   // In its checkpoints. A GGUF file may have either form.
  bool gated = true;        // SwiGLU, or else GELU.
  bool fused_gate = false;  // Where there is no ffn_gate, it is the first half of ffn_up.
  bool may_slide = false;   // A sliding window that names no layers holds for them all.
  bool needs_qkv_bias = false;
  bool needs_qk_norm = false;
  bool may_have_experts = false;
  bool sizes_experts = false;  // Their feed-forward length has a key of its own.
};

// Refuses an unknown one, listing the known.
const Architecture& architecture_named(std::string_view name);

enum class RopeScaling { kLinear, kYarn, kLongRope, kDynamic };

// YaRN leaves alone the pairs that turn over `beta_fast` times in the original context, slows those
// that turn under `beta_slow` times by the whole factor, and blends those between.
struct YarnRamp {
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // The blend starts and ends on whole pairs.
};

struct Hyperparameters {
  const Architecture* architecture = nullptr;
  int64_t context = 0;  // As trained.
  int64_t width = 0;
  int64_t layers = 0;
  int64_t feed_forward = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  double epsilon = 1e-5;
  double rope_base = 10000;
  RopeScaling rope_scaling = RopeScaling::kLinear;
  double rope_factor = 1;
  double rope_magnitude = 1;  // Scales the turned values, on top of YaRN's own scale.
  YarnRamp yarn{};
  int64_t unrotated = 0;               // The last values of each head, which RoPE leaves alone.
  int64_t original_context = 0;        // Before YaRN or LongRoPE stretched it. 0 if not given.
  int64_t window = 0;                  // 0 for none.
  std::vector<bool> sliding_layers{};  // Which have the window. Empty for all.
  bool causal = true;
  int64_t experts = 0;  // 0 for a dense model. `feed_forward` is then that of each.
  int64_t experts_used = 0;

  int64_t rope_pairs() const { return (head_size - unrotated) / 2; }
  int64_t window_of(int64_t layer) const {
    return sliding_layers.empty() || sliding_layers[layer] ? window : 0;
  }

  // Refuses a layer count, a head size or a number of experts above its limit.
  void check_limits() const;

  // To and from the GGUF keys. Reading refuses settings that these fields cannot hold.
  static Hyperparameters read(const Metadata& metadata);
  void write(Metadata& metadata) const;
  // The name of one of those keys, with the architecture's in front.
  std::string key(std::string_view name) const { return concat(architecture->name, '.', name); }
};

}  // namespace tileq
