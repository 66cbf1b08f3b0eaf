#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ggml/metadata.h"

namespace tileq {

// What sets one decoder apart from the others. Biases are used wherever the file has
// their tensors.
struct Architecture {
  enum class Positions { kLearned, kRopeAdjacent, kRopeHalves };

  std::string_view name;
  Positions positions;
  bool layer_norm = false;  // Or else RMS norm.
  bool fused_qkv = false;
  bool gated = true;        // SwiGLU, or else GELU.
  bool fused_gate = false;  // Where there is no ffn_gate, it is the first half of ffn_up.
  bool may_slide = false;   // A sliding window, if the file gives one, holds for every layer.
  bool needs_qkv_bias = false;
  bool needs_qk_norm = false;
  bool may_have_experts = false;
  bool sizes_experts = false;  // Their feed-forward length has a key of its own.
};

// Refuses an unknown one, listing the known.
const Architecture& architecture_named(std::string_view name);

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
  double rope_linear_factor = 1;
  double rope_magnitude = 1;     // LongRoPE's attention factor.
  int64_t unrotated = 0;         // The last values of each head, which RoPE leaves alone.
  int64_t original_context = 0;  // The most that LongRoPE's short factors serve. 0 if not given.
  int64_t window = 0;            // 0 for none.
  int64_t experts = 0;           // 0 for a dense model. `feed_forward` is then that of each.
  int64_t experts_used = 0;

  int64_t rope_pairs() const { return (head_size - unrotated) / 2; }

  // Refuses a layer count, a head size or a number of experts above its limit.
  void check_limits() const;

  // To and from the GGUF keys. Reading refuses what the graph would get wrong.
  static Hyperparameters read(const Metadata& metadata);
  void write(Metadata& metadata) const;
};

}  // namespace tileq
