#include "models/random_model.h"

#include <cmath>

#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

void add_vocabulary(int64_t size, Metadata& metadata) {
  std::vector<std::string> tokens;
  tokens.reserve(size);
  for (int byte = 0; byte < 256; ++byte) {
    tokens.push_back(spell_bytes(std::string(1, static_cast<char>(byte))));
  }
  tokens.emplace_back("th");
  while (std::ssize(tokens) < size - 1) tokens.push_back(concat('[', tokens.size(), ']'));
  tokens.emplace_back("<|endoftext|>");
  std::vector<int32_t> types(tokens.size(), kNormalToken);
  types.back() = kControlToken;

  metadata.set("tokenizer.ggml.model", Value::text("gpt2"));
  metadata.set("tokenizer.ggml.pre", Value::text("gpt-2"));
  metadata.set("tokenizer.ggml.tokens", Value::array(tokens));
  metadata.set("tokenizer.ggml.token_type", Value::array(types));
  metadata.set("tokenizer.ggml.merges", Value::array(std::vector<std::string>{"t h"}));
  metadata.set("tokenizer.ggml.bos_token_id", Value::u32(size - 1));
  metadata.set("tokenizer.ggml.eos_token_id", Value::u32(size - 1));
}

}  // namespace

ModelData random_llama(const Hyperparameters& shape, int64_t vocabulary) {
  ModelData model;
  shape.write(model.metadata);
  model.metadata.set("general.name", Value::text("random weights"));
  add_vocabulary(vocabulary, model.metadata);

  const auto add_matrix = [&](const std::string& stem, int64_t columns, int64_t rows,
                              int64_t experts = 0) {
    const auto seed = static_cast<uint32_t>(model.tensors().size());
    Tensor tensor = gaussian_tensor(stem + ".weight", columns, rows, seed,
                                    1 / std::sqrt(static_cast<float>(columns)));
    if (experts > 0) tensor.shape.push_back(experts);
    model.add(std::move(tensor));
  };
  const auto add_norm = [&](const std::string& stem, int64_t length) {
    model.add(tensor_in_memory(stem + ".weight", {length}, std::vector<float>(length, 1)));
  };
  add_matrix("token_embd", shape.width, vocabulary);
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    const std::string prefix = concat("blk.", layer, '.');
    add_norm(prefix + "attn_norm", shape.width);
    add_matrix(prefix + "attn_q", shape.width, shape.heads * shape.head_size);
    add_matrix(prefix + "attn_k", shape.width, shape.kv_heads * shape.head_size);
    add_matrix(prefix + "attn_v", shape.width, shape.kv_heads * shape.head_size);
    if (shape.architecture->needs_qk_norm) {
      add_norm(prefix + "attn_q_norm", shape.head_size);
      add_norm(prefix + "attn_k_norm", shape.head_size);
    }
    add_matrix(prefix + "attn_output", shape.heads * shape.head_size, shape.width);
    add_norm(prefix + "ffn_norm", shape.width);
    const char* ending = shape.experts > 0 ? "_exps" : "";
    if (shape.experts > 0) add_matrix(prefix + "ffn_gate_inp", shape.width, shape.experts);
    add_matrix(prefix + "ffn_gate" + ending, shape.width, shape.feed_forward, shape.experts);
    add_matrix(prefix + "ffn_up" + ending, shape.width, shape.feed_forward, shape.experts);
    add_matrix(prefix + "ffn_down" + ending, shape.feed_forward, shape.width, shape.experts);
  }
  add_norm("output_norm", shape.width);
  add_matrix("output", shape.width, vocabulary);
  return model;
}

ModelData standard_speed_model() {
  return random_llama({.architecture = &architecture_named("llama"),
                       .context = 131072,
                       .width = 4096,
                       .layers = 4,
                       .feed_forward = 14336,
                       .heads = 32,
                       .kv_heads = 8,
                       .head_size = 128,
                       .rope_base = 500000},
                      32000);
}

ModelData expert_speed_model() {
  return random_llama({.architecture = &architecture_named("qwen3moe"),
                       .context = 40960,
                       .width = 2048,
                       .layers = 2,
                       .feed_forward = 768,
                       .heads = 32,
                       .kv_heads = 4,
                       .head_size = 128,
                       .rope_base = 1000000,
                       .experts = 128,
                       .experts_used = 8},
                      32000);
}

}  // namespace tileq
