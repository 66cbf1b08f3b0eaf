#include "models/checkpoint/vocabulary/special_tokens.h"

#include <algorithm>

#include "models/checkpoint/vocabulary/tokenizer_json.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

// A setting names a token by its text, or by an object that also has its flags.
std::string text_of(const Json& named) {
  return named.is_string() ? named.get<std::string>() : value_or<std::string>(named, "content", "");
}

void define_named_token(const Json& named, TokenList& list) {
  const std::string text = text_of(named);
  if (const auto id = list.find(text); id && list.type(*id) != kNormalToken) return;
  Json token = named.is_object() ? named : Json::object();
  token["content"] = text;
  token["special"] = true;
  list.define_added(list.next_id(), token);
}

// The ids that the post-processor puts around a text.
struct Frame {
  std::vector<int64_t> before;
  std::vector<int64_t> after;
  std::vector<int64_t> between;  // Two texts.
};

// Adds the ids that stand after `count` of the texts in a template.
void append_template_ids(const Json& step, const char* form, int count, std::vector<int64_t>& ids) {
  for (const Json& part : member(step, form)) {
    if (part.contains("Sequence")) {
      --count;
    } else if (count == 0) {
      const auto name = required<std::string>(member(part, "SpecialToken"), "id");
      const auto own =
          required<std::vector<int64_t>>(member(member(step, "special_tokens"), name), "ids");
      // Two are enough to refuse it, and a template could repeat a long list.
      if (!own.empty()) ids.insert(ids.end(), std::min<size_t>(own.size(), 2), own[0]);
      if (ids.size() > 1) return;
    }
  }
}

Frame frame_of(const Json& tokenizer) {
  Frame frame;
  for (const Json* step : steps_of(member(tokenizer, "post_processor"), "processors")) {
    const std::string type = type_of(*step);
    const auto is_text = [](const Json& part) { return part.contains("Sequence"); };
    if (type == "RobertaProcessing" || type == "BertProcessing") {
      if (!step->contains("cls") || !step->contains("sep"))
        fail("the post-processor lacks 'cls' or 'sep'");
      frame.before.push_back(integer_of(step->at("cls").at(1)));
      frame.after.push_back(integer_of(step->at("sep").at(1)));
      frame.between = frame.after;
    } else if (type == "TemplateProcessing" &&
               std::ranges::count_if(member(*step, "single"), is_text) == 1) {
      append_template_ids(*step, "single", 0, frame.before);
      append_template_ids(*step, "single", 1, frame.after);
      append_template_ids(*step, "pair", 1, frame.between);
    } else if (type != "ByteLevel") {
      fail("the post-processor's ", type, " step is not supported with these settings");
    }
  }
  if (frame.before.size() > 1 || frame.after.size() > 1) {
    fail("the post-processor adds several tokens at one end of a text, which is not supported");
  }
  return frame;
}

class SpecialTokens {
 public:
  SpecialTokens(const TokenizerFiles& files, const Json& config, const TokenList& list,
                ModelData& model)
      : settings_(files.settings), config_(config), list_(list), model_(model) {}

  // By the tokenizer's settings, and failing those by config.json.
  std::optional<int64_t> id_of(std::string_view role) const {
    const std::string text = text_of(member(settings_, concat(role, "_token")));
    if (const auto id = list_.find(text); id && !text.empty()) return id;
    const Json& numbered = member(config_, concat(role, "_token_id"));
    if (numbered.empty()) return {};
    const int64_t id = integer_of(numbered.front());  // One id, or a list.
    return is_token(id) ? std::optional(id) : std::nullopt;
  }

  // The token that the post-processor adds, if it adds one, takes over the role.
  std::optional<int64_t> id_of(std::string_view role, const std::vector<int64_t>& added) const {
    if (added.empty()) return id_of(role);
    if (!is_token(added[0])) {
      fail("the post-processor adds the id ", added[0], ", but the model has only ", list_.size(),
           " embeddings");
    }
    return added[0];
  }

  void set_id(std::string_view role, std::optional<int64_t> id) {
    if (id) model_.metadata.set(concat("tokenizer.ggml.", role, "_token_id"), Value::u32(*id));
  }

