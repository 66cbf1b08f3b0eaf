#include "models/checkpoint/vocabulary/byte_vocabulary.h"

#include "models/checkpoint/vocabulary/tokenizer_json.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

using Steps = std::vector<const Json*>;

std::vector<std::string> patterns_of(const Steps& steps) {
  std::vector<std::string> patterns;
  bool keeps_only_matches = false;
  for (const Json* step : steps) {
    const std::string type = type_of(*step);
    const Json& behavior = member(*step, "behavior");
    const bool is_inverted = behavior == "Removed" && value_or(*step, "invert", false);
    if (type == "ByteLevel" && step == steps.back()) {
      if (value_or(*step, "use_regex", true)) patterns.emplace_back(kByteLevelPattern);
    } else if (type == "Digits" && value_or(*step, "individual_digits", false)) {
      patterns.emplace_back(kDigitPattern);
    } else if (type == "Split" && (behavior == "Isolated" || is_inverted)) {
      const auto pattern = value_or<std::string>(step->at("pattern"), "Regex", "");
      patterns.push_back(replace_all(replace_all(pattern, "\r", R"(\r)"), "\n", R"(\n)"));
      keeps_only_matches |= is_inverted;
    } else {
      fail("the pre-tokenizer's ", type, " step is not supported with these settings");
    }
  }
  // Where a kind has a single pattern, that matches all of any text, so nothing is removed.
  if (keeps_only_matches && patterns.size() > 1) {
    fail("the pre-tokenizer's Split step removes text, which is not supported");
  }
  return patterns;
}

// Other engines know from the name alone whether merges are ignored, so that counts too.
const PreTokenizerKind& closest_kind(const std::vector<std::string>& patterns, bool ignore_merges) {
  const PreTokenizerKind* found = nullptr;
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    if (kind.patterns != patterns || kind.needs_sign) continue;
    if (kind.ignore_merges == ignore_merges) return kind;
    if (found == nullptr) found = &kind;
  }
  if (found == nullptr) fail("the pre-tokenizer is unknown; tileq has ", pre_tokenizer_names());
  return *found;
}

const PreTokenizerKind& kind_of(const TokenizerFiles& files, const Steps& steps,
                                bool ignore_merges) {
  const std::vector<std::string> patterns = patterns_of(steps);
  const PreTokenizerKind* named = find_pre_tokenizer(files.family.tokenizer_name);
  if (named != nullptr && named->patterns == patterns) return *named;
  const PreTokenizerKind& kind = closest_kind(patterns, ignore_merges);
  // Qwen 3.5's folders name Qwen 2's class, which writes its own pattern when they are saved again.
  const bool is_outdated = files.class_name == kQwen35Class && kind.names[0] == "qwen2";
  return is_outdated ? *find_pre_tokenizer("qwen35") : kind;
}

void check_order_of_ranks(const std::vector<std::string>& merges, const TokenList& list) {
  int64_t previous = 0;
  for (const std::string& merge : merges) {
    const int64_t id = list.find(replace_all(merge, " ", "")).value_or(-1);
    if (id < previous) {
      fail(
          "with this pre-tokenizer, merges must be in the order of the tokens that they make, "
          "but '",
          merge, "' is not");
    }
    previous = id;
  }
}

bool normalizes(const Json& tokenizer) {
  const Steps steps = steps_of(member(tokenizer, "normalizer"), "normalizers");
  for (const Json* step : steps) {
    if (type_of(*step) != "NFC") {
      fail("the tokenizer's ", type_of(*step), " normalizer is not supported");
    }
  }
  return !steps.empty();
}

bool adds_prefix_space(const TokenizerFiles& files, const Steps& steps) {
  bool adds = value_or(*steps.back(), "add_prefix_space", false);
  // Only these classes pass their setting on to the pre-tokenizer.
  if (files.class_name == "GPT2Tokenizer" || files.class_name == "Qwen2Tokenizer" ||
      files.class_name == kQwen35Class) {
    adds = value_or(files.settings, "add_prefix_space", adds);
  }
  if (adds && steps.size() > 1) {
    fail("add_prefix_space is not supported after other steps of the pre-tokenizer");
  }
  return adds;
}

