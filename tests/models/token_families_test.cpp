// data/tokenizers.json has a small tokenizer in the form of each family's, with the ids that the
// tokenizers package or tiktoken gives.
#include <ctime>

#include "models/checkpoint/vocabulary/vocabulary.h"
#include "models/tokenizer/tokenizer.h"
#include "quants/format.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("tokenizer");

using Ids = std::vector<int32_t>;
using Texts = std::vector<std::string>;

constexpr int64_t kRows = 720;

const Json& fixtures() {
  static const Json all = read_json(data_path("tokenizers.json"));
  return all;
}

const Json& fixture_named(const std::string& name) {
  const Json& all = fixtures()["tokenizers"];
  const auto found =
      std::ranges::find_if(all, [&](const Json& each) { return each["name"] == name; });
  REQUIRE(found != all.end());
  return *found;
}

// The files of a fixture, to be changed.
struct Files {
  explicit Files(const std::string& name)
      : tokenizer(member(fixture_named(name), "tokenizer")),
        settings(fixture_named(name)["settings"]),
        ranks(value_or<std::string>(fixture_named(name), "ranks", "")) {
    if (!tokenizer.is_null() && !tokenizer["model"].contains("vocab")) {
      tokenizer["model"].update(fixtures()["model"]);
    }
  }

  Metadata keys(const TokenizerClass& usual_class = {}) const {
    const Folder folder;
    if (!tokenizer.is_null()) write_file(folder / "tokenizer.json", tokenizer.dump());
    if (!ranks.empty()) write_file(folder / "tiktoken.model", ranks);
    write_file(folder / "tokenizer_config.json", settings.dump());
    ModelData model;
    model.metadata.set("general.architecture", Value::text("llama"));
    model.add({"token_embd.weight", &format_named("F32"), {1, kRows}, {}});
    import_vocabulary(folder / "", Json::object(), usual_class, {}, Need::kWholeFile, model);
    CHECK(model.warnings.empty());
    return model.metadata;
  }

  Json tokenizer;
  Json settings;
  std::string ranks;
};

void check_ids(const Metadata& keys, const std::string& name) {
  const Tokenizer tokenizer(keys);
  const Json& fixture = fixture_named(name);
  const auto texts = fixtures()["texts"].get<Texts>();
  for (size_t i = 0; i < texts.size(); ++i) {
    CHECK_MESSAGE(tokenizer.encode(texts[i], {.add_bos = false}) == fixture["ids"][i].get<Ids>(),
                  texts[i]);
  }
  if (const Json& chat = member(fixture, "chat"); !chat.is_null()) {
    CHECK(tokenizer.encode(chat["text"].get<std::string>(), {.add_bos = false}) ==
          chat["ids"].get<Ids>());
  }
}

std::string token_of(const Metadata& keys, const char* role) {
  const int64_t id = keys.integer(concat("tokenizer.ggml.", role, "_token_id"), 0, kRows - 1);
  return keys.texts("tokenizer.ggml.tokens", kRows)[id];
}

std::set<std::string> endings_of(const Metadata& keys) {
  const Tokenizer tokenizer(keys);
  const Texts tokens = keys.texts("tokenizer.ggml.tokens", kRows);
  std::set<std::string> endings;
  for (int32_t id = 0; id < kRows; ++id) {
    if (tokenizer.ends_text(id)) endings.insert(tokens[id]);
  }
  return endings;
}

TEST_CASE("each family's tokenizer gets its name, its ids and its endings") {
  for (const Json& fixture : fixtures()["tokenizers"]) {
    const auto name = fixture["name"].get<std::string>();
    CAPTURE(name);
    Metadata keys = Files(name).keys();
    CHECK(keys.text("tokenizer.ggml.pre", keys.text("tokenizer.ggml.model")) == name);
    const auto endings = fixture["endings"].get<std::set<std::string>>();
    CHECK(endings_of(keys) == endings);
    // Other converters write none of these, so the name and the tokens have to say it all.
    CHECK(keys.find(kNfcKey) == nullptr);
    CHECK(keys.find(kIgnoreMergesKey) == nullptr);
    for (const char* key : {"tokenizer.ggml.normalizer.nfc", "tokenizer.ggml.eos_token_id",
                            "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"}) {
      keys.erase(key);
    }
    check_ids(keys, name);
    CHECK(endings_of(keys) == endings);
  }
}

