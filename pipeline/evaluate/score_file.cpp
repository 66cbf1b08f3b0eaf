#include "pipeline/evaluate/score_file.h"

#include <nlohmann/json.hpp>

#include "base/output_file.h"
#include "pipeline/model_hashes.h"

namespace tileq {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Summary, scored_tokens, perplexity, perplexity_error, kld,
                                   kld_error, kld_p99, same_top)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ScoreFile::Entry, quant, base)

namespace {

constexpr const char* kScoresField = "tileq_scores";

}  // namespace

ScoreFile::ScoreFile(std::filesystem::path path) : path_(std::move(path)) {
  if (!std::filesystem::exists(path_)) return;
  try {
    nlohmann::json::parse(MappedFile(path_).text()).at(kScoresField).get_to(entries_);
  } catch (const nlohmann::json::exception&) {
    fail(path_.string(), " is not a file of tileq's scores, so it was left alone");
  }
}

void ScoreFile::check_writable(std::span<const std::filesystem::path> inputs) const {
  tileq::check_writable(path_, inputs);
}

std::optional<ScoreFile::Entry> ScoreFile::find(const std::string& circumstances) const {
  const auto found = entries_.find(name_for(circumstances));
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

void ScoreFile::add(const std::string& circumstances, const Entry& entry) {
  // JSON has no infinity, which is the perplexity of a ruined model.
  if (path_.empty() || !std::isfinite(entry.quant.perplexity_error + entry.base.perplexity_error))
    return;
  entries_[name_for(circumstances)] = entry;
  write_whole_file(path_, nlohmann::json{{kScoresField, entries_}}.dump(2) + '\n', {});
}

}  // namespace tileq
