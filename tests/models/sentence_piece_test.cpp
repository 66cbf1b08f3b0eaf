#include <cmath>
#include <random>

#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/tokenizer/tokenizer.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("tokenizer");

using namespace std::string_literals;

Metadata keys_at(const fs::path& path) { return open_model(path, Need::kTokenizer).metadata; }
Metadata piece_keys_of(const std::string& name) { return keys_at(data_path("checkpoints") / name); }

void check_samples(const Metadata& keys, const std::string& name) {
  const Tokenizer tokenizer(keys);
  const Json expected = read_json(data_path("checkpoints") / name / "expected.json");
  for (const Json& sample : expected["texts"]) {
    const auto text = sample["text"].get<std::string>();
    CHECK_MESSAGE(tokenizer.encode(text, {}) == sample["ids"].get<std::vector<int32_t>>(), text);
  }
}

std::string round_trip(const Tokenizer& tokenizer, const std::string& text) {
  std::string decoded;
  bool is_first = true;
  for (const int32_t id : tokenizer.encode(text, {.add_bos = false, .parse_special = false})) {
    decoded += tokenizer.decode(id, std::exchange(is_first, false));
  }
  return decoded;
}

TEST_CASE("pieces give the same ids from GGUF") {
  const Folder folder;
  for (const char* name : {"mistral", "phi3", "phi3-long"}) {
    write_gguf(open_model(data_path("checkpoints") / name, Need::kWholeFile), folder / "a.gguf");
    check_samples(keys_at(folder / "a.gguf"), name);
  }
}

TEST_CASE("merges stand in for a tokenizer.model that is absent, or is of another vocabulary") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("phi3");
  const Value types = *keys_at(path).find("tokenizer.ggml.token_type");
  fs::remove(path / "tokenizer.model");
  check_samples(keys_at(path), "phi3");
  CHECK(*keys_at(path).find("tokenizer.ggml.token_type") == types);
  fs::copy_file(data_path("checkpoints/phi3-long/tokenizer.model"), path / "tokenizer.model");
  check_samples(keys_at(path), "phi3");
}

TEST_CASE("beside a lone tokenizer.model, added tokens come from the settings") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("phi3");
  fs::remove(path / "tokenizer.json");
  edit_file(path / "tokenizer_config.json", "{", R"({"added_tokens_decoder": {
      "376": {"content": "<|end|>", "special": true, "rstrip": true}},)");
  write_file(path / "added_tokens.json", R"({"<|end|>": 376, "<tool>": 380})");
  const Tokenizer tokenizer(keys_at(path));
  CHECK(tokenizer.encode("<|end|> \n", {}) == std::vector{1, 376});
  CHECK(tokenizer.encode("a<tool>", {}).back() == 380);
  CHECK(tokenizer.ends_text(376));
}

TEST_CASE("an added token that has no embedding is left out, with a warning") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("mistral");
  Json tokenizer = read_json(path / "tokenizer.json");
  tokenizer["added_tokens"].push_back({{"id", 384}, {"content", "<pad>"}, {"special", true}});
  write_file(path / "tokenizer.json", tokenizer.dump());
  const ModelData model = open_model(path, Need::kTokenizer);
  check_contains(model.warnings.at(0), "such as '<pad>'");
  check_samples(model.metadata, "mistral");
}

TEST_CASE("a phi3 file from another converter swallows space after Phi-3's chat tokens") {
  Metadata keys = piece_keys_of("phi3");
  keys.erase(kRstripKey);
  const Tokenizer tokenizer(keys);
  CHECK(tokenizer.encode("<|end|>\nthe", {}) == tokenizer.encode("<|end|>the", {}));
  CHECK(tokenizer.encode("<s>\nthe", {}) != tokenizer.encode("<s>the", {}));
}

TEST_CASE("either spelling of tokenizer.json can turn the space prefix off") {
  const std::vector<std::array<std::string, 4>> cases = {
      {"mistral", "tokenizer.json", R"("first")", R"("never")"},
      {"phi3", "tokenizer.json", R"({"type":"Prepend","prepend":"▁"},)", ""},
  };
  const Folder folder;
  for (const auto& [name, file, from, to] : cases) {
    const fs::path path = folder.copy_checkpoint(name);
    edit_file(path / file, from, to);
    const Tokenizer tokenizer(keys_at(path));
    CHECK(tokenizer.encode(" the", {}) == Tokenizer(piece_keys_of(name)).encode("the", {}));
    CHECK(round_trip(tokenizer, " the") == " the");
  }
}

TEST_CASE("decoding pieces gives any text back") {
  const std::vector<std::string> parts = {" ",       "  ", "\n", "a",    "the", "12",   "<0x41>",
                                          "<think>", "é",  "你", "🙂", "<s>", " <x>", "\0"s};
  std::mt19937 engine(1);
  const Tokenizer tokenizer(piece_keys_of("phi3-long"));
  for (int trial = 0; trial < 200; ++trial) {
    std::string text;
    for (int i = 0; i < 20; ++i) text += parts[engine() % parts.size()];
    CHECK(round_trip(tokenizer, text) == text);
  }
}

TEST_CASE("a word of a million letters or spaces is encoded as pieces") {
  const Tokenizer tokenizer(piece_keys_of("mistral"));
  for (const char letter : {'a', ' '}) {
    const std::string word(1000000, letter);
    CHECK((round_trip(tokenizer, word) == word));
  }
}

