#include "models/checkpoint/places.h"

#include <charconv>
#include <span>
#include <tuple>

#include "base/error.h"

namespace tileq {
namespace {

// In the order of the file. The layers go after the embeddings.
constexpr Module kModules[] = {
    {"embed_tokens", "token_embd"}, {"wte", "token_embd"},   {"wpe", "position_embd"},
    {"norm", "output_norm"},        {"ln_f", "output_norm"}, {"lm_head", "output"},
};
constexpr Module kLayerModules[] = {
    {"input_layernorm", "attn_norm"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.o_proj", "attn_output"},
    {"post_attention_layernorm", "ffn_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"block_sparse_moe.gate", "ffn_gate_inp"},
    {"ln_1", "attn_norm"},
    {"attn.c_attn", "attn_qkv", true},
    {"attn.c_proj", "attn_output", true},
    {"ln_2", "ffn_norm"},
    {"mlp.c_fc", "ffn_up", true},
    {"mlp.c_proj", "ffn_down", true},
};

// These follow a layer's experts and the number of one.
constexpr Module kExpertModules[] = {
    {"gate_proj", "ffn_gate_exps"}, {"up_proj", "ffn_up_exps"}, {"down_proj", "ffn_down_exps"},
    {"w1", "ffn_gate_exps"},        {"w3", "ffn_up_exps"},      {"w2", "ffn_down_exps"},
};

bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// A number and its dot, or else -1.
int32_t consume_number(std::string_view& text) {
  int32_t number = -1;
  text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), number).ptr -
                     text.data());
  consume(text, ".");
  return number;
}

}  // namespace

bool Place::operator<(const Place& other) const {
  const auto key = [](const Place& place) {
    return std::tuple(place.layer, place.expert >= 0, place.module, place.is_bias, place.expert);
  };
  return key(*this) < key(other);
}

std::string Place::name() const {
  const bool in_layer = layer >= 0 && layer != INT64_MAX;
  return concat(in_layer ? concat("blk.", layer, '.') : "", module->gguf,
                is_bias ? ".bias" : ".weight");
}

std::optional<Place> place_of(std::string_view name) {
  if (!consume(name, "model.")) consume(name, "transformer.");
  const int32_t layer = consume(name, "layers.") || consume(name, "h.") ? consume_number(name) : -1;
  const bool is_expert =
      layer >= 0 && (consume(name, "mlp.experts.") || consume(name, "block_sparse_moe.experts."));
  const int32_t expert = is_expert ? consume_number(name) : -1;
  std::span<const Module> modules = kModules;
  if (layer >= 0) modules = kLayerModules;
  if (is_expert) modules = expert >= 0 ? kExpertModules : std::span<const Module>();
  for (const Module& module : modules) {
    std::string_view rest = name;
    if (!consume(rest, module.source) || (rest != ".weight" && rest != ".bias")) continue;
    return Place{module.gguf.starts_with("output") ? INT64_MAX : layer, &module, rest == ".bias",
                 expert};
  }
  return {};
}

Place embeddings_place() { return {-1, &kModules[0], false}; }

bool is_derived(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

}  // namespace tileq