TEST_CASE("each pre-tokenizer cuts where the tokenizers package does") {
  const auto texts = fixtures()["texts"].get<Texts>();
  for (const Json& fixture : fixtures()["tokenizers"]) {
    const auto name = fixture["name"].get<std::string>();
    if (name == kMergedPiecesKind) continue;
    const PreTokenizer pre_tokenizer(*find_pre_tokenizer(name));
    for (size_t i = 0; i < texts.size(); ++i) {
      std::vector<size_t> lengths;
      pre_tokenizer.split(texts[i], [&](std::string_view word) { lengths.push_back(word.size()); });
      CHECK_MESSAGE(lengths == fixture["cuts"][i].get<std::vector<size_t>>(), name, ": ", texts[i]);
    }
  }
}

TEST_CASE("the roles of tokens are those that other engines need") {
  const std::vector<std::array<const char*, 3>> cases = {
      {"glm4", "bos", "[gMASK]"},         {"glm4", "eot", "<|user|>"},
      {"glm4", "eom", "<|observation|>"}, {"gpt-4o", "eom", "<|call|>"},
      {"llama4", "eot", "<|eot|>"},       {"llama4", "eom", "<|eom|>"},
      {"kimi-k2", "eot", "<|im_end|>"},   {"gemma4", "eot", "<turn|>"}};
  for (const auto& [name, role, token] : cases) {
    const std::string found = token_of(Files(name).keys(), role);
    const std::string expected = token;
    CHECK(found == expected);
  }
  for (const char* name : {"glm4", "kimi-k2"}) CHECK(!Tokenizer(Files(name).keys()).added_bos());
}

TEST_CASE("<|end|> stops gpt-oss only if the settings make it EOS") {
  Files files("gpt-4o");
  files.settings["eos_token"] = "<|end|>";
  CHECK(endings_of(files.keys()).contains("<|end|>"));
}

TEST_CASE("Qwen 3.5's class brings its own pattern to files that Qwen 2's class saved") {
  Files files("qwen2");
  files.settings["tokenizer_class"] = "Qwen2Tokenizer";
  check_ids(files.keys({"Qwen3_5Tokenizer", true}), "qwen35");
  check_ids(files.keys({"Qwen3_5Tokenizer", false}), "qwen2");
  files.settings["tokenizer_class"] = "Qwen3_5Tokenizer";
  check_ids(files.keys(), "qwen35");
}

TEST_CASE("Kimi's ranks give the ids, with or without the merges that are written") {
  Files files("kimi-k2");
  files.tokenizer = Files("qwen2").tokenizer;  // Its class does not read this.
  Metadata keys = files.keys();
  // In an engine that goes by the list, each token comes from its own merge, best id first.
  const Texts tokens = keys.texts("tokenizer.ggml.tokens", kRows);
  const Bpe listed(tokens, keys.texts("tokenizer.ggml.merges", kRows), true, -1);
  const PreTokenizer pre_tokenizer(*find_pre_tokenizer("kimi-k2"));
  const auto texts = fixtures()["texts"].get<Texts>();
  for (size_t i = 0; i < texts.size(); ++i) {
    Ids ids;
    pre_tokenizer.split(texts[i], [&](std::string_view word) { listed.append_tokens(word, ids); });
    CHECK(ids == fixture_named("kimi-k2")["ids"][i].get<Ids>());
  }
  keys.erase("tokenizer.ggml.merges");
  check_ids(keys, "kimi-k2");
}