TEST_CASE(
    "with scores that are all equal, the leftmost pair merges first, and there is a warning") {
  ModelData model;
  model.metadata = piece_keys_of("mistral");
  auto tokens = model.metadata.texts("tokenizer.ggml.tokens", 384);
  std::vector<int32_t> types(384, kUnusedToken);
  for (const auto& [id, text] : {std::pair{300, "bc"}, {301, "ab"}, {302, "a"}, {303, "c"}}) {
    tokens[id] = text;
    types[id] = kNormalToken;
  }
  model.metadata.set("tokenizer.ggml.tokens", Value::array(tokens));
  model.metadata.set("tokenizer.ggml.token_type", Value::array(types));
  model.metadata.set("tokenizer.ggml.scores", Value::array(std::vector<float>(384, -1000)));
  model.metadata.set("tokenizer.ggml.add_space_prefix", Value::flag(false));
  const Folder folder;
  write_gguf(model, folder / "a.gguf");
  const ModelData opened = open_model(folder / "a.gguf", Need::kTokenizer);
  check_contains(opened.warnings.back(), "'tileq convert' keeps the order of merges");
  CHECK(Tokenizer(opened.metadata).encode("abc", {}) == std::vector{1, 301, 303});
  CHECK(!lacks_merge_order(piece_keys_of("mistral")));
}

TEST_CASE("keys of pieces that are broken or unsupported are refused") {
  const Metadata good = piece_keys_of("mistral");
  const auto with_token = [&](size_t id, const std::string& text) {
    auto tokens = good.texts("tokenizer.ggml.tokens", 384);
    tokens[id] = text;
    return Value::array(tokens);
  };
  const auto scores = [](size_t count, float value) {
    return Value::array(std::vector<float>(count, value));
  };
  const std::vector<std::tuple<std::string, Value, std::string>> cases = {
      {"tokenizer.ggml.scores", scores(3, 0), "384 tokens, but 3 scores"},
      {"tokenizer.ggml.scores", scores(384, NAN), "NaN"},
      {"tokenizer.ggml.tokens", with_token(3 + 10, "x"), "no token <0x0A>"},
      {"tokenizer.ggml.tokens", with_token(300, "\xFF"), "token 300: the text is not valid UTF-8"},
      {"tokenizer.ggml.tokens", with_token(300, std::string(513, 'a')), "a piece of 513"},
      {"tokenizer.ggml.remove_extra_whitespaces", Value::flag(true), "remove_extra_whitespaces"},
      {kPrefixAfterKey, Value::text("some"), "it is 'some'"},
  };
  for (const auto& [key, value, cause] : cases) {
    Metadata keys = good;
    keys.set(key, value);
    check_refused(cause, [&] { const Tokenizer tokenizer(keys); });
  }
}

TEST_CASE("a tokenizer.json of pieces that we could not reproduce is refused") {
  const std::vector<std::array<std::string, 3>> cases = {
      {R"("split":false)", R"("split":true)", "Metaspace with 'split'"},
      {R"("first")", R"("last")", "Metaspace step"},
      {R"("normalizer":null)", R"("normalizer":{"type":"NFKC"})", "NFKC normalizer"},
      {R"("byte_fallback":true)", R"("byte_fallback":false)", "nor BPE with byte fallback"},
      {R"("ignore_merges":false)", R"("ignore_merges":true)", "ignore_merges"},
      {R"(["▁","▁"])", R"(["a","a"])", "'▁ ▁' is missing"},
  };
  const Folder folder;
  for (const auto& [from, to, cause] : cases) {
    const fs::path path = folder.copy_checkpoint("mistral");
    edit_file(path / "tokenizer.json", from, to);
    check_refused(cause, [&] { keys_at(path); });
  }
}

TEST_CASE("a tokenizer.model that is broken or unsupported is refused") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("phi3-long");
  const std::string good = read_file(path / "tokenizer.model");
  // A field that comes again overrides the first.
  const std::vector<std::pair<std::string, std::string>> cases = {
      {good + "\x12\x02\x18\x01", "model_type is not BPE"},
      {good + "\x12\x03\x98\x02\x00"s, "byte_fallback=false"},
      {good + "\x12\x03\xC0\x01\x01", "treat_whitespace_as_suffix"},
      {good + "\x1A\x03\x12\x01x", "normalization rule"},
      {good + "\x1A\x02\x20\x01", "remove_extra_whitespaces"},
      {good + "\x0A\x05\x0A\x01x\x18\x05", "the piece 'x' has the type 5"},
      {good + good, "'<unk>' has the ids 0 and 376"},
      {good.substr(0, good.size() - 1), "tokenizer.model: the file is cut short"},
      {std::string(11, '\xFF'), "over 10 bytes"},
      {"{}", "not a SentencePiece model"},
      {"", "no pieces"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
  };
  for (const auto& [bytes, cause] : cases) {
    write_file(path / "tokenizer.model", bytes);
    check_refused(cause, [&] { keys_at(path); });
  }
  fs::remove(path / "tokenizer.model");
  check_refused("neither tokenizer.json nor tokenizer.model", [&] { keys_at(path); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
