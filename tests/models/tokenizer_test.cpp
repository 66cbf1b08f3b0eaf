#include <random>

#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/tokenizer/tokenizer.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("tokenizer");

Metadata keys_of(const std::string& name) {
  return open_model(data_path("checkpoints") / name, Need::kTokenizer).metadata;
}

TEST_CASE("ids are those of the tokenizers and sentencepiece packages, for every kind") {
  for (const std::string& name : kCheckpoints) {
    const Json expected = read_json(data_path("checkpoints") / name / "expected.json");
    const Metadata keys = keys_of(name);
    CHECK(keys.text("tokenizer.ggml.pre") == expected["pre"].get<std::string>());
    const Tokenizer tokenizer(keys);
    for (const Json& sample : expected["texts"]) {
      const auto text = sample["text"].get<std::string>();
      CHECK_MESSAGE(tokenizer.encode(text, {}) == sample["ids"].get<std::vector<int32_t>>(), name,
                    ": ", text);
    }
  }
}

TEST_CASE("decoding gives any text back") {
  const std::vector<std::string> parts = {
      " ", "  ", "\n",   "a",       "e",       "12", "'s",
      "é", "你", "🙂", "<think>", "<|end|>", "<",  std::string(1, '\0')};
  std::mt19937 engine(1);
  for (const char* name : {"llama", "llama-3", "qwen2", "gpt2"}) {
    const Tokenizer tokenizer(keys_of(name));
    for (int trial = 0; trial < 100; ++trial) {
      std::string text;
      for (int i = 0; i < 20; ++i) text += parts[engine() % parts.size()];
      std::string decoded;
      for (const int32_t id : tokenizer.encode(text, {.parse_special = false})) {
        decoded += tokenizer.decode(id);
      }
      CHECK(decoded == text);
    }
  }
}

TEST_CASE("control tokens and BOS are added only when asked for") {
  const Tokenizer tokenizer(keys_of("llama-3"));
  const auto ids = tokenizer.encode("<|end|>", {});
  REQUIRE(ids.size() == 2);
  CHECK(ids[0] == tokenizer.added_bos());
  CHECK(tokenizer.ends_text(ids[1]));
  CHECK(tokenizer.encode("<|end|>", {.add_bos = false}).size() == 1);
  CHECK(tokenizer.encode("<|end|>", {.add_bos = false, .parse_special = false}).size() > 1);
}

TEST_CASE("a checkpoint that departs from its kind keeps its own behaviour") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("qwen2");
  edit_file(path / "tokenizer.json", R"({"type":"NFC"})", "null");
  const Tokenizer plain(open_model(path, Need::kTokenizer).metadata);
  const Tokenizer normalizing(keys_of("qwen2"));
  CHECK(normalizing.encode("e\u0301", {}) == normalizing.encode("\u00e9", {}));
  CHECK(plain.encode("e\u0301", {}) != plain.encode("\u00e9", {}));
}

TEST_CASE("llama.cpp's other names for a pre-tokenizer give its ids") {
  for (const auto& [name, alias] : {std::pair{"gpt2", "mpt"},
                                    {"gpt2", "olmo"},
                                    {"llama", "refact"},
                                    {"llama", "starcoder"},
                                    {"llama", "command-r"},
                                    {"llama-3", "falcon3"},
                                    {"llama-3", "dbrx"},
                                    {"llama-3", "smaug-bpe"},
                                    {"qwen2", "stablelm2"}}) {
    Metadata keys = keys_of(name);
    keys.set("tokenizer.ggml.pre", Value::text(alias));
    const Tokenizer tokenizer(keys);
    // Only a kind that ignores merges reaches this token.
    CHECK((tokenizer.encode(" ferry", {.add_bos = false}).size() == 1) ==
          (std::string_view(alias) == "falcon3"));
    const Json expected = read_json(data_path("checkpoints") / name / "expected.json");
    for (const Json& sample : expected["texts"]) {
      const auto text = sample["text"].get<std::string>();
      if (text.find("ferry") != std::string::npos) continue;
      CHECK_MESSAGE(tokenizer.encode(text, {}) == sample["ids"].get<std::vector<int32_t>>(),
                    keys.text("tokenizer.ggml.pre"));
    }
  }
}

TEST_CASE("every pre-tokenizer cuts a long run of one kind of character without losing any") {
  for (const PreTokenizerKind& kind : pre_tokenizer_kinds()) {
    for (const char letter : {'a', 'A', ' ', '1', '!'}) {
      size_t length = 0;
      PreTokenizer(kind).split(std::string(200000, letter) + "x",
                               [&](std::string_view word) { length += word.size(); });
      CHECK(length == 200001);
    }
  }
}

TEST_CASE("a word of a million letters or spaces is encoded") {
  const Tokenizer tokenizer(keys_of("qwen2"));
  for (const char letter : {'a', ' '}) {
    size_t length = 0;
    for (const int32_t id : tokenizer.encode(std::string(1000000, letter), {})) {
      length += tokenizer.decode(id).size();
    }
    CHECK(length == 1000000);
  }
}

TEST_CASE("tokenizers that we could not reproduce are refused") {
  const std::vector<std::tuple<std::string, Value, std::string>> cases = {
      {"tokenizer.ggml.model", Value::text("t5"), "of the kind 't5'"},
      {"tokenizer.ggml.pre", Value::text("viking"), "'viking'"},
      {"tokenizer.ggml.merges", Value::array(std::vector<std::string>{"no such"}),
       "the merge 'no such'"},
      {"tokenizer.ggml.token_type", Value::array(std::vector<int32_t>{1}), "1 token types"},
      {"tokenizer.ggml.bos_token_id", Value::u32(384), "bos_token_id: it is 384"},
  };
  for (const auto& [key, value, cause] : cases) {
    Metadata keys = keys_of("gpt2");
    keys.set(key, value);
    check_refused(cause, [&] { const Tokenizer tokenizer(keys); });
  }
  Metadata keys = keys_of("gpt2");
  check_refused("not valid UTF-8 at byte 1", [&] { Tokenizer(keys).encode("a\xFF", {}); });
  keys.erase("tokenizer.ggml.pre");
  check_refused("tokenizer.ggml.pre is missing", [&] { const Tokenizer tokenizer(keys); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
