#include "models/checkpoint/vocabulary/tiktoken_model.h"

#include <yaml-cpp/binary.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "base/placeholder.h"
#include "models/text/text.h"
#include "models/tokenizer/bpe.h"

namespace tileq {
namespace {

constexpr int64_t kReservedTokens = 256;

void check_class(const TokenizerFiles& files) {
  if (files.class_name != kTiktokenClass) {
    fail("without tokenizer.json, 'tokenizer_class' must be Kimi's ", kTiktokenClass, ", not '",
         files.class_name, "'");
  }
  const Json& code = member(member(files.settings, "auto_map"), "AutoTokenizer");
  const auto is_kimis = [](const Json& entry) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    return name.ends_with(concat("tokenization_kimi.", kTiktokenClass)) ||
           name.ends_with(concat("tokenization_moonshot.", kTiktokenClass));
  };
  if (!code.is_null() && std::none_of(code.begin(), code.end(), is_kimis)) {
    fail("'auto_map' names other code than Kimi's, so tileq cannot tell how it cuts text");
  }
}

std::string from_base64(const std::string& text) {
  // The library reads out of bounds on other characters, and drops a last group that is short.
  const bool is_plain =
      text.size() % 4 == 0 && !text.starts_with('=') &&
      std::ranges::all_of(text, [](char letter) { return letter >= '+' && letter <= 'z'; });
  const auto bytes = is_plain ? YAML::DecodeBase64(text) : std::vector<unsigned char>();
  if (bytes.empty() || YAML::EncodeBase64(bytes.data(), bytes.size()) != text) {
    fail("the token is not base64");
  }
  return {bytes.begin(), bytes.end()};
}

std::pair<int64_t, std::string> parse_line(const std::string& line) {
  const size_t space = line.find(' ');
  const char* end = line.data() + line.size();
  int64_t rank = -1;
  if (space == std::string::npos || std::from_chars(&line[space + 1], end, rank).ptr != end ||
      rank < 0) {
    fail("it is not a token and a rank");
  }
  return {rank, spell_bytes(from_base64(line.substr(0, space)))};
}

// As spelled, by rank.
std::vector<std::string> parse_ranks(const std::string& text) {
  refuse_placeholder(text);
  std::vector<std::pair<int64_t, std::string>> entries;
  std::istringstream lines(replace_all(text, "\r\n", "\n"));
  int64_t number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.empty()) continue;
    if (std::ssize(entries) == kMaxVocabulary) fail("it has over ", kMaxVocabulary, " tokens");
    entries.push_back(concerning(concat("line ", number), [&] { return parse_line(line); }));
  }
  std::ranges::sort(entries);
  std::vector<std::string> tokens;
  tokens.reserve(entries.size());
  for (auto& [rank, token] : entries) {
    if (rank < std::ssize(tokens)) fail("two tokens have the rank ", rank);
    if (rank > std::ssize(tokens)) fail("no token has the rank ", tokens.size());
    tokens.push_back(std::move(token));
  }
  return tokens;
}

// A file that ends after any line still parses, but BOS no longer comes straight after the ranks.
void check_complete(const Json& settings, int64_t ranks) {
  const Json& added = member(settings, "added_tokens_decoder");
  if (!added.empty() && !added.contains(std::to_string(ranks))) {
    fail("it has ", ranks,
         " tokens, but the special tokens in tokenizer_config.json do not start "
         "at that id; it is cut short or of another model, so fetch it again");
  }
}

}  // namespace

void read_tiktoken_model(const std::filesystem::path& path, TokenizerFiles& files) {
  const std::string text = read_text(path);
  concerning_json(path, [&] {
    check_class(files);
    const std::vector<std::string> tokens = parse_ranks(text);
    check_complete(files.settings, std::ssize(tokens));
    Json& model = files.tokenizer["model"];
    for (size_t rank = 0; rank < tokens.size(); ++rank) {
      if (!model["vocab"].emplace(tokens[rank], rank).second) {
        fail("the token '", tokens[rank].substr(0, 100), "' has two ranks");
      }
    }
    const Bpe bpe(tokens, std::vector<int64_t>(tokens.size(), kNormalToken), false);
    model["merges"] = bpe.last_merges(tokens);
    model["ignore_merges"] = true;
  });
}

void define_reserved_tokens(const TokenizerFiles& files, TokenList& list) {
  if (files.source.filename() != "tiktoken.model") return;
  const int64_t first = std::ssize(files.tokenizer.at("model").at("vocab"));
  for (int64_t id = first; id < std::min(first + kReservedTokens, list.size()); ++id) {
    if (list.type(id) != kUnusedToken) continue;
    list.define_added(id, {{"content", concat("<|reserved_token_", id, "|>")}, {"special", true}});
  }
}

}  // namespace tileq
