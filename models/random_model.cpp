#include "models/random_model.h"

#include <cmath>

#include "models/checkpoint/places.h"
#include "models/model_graph.h"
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

  metadata.set("tokenizer.ggml.model", Value::text(kByteLevelKind));
  metadata.set("tokenizer.ggml.pre", Value::text("gpt-2"));
  metadata.set("tokenizer.ggml.tokens", Value::array(tokens));
  metadata.set("tokenizer.ggml.token_type", Value::array(types));
  metadata.set("tokenizer.ggml.merges", Value::array(std::vector<std::string>{"t h"}));
  metadata.set("tokenizer.ggml.bos_token_id", Value::u32(size - 1));
  metadata.set("tokenizer.ggml.eos_token_id", Value::u32(size - 1));
}

// A delta net's heads remember for between about one token and a thousand.
Tensor decay_rates_like(const Tensor& needed) {
  std::vector<float> rates(needed.columns());
  for (size_t head = 0; head < rates.size(); ++head)
    rates[head] = -std::pow(0.001F, static_cast<float>(head) / static_cast<float>(rates.size()));
  return tensor_in_memory(needed.name, needed.shape, rates);
}

// Gains are one, biases zero, and a matrix keeps the size of its input.
Tensor random_like(const Tensor& needed, uint32_t seed) {
  const int64_t columns = needed.columns();
  if (needed.name.ends_with(".ssm_a")) return decay_rates_like(needed);
  if (needed.shape.size() == 1 && !needed.name.ends_with("ffn_gate_inp_shexp.weight")) {
    const float value = needed.name.ends_with(".bias") ? 0 : 1;
    return tensor_in_memory(needed.name, needed.shape, std::vector<float>(columns, value));
  }
  Tensor tensor = gaussian_tensor(needed.name, columns, needed.matrix_rows(), seed,
                                  1 / std::sqrt(static_cast<float>(columns)));
  tensor.shape = needed.shape;
  return tensor;
}

}  // namespace

ModelData random_model(const Hyperparameters& shape, int64_t vocabulary) {
  Metadata keys;
  shape.write(keys);
  return random_model(keys, vocabulary);
}

ModelData random_model(const Metadata& keys, int64_t vocabulary) {
  ModelData model;
  model.metadata = keys;
  model.metadata.set("general.name", Value::text("random weights"));
  add_vocabulary(vocabulary, model.metadata);

  const ModelData needed = needed_tensors(model.metadata, vocabulary);
  for (const std::string& name : Places(model.metadata).all_names()) {
    if (const Tensor* tensor = needed.find(name))
      model.add(random_like(*tensor, static_cast<uint32_t>(model.tensors().size())));
  }
  return model;
}

ModelData speed_model_of(std::string_view architecture) {
  std::string known;
  for (const Architecture* each : all_architectures()) {
    Metadata keys;
    each->write_speed_keys(keys);
    if (keys.entries().empty()) continue;
    if (each->name == architecture) return random_model(keys, 32000);
    known += concat(known.empty() ? "" : ", ", each->name);
  }
  throw UsageError(concat("there is no speed model of '", architecture, "', only of ", known));
}

}  // namespace tileq
