#include "models/checkpoint/checkpoint.h"

#include "ggml/gguf.h"
#include "models/checkpoint/card/model_card.h"
#include "models/checkpoint/fused_gates.h"
#include "models/checkpoint/generation_config.h"
#include "models/checkpoint/text_model.h"
#include "models/checkpoint/vocabulary/vocabulary.h"
#include "models/checkpoint/weights.h"
#include "models/engines.h"
#include "models/model_graph.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// In a Hugging Face cache, the folder is models--OWNER--NAME/snapshots/HASH. A path need not be
// UTF-8, as GGUF's strings must.
std::string model_name(const fs::path& folder) {
  const fs::path whole = fs::canonical(folder);
  const std::string repository = whole.parent_path().parent_path().filename();
  return printable(repository.starts_with("models--")
                       ? repository.substr(repository.rfind("--") + 2)
                       : whole.filename().string());
}

// Given models--OWNER--NAME itself, that is the snapshot of the main branch.
fs::path snapshot_in(const fs::path& folder) {
  const fs::path reference = folder / "refs" / "main";
  if (fs::exists(folder / "config.json") || !fs::exists(reference)) return folder;
  const std::string hash = read_text(reference);
  return folder / "snapshots" / hash.substr(0, hash.find_first_not_of("0123456789abcdef"));
}

ModelData import_checkpoint(const fs::path& folder, Need need) {
  const fs::path config_path = folder / "config.json";
  const Json whole = read_json(config_path);
  const Json json = concerning_json(config_path, [&] { return text_config(whole); });
  Config config = concerning_json(config_path, [&] { return parse_config(json); });
  const QuantizationConfig quantization = read_quantization_config(folder, json);
  Safetensors source = read_safetensors(folder, config.weights_file);
  keep_text_model(config, source);

  ModelData model;
  model.files = source.files;
  model.files.push_back(config_path);
  model.files.insert(model.files.end(), quantization.files.begin(), quantization.files.end());
  model.warnings = config.warnings;
  if (fs::exists(folder / "adapter_config.json")) {
    model.warnings.emplace_back(
        "the adapter in adapter_config.json is not applied; merge it into the weights first");
  }
  concerning(folder.string(), [&] {
    config.shape.write(model.metadata);
    for (const auto& [key, value] : config.own_keys.entries()) model.metadata.set(key, value);
    model.metadata.set("general.name", Value::text(model_name(folder)));
    import_weights(std::move(source), config, quantization, model);
  });
  if (need == Need::kWeights) return model;

  const GenerationConfig generation = read_generation_config(folder, json, model);
  import_vocabulary(folder, json, config.tokenizer_class, generation.stop_ids, need, model);
  if (need == Need::kTokenizer) return model;

  // No file should be written with a tokenizer that is refused when it is used.
  concerning(folder.string() + ": its tokenizer", [&] { return Tokenizer(model.metadata); });
  for (const auto& [key, value] : generation.sampling.entries()) model.metadata.set(key, value);
  import_model_card(folder, json, model);
  avoid_reserved_name(model.metadata);
  if (wants_fused_gates(model)) model = fuse_gates(model);
  return model;
}

// Quantizing and verifying need only the tensors that are there, and would not notice the others.
void warn_of_unfit_tensors(ModelData& model) {
  if (model.tensors().empty()) return;  // A file may hold only a vocabulary.
  try {
    Hyperparameters::read(model.metadata);
  } catch (const Error&) {
    return;  // With another architecture or other keys, we cannot tell which tensors it needs.
  }
  try {
    check_tensors(model);
  } catch (const Error& error) {
    model.warnings.push_back(concat("tileq cannot run this file: ", error.what()));
  }
}

ModelData open_gguf(const fs::path& path, Need need) {
  ModelData model = read_gguf(path);
  warn_of_unfit_tensors(model);
  if (need != Need::kWeights && lacks_merge_order(model.metadata)) {
    model.warnings.emplace_back(
        "all of tokenizer.ggml.scores are equal, so text is cut as llama.cpp cuts it, and not as "
        "the model was trained. 'tileq convert' keeps the order of merges, given the model's "
        "folder");
  }
  return model;
}

}  // namespace

ModelData open_model(const fs::path& path, Need need) {
  if (fs::is_directory(path)) return import_checkpoint(snapshot_in(path), need);
  if (path.extension() == ".safetensors") {
    fail(path.string(), ": name the folder that holds it and its config.json");
  }
  return open_gguf(path, need);
}

}  // namespace tileq
