#include "models/architectures/gemma.h"

#include <cmath>

#include "models/blocks/blocks.h"
#include "models/checkpoint/rope_config.h"

namespace tileq::gemma {
namespace {

constexpr std::string_view kLocalBaseKey = "rope.freq_base_swa";

}  // namespace

void parse_common(const Json& json, const Defaults& defaults, Config& config) {
  parse_sizes(json, defaults, config);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", true);
  config.tokenizer_class.fallback = "GemmaTokenizer";
  expect_name(json, "hidden_activation", kTanhGeluNames);
  parse_attention_bias(json, config);
}

void parse_soft_cap(const Json& json, Config& config) {
  if (!member(json, "final_logit_softcapping").is_null()) {
    config.set(kSoftCapKey, Value::f32(read_positive(json, "final_logit_softcapping")));
  }
}

const Json& ropes_by_type(const Json& json) {
  const Json& by_type = member(json, "rope_parameters");
  if (by_type.size() != by_type.count("full_attention") + by_type.count("sliding_attention")) {
    fail("'rope_parameters' must hold only 'full_attention' and 'sliding_attention'");
  }
  return by_type;
}

double parse_local_rope(const Json& by_type, double usual_base, Config& config) {
  const Json& local = member(by_type, "sliding_attention");
  if (rope_type(local) != "default") {
    fail("'rope_type' is ", rope_type(local),
         " for sliding_attention, but tileq supports only default");
  }
  const double base = read_positive(local, "rope_theta", usual_base);
  config.set(kLocalBaseKey, Value::f32(base));
  return base;
}

int64_t read_local_window(const Json& json, int64_t fallback) {
  if (json.contains("sliding_window")) required<int64_t>(json, "sliding_window");
  const int64_t window = read_window(json, fallback);
  return window == 0 ? kMaxRowWeights : window;
}

Rope local_rope(const Hyperparameters& shape, const Metadata& keys) {
  return {.base = keys.positive_real(shape.key(kLocalBaseKey), kLocalBase),
          .scaling = RopeScaling::kNone,
          .unrotated = shape.rope.unrotated};
}

Modules dense_modules(Reshape norm) {
  return joined({{{"input_layernorm", "attn_norm", norm},
                  {"self_attn.q_proj", "attn_q"},
                  {"self_attn.k_proj", "attn_k"},
                  {"self_attn.v_proj", "attn_v"}},
                 head_norm_modules(norm),
                 {{"self_attn.o_proj", "attn_output"},
                  {"post_attention_layernorm", "post_attention_norm", norm},
                  {"pre_feedforward_layernorm", "ffn_norm", norm}},
                 gated_modules(),
                 {Module{"post_feedforward_layernorm", "post_ffw_norm", norm}}});
}

NodeId Base::embed(Builder& net) const {
  return net.graph.scale(std::sqrt(static_cast<float>(net.shape.width)), token_embeddings(net));
}

NodeId Base::logits(Builder& net) const {
  const NodeId x = Architecture::logits(net);
  const auto cap = net.keys.positive_unless_zero(net.shape.key(kSoftCapKey));
  return cap ? net.graph.soft_cap(static_cast<float>(*cap), x) : x;
}

}  // namespace tileq::gemma