  // GGUF has keys for only two beside EOS, so those go first to ids that engines would not guess.
  void set_stop_ids(std::optional<int64_t> eos, const std::vector<int64_t>& ids) {
    std::vector<int32_t> others;
    std::set<int64_t> seen = {eos.value_or(-1)};
    for (const int64_t id : ids) {
      if (is_token(id) && seen.insert(id).second) others.push_back(static_cast<int32_t>(id));
    }
    const auto is_unusual = [&](int32_t id) { return !is_usual_ending(list_.text(id)); };
    if (others.size() > 2) {
      std::ranges::sort(others, {}, [&](int32_t id) { return std::pair(!is_unusual(id), id); });
      model_.metadata.set(kStopIdsKey, Value::array(others));
      if (is_unusual(others[2])) {
        model_.warnings.push_back(
            concat("GGUF names only three ids that end a text, so other engines "
                   "may run past '",
                   list_.text(others[2]), "'"));
      }
    }
    const auto ends_message = [&](int32_t id) {
      return list_.text(id) == "<|eom_id|>" || list_.text(id) == "<|eom|>";
    };
    if (others.size() > 1 && ends_message(others[0])) std::swap(others[0], others[1]);
    if (!others.empty()) set_id("eot", others[0]);
    if (others.size() > 1) set_id("eom", others[1]);
  }

 private:
  bool is_token(int64_t id) const { return id >= 0 && id < list_.size(); }

  const Json& settings_;
  const Json& config_;
  const TokenList& list_;
  ModelData& model_;
};

}  // namespace

std::set<std::string> named_token_texts(const TokenizerFiles& files) {
  std::set<std::string> texts;
  for (const Json& named : files.named) texts.insert(text_of(named));
  return texts;
}

void define_named_tokens(const TokenizerFiles& files, TokenList& list) {
  for (const Json& named : files.named) define_named_token(named, list);
}

void warn_of_appended_eos(const TokenizerFiles& files, ModelData& model) {
  const std::string key = "tokenizer.ggml.add_eos_token";
  if (!model.metadata.flag(key)) return;
  const bool is_ignored =
      files.source.filename() == "tokenizer.json" && frame_of(files.tokenizer).after.empty();
  model.warnings.push_back(concat(
      "the tokenizer appends EOS to each text, which makes llama-perplexity abort; --override-kv ",
      key, "=bool:false turns that off",
      is_ignored ? ". Only add_eos_token in tokenizer_config.json asks for it, which transformers "
                   "5 ignores beside a tokenizer.json"
                 : ""));
}

void import_special_tokens(const TokenizerFiles& files, const Json& config,
                           std::span<const int64_t> stop_ids, const TokenList& list,
                           ModelData& model) {
  const Json& settings = files.settings;
  const Frame frame = frame_of(files.tokenizer);
  SpecialTokens special(files, config, list, model);
  auto bos = special.id_of("bos", frame.before);
  if (!bos && !files.family.bos.empty()) bos = list.find(files.family.bos);
  const auto eos = special.id_of("eos", frame.after);
  const auto separator = special.id_of("sep");
  special.set_id("bos", bos);
  special.set_id("eos", eos);
  special.set_id("unknown", special.id_of("unk"));
  special.set_id("seperator", separator);  // So GGUF spells it.
  special.set_id("padding", special.id_of("pad"));
  special.set_id("mask", special.id_of("mask"));

  std::vector<int64_t> endings;
  for (const char* role : {"eos", "eot", "eom"})
    endings.push_back(special.id_of(role).value_or(-1));
  for (const std::string& token : files.family.endings)
    endings.push_back(list.find(token).value_or(-1));
  endings.insert(endings.end(), stop_ids.begin(), stop_ids.end());
  special.set_stop_ids(eos, endings);

  const auto set_flag = [&](const std::string& key, bool value) {
    model.metadata.set("tokenizer.ggml." + key, Value::flag(value));
  };
  // The engines add it for this kind, whatever the key says.
  const bool needs_bos = model.metadata.text("tokenizer.ggml.model") == kMergedPiecesKind;
  set_flag("add_bos_token",
           bos && (needs_bos || !frame.before.empty() ||
                   value_or(settings, "add_bos_token", files.tokenizer.is_null())));
  set_flag("add_eos_token",
           eos && (!frame.after.empty() || value_or(settings, "add_eos_token", false)));
  if (!frame.between.empty()) {
    set_flag("add_sep_token",
             frame.after.empty() && (frame.between[0] == eos || frame.between[0] == separator));
  }
}

}  // namespace tileq
