#include "tools/models/engines.h"

#include <algorithm>

#include "base/letters.h"

namespace tileq {
namespace {

// Their loaders refuse a tensor that they do not expect.
bool is_unexpected(const std::string& family, const std::string& name) {
  if (family == "phi3") return name.ends_with(".ffn_gate.weight");
  if (family != "qwen2" && family != "qwen3" && family != "qwen3moe") return false;
  return name.starts_with("rope_") || name.ends_with("attn_output.bias");
}

}  // namespace

bool runs_in(Engine engine, const ModelData& model) {
  const std::string family = model.metadata.text("general.architecture", "");
  if (engine == Engine::kIk && family == "gpt2") return false;  // It aborts.
  return std::ranges::all_of(model.tensors(), [&](const Tensor& tensor) {
    return reads(engine, *tensor.format) && !is_unexpected(family, tensor.name);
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
