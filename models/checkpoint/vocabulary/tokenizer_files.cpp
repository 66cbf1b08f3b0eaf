#include "models/checkpoint/vocabulary/tokenizer_files.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "base/placeholder.h"
#include "models/checkpoint/vocabulary/named_tokens.h"
#include "models/checkpoint/vocabulary/tiktoken_model.h"
#include "models/checkpoint/vocabulary/tokenizer_json.h"
#include "models/text/text.h"
#include "models/tokenizer/pre_tokenizer.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

std::string class_of(const Json& settings, const Json& config, const TokenizerClass& usual) {
  std::string name =
      value_or(settings, "tokenizer_class", value_or<std::string>(config, "tokenizer_class", ""));
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  const bool yields = name.empty() || (usual.is_overruled && !usual.fallback.empty());
  return yields ? std::string(usual.fallback) : name;
}

bool is_sentence_piece(const Json& tokenizer) {
  const Json& model = tokenizer.at("model");
  const auto steps = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  return is_plain_bpe(model) && value_or(model, "byte_fallback", false) &&
         (steps.empty() || type_of(*steps.back()) != "ByteLevel");
}

Json read_merges(const fs::path& path) {
  const std::string text = read_text(path);
  Json merges = Json::array();
  concerning(path.string(), [&] {
    refuse_placeholder(text);
    std::istringstream lines(replace_all(text, "\r\n", "\n"));
    for (std::string line; std::getline(lines, line);) {
      if (line.empty() || line.starts_with("#version")) continue;
      if (std::ranges::count(line, ' ') != 1)
        fail("the merge '", line.substr(0, 100), "' is not two tokens");
      if (std::ssize(merges) == kMaxVocabulary) fail("there are over ", kMaxVocabulary, " merges");
      merges.push_back(line);
    }
  });
  return merges;
}

Json byte_level_steps(const char* pre_tokenizer) {
  Json steps = Json::array();
  for (const std::string& pattern : find_pre_tokenizer(pre_tokenizer)->patterns) {
    steps.push_back(
        {{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", pattern}}}});
  }
  steps.push_back({{"type", "ByteLevel"}, {"use_regex", false}});
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

// vocab.json and merges.txt leave all else to the class.
void read_plain_bpe(const fs::path& vocabulary, const fs::path& merges, TokenizerFiles& files) {
  const bool is_qwen = files.class_name == "Qwen2Tokenizer" || files.class_name == kQwen35Class;
  if (!is_qwen && files.class_name != "GPT2Tokenizer") {
    fail(vocabulary.string(),
         ": without tokenizer.json, 'tokenizer_class' must be GPT2Tokenizer or "
         "Qwen2Tokenizer or ",
         kQwen35Class, ", not '", files.class_name,
         "'; save the tokenizer again with transformers");
  }
  Json& tokenizer = files.tokenizer;
  tokenizer["model"]["vocab"] = read_json(vocabulary);
  tokenizer["model"]["merges"] = read_merges(merges);
  tokenizer["pre_tokenizer"] = is_qwen ? byte_level_steps("qwen2") : Json{{"type", "ByteLevel"}};
  if (is_qwen) tokenizer["normalizer"]["type"] = "NFC";
  for (const char* role : {is_qwen ? "pad_token" : "bos_token", "eos_token", "unk_token"}) {
    files.settings.emplace(role, "<|endoftext|>");
  }
}

const TokenFamily& family_of(const TokenizerFiles& files) {
  std::set<std::string> added;
  for (const Json* tokens : {&member(files.tokenizer, "added_tokens"),
                             &member(files.settings, "added_tokens_decoder")}) {
    for (const Json& token : *tokens) added.insert(value_or<std::string>(token, "content", ""));
  }
  return token_family([&](const std::string& token) {
    return added.contains(token) || files.old_added.contains(token);
  });
}

}  // namespace

TokenizerFiles read_tokenizer_files(const fs::path& folder, const Json& config,
                                    const TokenizerClass& usual_class,
                                    std::vector<fs::path>& paths) {
  const auto path_of = [&](const char* name) { return paths.emplace_back(folder / name); };
  const fs::path json_path = path_of("tokenizer.json");
  const fs::path pieces_path = path_of("tokenizer.model");
  const fs::path ranks_path = path_of("tiktoken.model");
  const fs::path vocabulary_path = path_of("vocab.json");
  const fs::path settings_path = path_of("tokenizer_config.json");

  TokenizerFiles files;
  files.settings = is_present(settings_path) ? read_json(settings_path) : Json::object();
  // This key took the place of two older files.
  const bool is_old = !files.settings.contains("added_tokens_decoder");
  const fs::path map_path = path_of("special_tokens_map.json");
  const Json map = is_old ? read_json_if_present(map_path) : Json();
  const std::vector<Json> further =
      further_tokens({settings_path, files.settings}, {map_path, map});
  if (!map.is_null()) files.settings.update(map);
  if (is_old || !is_present(json_path))
    files.old_added = read_json_if_present(path_of("added_tokens.json"));
  files.class_name =
      concerning(folder.string(), [&] { return class_of(files.settings, config, usual_class); });

  // Kimi's class never reads a tokenizer.json, which other programs leave there with other
  // patterns.
  const bool has_other_files =
      is_present(json_path) || is_present(pieces_path) || is_present(vocabulary_path);
  if (is_present(ranks_path) && (files.class_name == kTiktokenClass || !has_other_files)) {
    files.source = ranks_path;
    files.is_byte_level = true;
    read_tiktoken_model(ranks_path, files);
    files.tokenizer["pre_tokenizer"] = byte_level_steps("kimi-k2");
  } else if (is_present(json_path)) {
    files.source = json_path;
    files.tokenizer = read_json(json_path);
    files.is_byte_level =
        !concerning_json(json_path, [&] { return is_sentence_piece(files.tokenizer); });
  } else if (is_present(pieces_path)) {
    files.source = pieces_path;
  } else if (is_present(vocabulary_path)) {
    files.source = vocabulary_path;
    files.is_byte_level = true;
    read_plain_bpe(vocabulary_path, path_of("merges.txt"), files);
  } else {
    fail(folder.string(),
         ": it has neither tokenizer.json nor tokenizer.model, nor vocab.json or tiktoken.model",
         is_present(folder / "tekken.json")
             ? ". tileq does not read tekken.json; save the tokenizer again with transformers"
             : "");
  }
  files.family = concerning_json(files.source, [&] { return family_of(files); });
  if ((usual_class.is_overruled && usual_class.fallback.empty()) ||
      files.class_name == "PreTrainedTokenizer" || files.class_name == "TokenizersBackend") {
    files.class_name.clear();
  }
  files.named = role_tokens(files.settings);
  files.named.insert(files.named.end(), further.begin(), further.end());
  // Beside a byte-level tokenizer.json, a tokenizer.model is of another format.
  if (!files.is_byte_level && is_present(pieces_path)) files.pieces = read_piece_model(pieces_path);
  return files;
}

}  // namespace tileq
