// The GGUF keys that most architectures share, and the settings of one layer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ggml/delta_heads.h"
#include "ggml/metadata.h"
#include "ggml/routing.h"
#include "ggml/temperature.h"
#include "models/rope.h"

namespace tileq {

class Architecture;

// What the blocks of one layer go by.
struct Layer {
  int64_t index = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;          // 0 for none.
  float attention_scale = 0;   // Of the scores. 0 for one over the root of the head size.
  std::optional<Rope> rope{};  // None if positions come in some other way.
  int64_t feed_forward = 0;    // With experts, that of each.
  int64_t experts = 0;         // 0 for a dense layer.
  int64_t experts_used = 0;
  RoutingRule routing{};
  int64_t shared_feed_forward = 0;  // Of the experts that every token uses, together.
  bool chunked = false;             // The window does not slide: see op::Attention.
  Temperature temperature{};
  bool keys_as_values = false;         // attn_k serves as attn_v too.
  std::optional<int64_t> kv_lender{};  // The earlier layer whose keys and values it attends to.
  DeltaHeads delta{};                  // Of a gated delta net in the place of attention.
  int64_t convolution_taps = 0;

  bool is_recurrent() const { return delta.value_heads > 0; }
};

// A key that only one architecture has does not belong here: that one reads it where it is needed.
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
  Rope rope{};
  int64_t window = 0;                  // 0 for none.
  std::vector<bool> sliding_layers{};  // Which have the window. Empty for all.
  bool causal = true;
  int64_t experts = 0;  // 0 for a dense model. Otherwise `feed_forward` is that of each.
  int64_t experts_used = 0;
  RoutingRule routing{};
  int64_t shared_feed_forward = 0;
  int64_t dense_layers = 0;  // The first ones, which have no experts.
  int64_t dense_feed_forward = 0;
  // They follow `layers` in the file, and guess further tokens. tileq does not run them.
  int64_t prediction_layers = 0;

  int64_t window_of(int64_t layer) const {
    return sliding_layers.empty() || sliding_layers[layer] ? window : 0;
  }

  // Refuses a layer count, a head size or a number of experts above its limit.
  void check_limits() const;

  // To and from the GGUF keys. Reading refuses settings that these fields cannot hold.
  static Hyperparameters read(const Metadata& metadata);
  void write(Metadata& metadata) const;
  // The name of one of those keys, with the architecture's in front.
  std::string key(std::string_view name) const;
  // A copy of those that have it in front.
  Metadata own_keys_in(const Metadata& metadata) const;
};

// The parts of Architecture::read_keys and write_keys.

inline constexpr std::string_view kRmsEpsilonKey = "attention.layer_norm_rms_epsilon";
inline constexpr std::string_view kPatternKey = "attention.sliding_window_pattern";
inline constexpr std::string_view kExpertLengthKey = "expert_feed_forward_length";

// The layers that have a window, where no key lists them: all but every `period`-th.
inline constexpr int64_t kAllSlide = 0;
inline constexpr int64_t kNoneSlides = 1;
inline bool slides_by_period(int64_t layer, int64_t period) {
  return period == kAllSlide || (layer + 1) % period != 0;
}

// Whether those, and no others, have one.
bool has_period(const Hyperparameters& shape, int64_t period);

// The context, and the sizes of layers and heads.
void read_size_keys(const Metadata& keys, Hyperparameters& shape,
                    std::string_view feed_forward_key = "feed_forward_length");
void read_expert_keys(const Metadata& keys, Hyperparameters& shape);
// RMS norm's epsilon, RoPE and the window. It needs the sizes.
void read_attention_keys(const Metadata& keys, Hyperparameters& shape, int64_t period);

// The context, the sizes of layers, and the numbers of experts if there are any.
void write_size_keys(const Hyperparameters& shape, Metadata& keys);
// The heads, RMS norm's epsilon, and that the model is not causal if so.
void write_head_keys(const Hyperparameters& shape, Metadata& keys);
void write_window_keys(const Hyperparameters& shape, Metadata& keys, int64_t period);
// All of those, and RoPE's.
void write_decoder_keys(const Hyperparameters& shape, Metadata& keys, int64_t period);

}  // namespace tileq