TEST_CASE("a tiktoken.model that is broken or of another class is refused") {
  const Files good("kimi-k2");
  const std::string cut = good.ranks.substr(0, good.ranks.rfind('\n', 5000) + 1);
  const std::string first = good.ranks.substr(0, good.ranks.find(' '));
  const std::string last = good.ranks.substr(0, good.ranks.rfind('\n', good.ranks.size() - 2) + 1);
  const auto count = std::ranges::count(good.ranks, '\n');
  const std::vector<std::pair<std::string, std::string>> cases = {
      {cut, "cut short or of another model"},
      {good.ranks + "enp6 5\n", "two tokens have the rank 5"},
      {good.ranks + "enp6 9999\n", concat("no token has the rank ", count)},
      {concat(last, first, ' ', count - 1), "has two ranks"},
      {"enp6\n", "line 1: it is not a token and a rank"},
      {"\nenp6 -1\n", "line 2: it is not a token and a rank"},
      {"enp6 99999999999999999999\n", "not a token and a rank"},
      {"enp 0\n", "not base64"},
      {"e\u00e9p 0\n", "not base64"},
      {"==== 0\n", "not base64"},
      {" 0\n", "not base64"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
  };
  for (const auto& each : cases) {
    Files files = good;
    files.ranks = each.first;
    check_refused(each.second, [&] { files.keys(); });
  }
  Files files = good;
  files.settings["auto_map"]["AutoTokenizer"][0] = "other.TikTokenTokenizer";
  check_refused("other code than Kimi's", [&] { files.keys(); });
  files.settings["tokenizer_class"] = "Other";
  check_refused("must be Kimi's TikTokenTokenizer, not 'Other'", [&] { files.keys(); });
  files.settings = {{"tokenizer_class", "TikTokenTokenizer"}};
  files.ranks = concat(good.ranks, std::string(4000, 'e'), ' ', count);
  check_refused("above the limit of 2048", [&] { files.keys(); });
  files.ranks = "YQ== 0\n";
  check_refused("no token for the byte 0", [&] { files.keys(); });
}

TEST_CASE("a tokenizer.json with Kimi's pattern must merge in the order of its ids") {
  Files files("qwen2");
  files.tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] =
      fixture_named("kimi-k2")["patterns"][0];
  CHECK(files.keys().text("tokenizer.ggml.pre") == "kimi-k2");
  Json& merges = files.tokenizer["model"]["merges"];
  std::swap(merges[0], merges[1]);
  check_refused("in the order of the tokens that they make", [&] { files.keys(); });
}

TEST_CASE("Gemma 4's tokenizer always adds BOS, shows its channels, and gives a text back") {
  Metadata keys = Files("gemma4").keys();
  CHECK(keys.flag("tokenizer.ggml.add_bos_token"));
  keys.set("tokenizer.ggml.add_bos_token", Value::flag(false));
  const Tokenizer tokenizer(keys);
  CHECK(tokenizer.added_bos().has_value());
  const std::string text = " The  ferry\n\n\U0001F6A2<|channel>\u00e9";
  std::string decoded;
  for (const int32_t id : tokenizer.encode("<|turn>" + text, {})) decoded += tokenizer.decode(id);
  CHECK(decoded == text);

  for (const auto& each : {std::pair{"The", "is not two tokens"},
                           {"no such", "not in the vocabulary"},
                           {"e ", "not in the vocabulary"},
                           {"<0x41> e", "joins a byte token"}}) {
    keys.set("tokenizer.ggml.merges", Value::array(Texts{each.first}));
    check_refused(each.second, [&] { const Tokenizer broken(keys); });
  }
}

TEST_CASE("no pre-tokenizer takes the square of a run's length") {
  // Each run takes milliseconds in linear time, and seconds otherwise.
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    const PreTokenizer pre_tokenizer(kind);
    for (const std::string unit : {"\t", "\u0301", "\u4F60", "\u01C5", "A\u05D0"}) {
      std::string text;
      for (int i = 0; i < 40000; ++i) text += unit;
      text += '1';
      size_t length = 0;
      const std::clock_t start = std::clock();
      pre_tokenizer.split(text, [&](std::string_view word) { length += word.size(); });
      CHECK_MESSAGE(std::clock() - start < CLOCKS_PER_SEC, kind.names[0], ": ", unit);
      CHECK(length == text.size());
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
