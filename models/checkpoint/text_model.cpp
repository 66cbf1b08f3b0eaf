#include "models/checkpoint/text_model.h"

#include <algorithm>

#include "models/checkpoint/places.h"

namespace tileq {
namespace {

bool is_known(const Json& config) {
  return find_architecture_for(value_or<std::string>(config, "model_type", "")) != nullptr;
}

void drop(Safetensors& source, const std::function<bool(const std::string& name)>& is_unwanted) {
  const auto is_dropped = [&](const auto& entry) { return is_unwanted(entry.first); };
  std::erase_if(source.tensors, is_dropped);
  std::erase_if(source.absent, is_dropped);
}

bool names_a_text_model(const std::string& name) {
  return std::ranges::any_of(
      std::array{"language_model.", "model.language_model.", "model.text_model."},
      [&](const char* root) { return name.starts_with(root); });
}

}  // namespace

Json text_config(const Json& json) {
  const Json& inner = member(json, "text_config");
  if (is_known(json) || !member(inner, "model_type").is_string()) return json;
  // The wrapper may be one that converts with another text model, so a refusal names both.
  concerning(concat("the text model of '", value_or<std::string>(json, "model_type", ""), "'"),
             [&] { model_type_named(required<std::string>(inner, "model_type")); });
  Json text = inner;
  for (const char* key : {"quantization_config", "transformers_weights", "_name_or_path",
                          "bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (!member(json, key).is_null()) text[key] = json[key];
  }
  // Versions of transformers differ in which of the two they go by. A stored lm_head counts anyway.
  if (value_or(json, "tie_word_embeddings", false)) text["tie_word_embeddings"] = true;
  return text;
}

void keep_text_model(Config& config, Safetensors& source) {
  if (std::ranges::any_of(source.tensors,
                          [](const auto& entry) { return names_a_text_model(entry.first); })) {
    drop(source, [](const std::string& name) {
      return !names_a_text_model(name) && !name.starts_with("lm_head.");
    });
  }

  Hyperparameters& shape = config.shape;
  const TensorNames names = shape.architecture->tensor_names();
  // The number of the prediction layer that a tensor is in, from 1, or else 0.
  const auto prediction_layer = [&](const std::string& name) {
    const int64_t beyond = layer_of(names, name) + 1 - shape.layers;
    return beyond > 0 && beyond <= shape.prediction_layers ? beyond : 0;
  };
  if (names.prediction.empty())
    drop(source, [&](const std::string& name) { return prediction_layer(name) > 0; });
  int64_t stored = 0;
  for (const auto& entry : source.tensors) stored = std::max(stored, prediction_layer(entry.first));
  shape.prediction_layers = stored;
}

}  // namespace tileq