void import_unknown_byte(const Json& model, const TokenList& list, Metadata& metadata) {
  bool has_every_byte = true;
  for (int byte = 0; byte < 256; ++byte) {
    has_every_byte &= list.find(spell_bytes(std::string(1, static_cast<char>(byte)))).has_value();
  }
  const auto unknown = list.find(value_or<std::string>(model, "unk_token", ""));
  if (has_every_byte || !unknown) return;
  for (const char* key : {"fuse_unk", "byte_fallback"}) {
    if (value_or(model, key, false))
      fail("'", key, "' is not supported where some bytes have no token");
  }
  metadata.set(kUnknownByteKey, Value::u32(*unknown));
}

bool joins_two_tokens(const std::string& text, const TokenList& list) {
  constexpr size_t kLongest = 256;  // Trying every cut takes the square of the length.
  if (text.size() > kLongest) return false;
  for (size_t cut = 1; cut < text.size(); ++cut) {
    if (list.find(text.substr(0, cut)) && list.find(text.substr(cut))) return true;
  }
  return false;
}

}  // namespace

void import_byte_level(const TokenizerFiles& files, TokenList& list, Metadata& metadata) {
  const Json& model = files.tokenizer.at("model");
  const Steps steps = steps_of(member(files.tokenizer, "pre_tokenizer"), "pretokenizers");
  if (!is_plain_bpe(model) || steps.empty() || type_of(*steps.back()) != "ByteLevel") {
    fail(
        "the tokenizer is not byte-level BPE, nor BPE with byte fallback, which are all that tileq "
        "has");
  }
  const bool ignore_merges = value_or(model, "ignore_merges", false);
  const PreTokenizerKind& kind = kind_of(files, steps, ignore_merges);
  metadata.set("tokenizer.ggml.model", Value::text(kByteLevelKind));
  metadata.set("tokenizer.ggml.pre", Value::text(kind.names[0]));
  const bool nfc = normalizes(files.tokenizer);
  if (nfc) metadata.set("tokenizer.ggml.normalizer.nfc", Value::flag(true));
  if (nfc != kind.nfc) metadata.set(kNfcKey, Value::flag(nfc));
  if (ignore_merges != kind.ignore_merges)
    metadata.set(kIgnoreMergesKey, Value::flag(ignore_merges));
  const bool has_prefix = adds_prefix_space(files, steps);
  if (has_prefix) metadata.set(kBytePrefixKey, Value::flag(true));
  if (!member(files.settings, "add_prefix_space").is_null()) {
    metadata.set("tokenizer.ggml.add_space_prefix", Value::flag(has_prefix));
  }

  list.define_vocabulary(files.tokenizer,
                         [](const std::string& /*token*/) { return kNormalToken; });
  import_unknown_byte(model, list, metadata);
  const std::vector<std::string> merges = merges_of(model);
  if (kind.by_rank) check_order_of_ranks(merges, list);
  metadata.set("tokenizer.ggml.merges", Value::array(merges));
}

void check_merges_file(const TokenizerFiles& files, const TokenList& list,
                       std::vector<std::string>& warnings) {
  std::unordered_set<std::string> made;
  for (std::string& merge : merges_of(files.tokenizer.at("model"))) {
    std::erase(merge, ' ');
    made.insert(std::move(merge));
  }
  // Real vocabularies have thousands of placeholders that no merge makes, but hardly any of them
  // is two tokens joined: at most 21 in 50,000, in GPT-NeoX's.
  std::vector<int64_t> lost;
  for (int64_t id = 0; id < list.size(); ++id) {
    if (list.type(id) == kNormalToken && !made.contains(list.text(id)) &&
        joins_two_tokens(list.text(id), list)) {
      lost.push_back(id);
    }
  }
  if (lost.empty()) return;
  const std::string fault = concat("merges.txt has no merge for ", lost.size(), " of the ",
                                   list.next_id(), " tokens, such as '", list.text(lost[0]), "'");
  if (std::ssize(lost) * 100 > list.next_id()) {
    fail(fault, "; it is cut short or of another model, so fetch it again");
  }
  warnings.push_back(fault + "; it may be cut short");
}

}  // namespace tileq
