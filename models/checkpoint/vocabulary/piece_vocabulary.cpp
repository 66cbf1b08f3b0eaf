#include "models/checkpoint/vocabulary/piece_vocabulary.h"

#include <unordered_map>
#include <unordered_set>

#include "models/checkpoint/vocabulary/tokenizer_json.h"
#include "models/text/text.h"
#include "models/tokenizer/tokenizer.h"

namespace tileq {
namespace {

struct Spacing {
  bool prefix = false;
  std::string prefix_after = "added";
  std::string scheme{};  // Metaspace's, if it has that step.
  bool splits = false;   // The text is cut before each space.
};

// It finds nothing to cut where a normalizer has already marked the spaces.
bool cuts_at_spaces(const Json& step) {
  return type_of(step) == "Split" && member(member(step, "pattern"), "String") == " " &&
         !value_or(step, "invert", false);
}

// Spaces are marked by normalizers in the legacy spelling, and by Metaspace in the later one.
Spacing parse_spacing(const Json& tokenizer) {
  Spacing spacing;
  bool marked = false;
  for (const Json* step : steps_of(member(tokenizer, "normalizer"), "normalizers")) {
    const std::string type = type_of(*step);
    if (type == "Prepend" && member(*step, "prepend") == kSpaceMark && !spacing.prefix) {
      spacing.prefix = true;
    } else if (type == "Replace" && member(member(*step, "pattern"), "String") == " " &&
               member(*step, "content") == kSpaceMark) {
      marked = true;
    } else {
      fail("the tokenizer's ", type, " normalizer is not supported with these settings");
    }
  }
  for (const Json* step : steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers")) {
    if (marked && cuts_at_spaces(*step)) continue;
    const auto scheme = value_or<std::string>(*step, "prepend_scheme", "always");
    if (type_of(*step) != "Metaspace" || member(*step, "replacement") != kSpaceMark ||
        (scheme != "always" && scheme != "first" && scheme != "never")) {
      fail("the pre-tokenizer's ", type_of(*step), " step is not supported with these settings");
    }
    marked = true;
    if (!spacing.prefix && scheme != "never" && value_or(*step, "add_prefix_space", true)) {
      spacing = {true, scheme == "first" ? "none" : "added"};
    }
    spacing.scheme = scheme;
    spacing.splits = value_or(*step, "split", true);
  }
  if (!marked) fail("the tokenizer falls back to bytes, but does not mark spaces as ", kSpaceMark);
  return spacing;
}

// When a vocabulary is extended, the old tokenizer.model is often left beside it.
bool same_pieces(const Json& tokenizer, const PieceModel& model) {
  const auto added = added_ids(tokenizer);
  const Json& vocabulary = tokenizer.at("model").at("vocab");
  for (const auto& entry : vocabulary.items()) {
    const auto id = integer_of(entry.value());
    if (added.contains(id)) continue;
    if (id < 0 || id >= std::ssize(model.pieces) || model.pieces[id].text != entry.key()) {
      return false;
    }
  }
  return vocabulary.size() >= model.pieces.size();
}

std::vector<float> define_from_model(const PieceModel& model, TokenList& list) {
  std::vector<float> scores(list.size());
  for (int64_t id = 0; id < std::ssize(model.pieces); ++id) {
    list.define(id, model.pieces[id].text, model.pieces[id].type);
    scores[id] = model.pieces[id].score;
  }
  return scores;
}

using PieceIds = std::unordered_map<std::string_view, int64_t>;

// A score belongs to a piece, and so cannot allow one way of making it while it forbids another.
void check_all_cuts_merge(const PieceIds& ids, const std::vector<std::string>& merges) {
  const std::unordered_set<std::string_view> known(merges.begin(), merges.end());
  for (const auto& entry : ids) {
    for (const auto& [left, right] : cuts_of_piece(entry.first)) {
      if (!ids.contains(left) || !ids.contains(right)) continue;
      if (const std::string merge = std::string(left).append(" ").append(right);
          !known.contains(merge)) {
        fail("the merges are not SentencePiece's: '", merge, "' is missing");
      }
    }
  }
}

// Each piece scores by the first merge that makes it.
std::vector<float> scores_of_merges(const PieceIds& ids, std::vector<std::string> merges,
                                    size_t count) {
  if (std::ssize(merges) > kMaxVocabulary) fail("there are over ", kMaxVocabulary, " merges");
  check_all_cuts_merge(ids, merges);
  for (std::string& merge : merges) std::erase(merge, ' ');
  // In Llama's and Mistral's models, runs of spaces tie for last place, which a list cannot show.
  size_t last = merges.size();
  while (last > 0 && replace_all(merges[last - 1], kSpaceMark, "").empty()) --last;
  std::vector<float> scores(count);
  for (size_t rank = merges.size(); rank-- > 0;) {
    const auto found = ids.find(merges[rank]);
    if (found != ids.end()) scores[found->second] = -1 - static_cast<float>(std::min(rank, last));
  }
  return scores;
}

void define_pieces(const Json& tokenizer, TokenList& list) {
  const Json& model = tokenizer.at("model");
  list.define_vocabulary(tokenizer, [&](const std::string& piece) {
    if (member(model, "unk_token") == piece) return kUnknownToken;
    return byte_of_piece(piece) ? kByteToken : kNormalToken;
  });
}

std::vector<float> define_from_json(const Json& tokenizer, TokenList& list) {
  define_pieces(tokenizer, list);
  const auto added = added_ids(tokenizer);
  PieceIds ids;
  for (int64_t id = 0; id < list.size(); ++id) {
    if (list.type(id) == kNormalToken && !added.contains(id)) ids.emplace(list.text(id), id);
  }
  return scores_of_merges(ids, merges_of(tokenizer.at("model")), list.size());
}

// Cutting the text before each space changes nothing unless a piece could span the cut.
void refuse_inner_spaces(const TokenList& list) {
  for (int64_t id = 0; id < list.size(); ++id) {
    if (list.type(id) == kNormalToken && list.text(id).find(kSpaceMark, 1) != std::string::npos) {
      fail("Metaspace with 'split' is not supported with pieces such as '", list.text(id), "'");
    }
  }
}

// Gemma 4's kind keeps the merges themselves. Other engines give it no space prefix.
bool keeps_merges(const TokenizerFiles& files, const Spacing& spacing) {
  return files.family.tokenizer_name == kMergedPiecesKind && !files.tokenizer.is_null() &&
         !spacing.prefix && !spacing.splits;
}

void import_merged_pieces(const Json& tokenizer, TokenList& list, Metadata& metadata) {
  define_pieces(tokenizer, list);
  metadata.set("tokenizer.ggml.model", Value::text(kMergedPiecesKind));
  metadata.set("tokenizer.ggml.merges", Value::array(merges_of(tokenizer.at("model"))));
  metadata.set("tokenizer.ggml.add_space_prefix", Value::flag(false));
}

}  // namespace

void import_pieces(const TokenizerFiles& files, TokenList& list, Metadata& metadata) {
  const Json& tokenizer = files.tokenizer;
  const Json& settings = files.settings;
  const std::optional<PieceModel>& model = files.pieces;
  Spacing spacing;
  if (!tokenizer.is_null()) {
    if (value_or(tokenizer.at("model"), "ignore_merges", false)) {
      fail("ignore_merges is not supported together with byte_fallback");
    }
    spacing = parse_spacing(tokenizer);
  } else if (model) {
    spacing = {model->space_prefix, value_or(settings, "legacy", true) ? "control" : "none"};
  }
  if (keeps_merges(files, spacing)) return import_merged_pieces(tokenizer, list, metadata);
  const std::vector<float> scores = model && (tokenizer.is_null() || same_pieces(tokenizer, *model))
                                        ? define_from_model(*model, list)
                                        : define_from_json(tokenizer, list);
  if (spacing.splits) refuse_inner_spaces(list);
  metadata.set("tokenizer.ggml.model", Value::text(kPiecesKind));
  metadata.set("tokenizer.ggml.pre", Value::text("default"));
  metadata.set("tokenizer.ggml.scores", Value::array(scores));
  // Only a class that builds its own steps reads this setting.
  const bool drops_prefix =
      !files.class_name.empty() && !value_or(settings, "add_prefix_space", true);
  metadata.set("tokenizer.ggml.add_space_prefix", Value::flag(spacing.prefix && !drops_prefix));
  if (!spacing.scheme.empty()) {
    metadata.set("tokenizer.ggml.metaspace.prepend_scheme", Value::text(spacing.scheme));
  }
  if (spacing.prefix_after != "added") {
    metadata.set(kPrefixAfterKey, Value::text(spacing.prefix_after));
  }
}

void spell_runs_of_spaces(const TokenizerFiles& files, TokenList& list) {
  if (files.is_byte_level) return;
  const bool has_json = !files.tokenizer.is_null();
  const Spacing spacing = has_json ? parse_spacing(files.tokenizer)
                                   : Spacing{files.pieces && files.pieces->space_prefix};
  if (spacing.prefix || spacing.splits || keeps_merges(files, spacing)) return;
  for (int64_t id = 0; id < list.size(); ++id) {
    if (list.type(id) != kUserToken) continue;
    // Marked spaces reach only the model's own pieces.
    if (has_json && !files.tokenizer.at("model").at("vocab").contains(list.text(id))) continue;
    const std::string spaces = replace_all(list.text(id), kSpaceMark, " ");
    if (is_run_of_spaces(spaces) && !list.find(spaces)) list.respell(id, spaces);
  }
}

}  // namespace tileq
