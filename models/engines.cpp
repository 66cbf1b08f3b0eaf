#include "models/engines.h"

#include <algorithm>

#include "base/error.h"
#include "base/letters.h"
#include "models/conventions.h"

namespace tileq {
namespace {

bool suits(Engine engine, const Conventions& conventions, const Metadata& keys) {
  try {
    return conventions.runs_in(engine, keys);
  } catch (const Error&) {
    return true;  // An engine may well read keys that we cannot.
  }
}

}  // namespace

bool runs_in(Engine engine, const ModelData& model) {
  const Conventions& conventions = conventions_of(model.metadata);
  return suits(engine, conventions, model.metadata) &&
         std::ranges::all_of(model.tensors(), [&](const Tensor& tensor) {
           return reads(engine, *tensor.format) && !conventions.engines_refuse(tensor.name);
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
