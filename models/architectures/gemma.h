// What Gemma 3 and Gemma 4 share: scaled embeddings, four norms to a layer, a soft cap on the
// logits, and local layers between the global ones, with a window and a RoPE of their own.
#pragma once

#include "models/checkpoint/config.h"

namespace tileq::gemma {

inline constexpr int64_t kPeriod = 6;  // Of the global layers.
inline constexpr double kLocalBase = 10000;
inline constexpr std::string_view kSoftCapKey = "final_logit_softcapping";

// The sizes, the activation, the biases and tied embeddings.
void parse_common(const Json& json, const Defaults& defaults, Config& config);
void parse_soft_cap(const Json& json, Config& config);
// rope_parameters, which must have nothing but settings for the two types of layer.
const Json& ropes_by_type(const Json& json);
// From those. It returns the base.
double parse_local_rope(const Json& by_type, double usual_base, Config& config);
// sliding_window. A local layer has its own RoPE even if no context fills that, so it is never 0.
int64_t read_local_window(const Json& json, int64_t fallback);

Rope local_rope(const Hyperparameters& shape, const Metadata& keys);

// Those of a dense layer. `norm` is for the gains of its norms.
Modules dense_modules(Reshape norm);

class Base : public Architecture {
 public:
  using Architecture::Architecture;

  NodeId embed(Builder& net) const override;
  NodeId logits(Builder& net) const override;
};

}  // namespace tileq::gemma
