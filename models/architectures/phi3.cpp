// Phi-3 and Phi-4: fused matrices, and RoPE on all or part of each head.
#include "models/architecture.h"
#include "models/blocks/blocks.h"
#include "models/checkpoint/config.h"
#include "models/checkpoint/rope_config.h"

namespace tileq {
namespace {

void parse_phi3_rope(Json json, Config& config) {
  // This default overrides a value under rope_scaling.
  json.emplace("original_max_position_embeddings", 4096);
  const Json parameters = rope_parameters(json, config);
  std::string type = rope_type(parameters);
  if (type == "su" || type == "yarn") type = "longrope";  // Its names in early configs.
  if (type == "proportional") refuse_rope_type(type);
  Hyperparameters& shape = config.shape;
  shape.rope.unrotated = shape.head_size - turned_values(parameters, shape.head_size);
  shape.rope.original_context = original_context(parameters, shape);
  parse_rope_of_type(type, parameters, config);
}

void parse_phi3(const Json& json, Config& config) {
  parse_sizes(json, {.context = 4096, .width = 3072, .feed_forward = 8192, .epsilon = 1e-5},
              config);
  config.tied_embeddings = value_or(json, "tie_word_embeddings", false);
  expect_name(json, "hidden_act", kSiluNames);
  parse_phi3_rope(json, config);
  config.shape.window = read_window(json, 0);
  config.tokenizer_class.is_overruled = true;
}

struct Phi3 : Architecture {
  using Architecture::Architecture;

  std::vector<ModelType> model_types() const override {
    return {{"phi3", parse_phi3, "full_attn_mod interpolate_factor"}};
  }

  // Some quantizers save the parts of a fused matrix on their own.
  Modules modules(const Layer& layer) const override {
    return joined({attention_modules({Module{"self_attn.qkv_proj", "attn_qkv"}}),
                   feed_forward_modules(layer),
                   {Module{"mlp.gate_up_proj", "ffn_up"}}});
  }

  void write_keys(const Hyperparameters& shape, Metadata& keys) const override {
    write_size_keys(shape, keys);
    write_head_keys(shape, keys);
    keys.set(shape.key("attention.sliding_window"), Value::u32(0));  // ik_llama.cpp requires it.
    write_window_keys(shape, keys, kAllSlide);
    write_rope_keys(shape, keys);
    // The peers know LongRoPE by its tensors, and ik_llama.cpp has no name for the type.
    if (shape.rope.scaling == RopeScaling::kLongRope) keys.erase(shape.key("rope.scaling.type"));
  }

  void read_keys(const Metadata& keys, Hyperparameters& shape) const override {
    read_size_keys(keys, shape);
    read_attention_keys(keys, shape, kAllSlide);
  }

  void add_layer(Builder& net) const override {
    Heads heads = project_fused_heads(net, rms_norm(net, "attn_norm", net.residual));
    heads.queries = rotate(net, heads.queries);
    heads.keys = rotate(net, heads.keys);
    net.add_to_residual(attend(net, heads));
    const NodeId x = rms_norm(net, "ffn_norm", net.residual);
    net.add_to_residual(net.has("ffn_gate.weight") ? feed_forward(net, x)
                                                   : fused_feed_forward(net, x));
  }

  bool engines_refuse(std::string_view tensor) const override {
    return tensor.ends_with(".ffn_gate.weight") || tensor == "rope_freqs.weight";
  }

  TokenTest implied_rstrip() const override {
    return [](std::string_view token) {
      return token != "<unk>" && token != "<s>" && token != "<|endoftext|>";
    };
  }
};

}  // namespace

const Architecture* phi3_architecture() {
  static const Phi3 architecture("phi3");
  return &architecture;
}

}  // namespace tileq
