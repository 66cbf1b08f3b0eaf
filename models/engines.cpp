#include "models/engines.h"

#include <algorithm>

#include "base/letters.h"

namespace tileq {

bool engines_refuse(std::string_view family, std::string_view tensor) {
  if (family == "phi3")
    return tensor.ends_with(".ffn_gate.weight") || tensor == "rope_freqs.weight";
  if (family != "qwen2" && family != "qwen3" && family != "qwen3moe") return false;
  return tensor.starts_with("rope_") || tensor.ends_with("attn_output.bias");
}

bool runs_in(Engine engine, const ModelData& model) {
  const std::string family = model.metadata.text("general.architecture", "");
  if (engine == Engine::kIk && family == "gpt2") return false;  // It aborts.
  return std::ranges::all_of(model.tensors(), [&](const Tensor& tensor) {
    return reads(engine, *tensor.format) && !engines_refuse(family, tensor.name);
  });
}

void avoid_reserved_name(Metadata& metadata) {
  const auto tokens = metadata.texts("tokenizer.ggml.tokens", kMaxArrayTexts);
  const auto has = [&](const char* token) { return std::ranges::count(tokens, token) > 0; };
  if (std::ranges::all_of(std::array{"<s>", "</s>", "<unk>", "<|endoftext|>"}, has)) return;
  std::string name = metadata.text("general.name");
  for (const std::string_view reserved : {"phi3", "phi-3"}) {
    for (size_t at = 0; (at = to_lower(name).find(reserved)) != std::string::npos;)
      name.replace(at + 3, reserved.size() - 3, " 3");
  }
  metadata.set("general.name", Value::text(name));
}

}  // namespace tileq
