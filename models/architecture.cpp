#include "models/architecture.h"

#include <algorithm>

#include "base/error.h"
#include "models/blocks/blocks.h"

namespace tileq {

Role Conventions::role_of(std::string_view tensor) const {
  using enum Role;
  for (const auto& [part, role] : {std::pair{"attn_v.weight", kValue},
                                   {"attn_k", kKey},
                                   {"attn_qkv", kQkv},
                                   {"attn_q", kQuery},
                                   {"ffn_down", kDown},
                                   {"attn_output.weight", kAttentionOutput},
                                   {"ffn_gate_inp.weight", kRouter},
                                   {"ffn_gate", kGate},
                                   {"ffn_up", kUp}}) {
    if (tensor.find(part) != std::string_view::npos) return role;
  }
  return kOther;
}

std::vector<Layer> Architecture::layers(const Hyperparameters& shape,
                                        const Metadata& /*keys*/) const {
  std::vector<Layer> all;
  for (int64_t index = 0; index < shape.layers; ++index) {
    all.push_back({.index = index,
                   .heads = shape.heads,
                   .kv_heads = shape.kv_heads,
                   .head_size = shape.head_size,
                   .window = shape.window_of(index),
                   .rope = shape.rope,
                   .feed_forward = shape.dense_feed_forward});
    if (index < shape.dense_layers) continue;
    Layer& layer = all.back();
    layer.feed_forward = shape.feed_forward;
    layer.experts = shape.experts;
    layer.experts_used = shape.experts_used;
    layer.routing = shape.routing;
    layer.shared_feed_forward = shape.shared_feed_forward;
  }
  return all;
}

NodeId Architecture::embed(Builder& net) const { return token_embeddings(net); }

NodeId Architecture::logits(Builder& net) const {
  return output_logits(net, rms_norm(net, "output_norm", net.residual));
}

const Conventions& conventions_of(const Metadata& metadata) {
  const std::string name = metadata.text("general.architecture", "");
  for (const Conventions* each : all_architectures()) {
    if (each->name == name) return *each;
  }
  for (const Conventions* each : other_conventions()) {
    if (each->name == name) return *each;
  }
  static const Conventions usual("");
  return usual;
}

const Architecture& architecture_named(std::string_view name) {
  std::string known;
  for (const Architecture* architecture : all_architectures()) {
    if (architecture->name == name) return *architecture;
    known += concat(known.empty() ? "" : ", ", architecture->name);
  }
  fail("the architecture '", name, "' is unknown; tileq runs ", known);
}

std::pair<const Architecture*, ModelType> model_type_named(std::string_view name) {
  std::string known;
  for (const Architecture* architecture : all_architectures()) {
    for (const ModelType& type : architecture->model_types()) {
      if (type.name == name) return {architecture, type};
      known += concat(known.empty() ? "" : ", ", type.name);
    }
  }
  fail("the architecture '", name, "' is unknown; tileq converts ", known,
       ". Convert the model with llama.cpp's convert_hf_to_gguf.py, and quantize that file here");
}

const Architecture* find_architecture_for(std::string_view model_type) {
  for (const Architecture* architecture : all_architectures()) {
    if (std::ranges::count(architecture->model_types(), model_type, &ModelType::name) > 0)
      return architecture;
  }
  return nullptr;
}

}  // namespace tileq
