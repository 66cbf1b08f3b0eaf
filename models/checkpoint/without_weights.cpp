#include "models/checkpoint/without_weights.h"

#include "models/checkpoint/generation_config.h"
#include "models/checkpoint/text_model.h"
#include "models/checkpoint/vocabulary/vocabulary.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// For a config that does not give the size. Spare ids are never the result of encoding.
constexpr int64_t kAmpleVocabulary = 1 << 19;

Json read_text_config(const fs::path& path) {
  const Json whole = read_json(path);
  return concerning_json(path, [&] { return text_config(whole); });
}

}  // namespace

void check_config(const fs::path& folder) {
  const Json json = read_text_config(folder / "config.json");
  concerning_json("config.json", [&] { parse_config(json); });
}

ModelData open_tokenizer(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const Json json = read_text_config(path);
  const Config config = concerning_json(path, [&] { return parse_config(json); });
  const int64_t tokens =
      concerning_json(path, [&] { return read_size(json, "vocab_size", kAmpleVocabulary); });
  ModelData model;
  config.shape.write(model.metadata);
  // The vocabulary is read against the number of embeddings.
  model.add({"token_embd.weight", &format_named("F32"), {1, tokens}, {}});
  const GenerationConfig generation = read_generation_config(folder, json, model);
  import_vocabulary(folder, json, config.tokenizer_class, generation.stop_ids, Need::kTokenizer,
                    model);
  ModelData keys;
  keys.metadata = std::move(model.metadata);
  keys.warnings = std::move(model.warnings);
  return keys;
}

}  // namespace tileq
