// What needs no Python. gguf-py/tests has the templates and the hub.
#include <random>

#include "models/checkpoint/vocabulary/chat_templates.h"
#include "models/checkpoint/without_weights.h"
#include "pipeline/chat/reply.h"
#include "pipeline/hub.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

using Tokens = std::vector<int32_t>;

TEST_SUITE_BEGIN("chat");

TEST_CASE("a recent token pays the repeat penalty once, whatever its sign") {
  const auto pick = [](const std::vector<float>& logits, const Tokens& history, int64_t window) {
    return Sampler({.repeat_penalty = 2, .repeat_window = window}).pick(logits, history);
  };
  CHECK(pick({3, 2}, {0}, 64) == 1);
  CHECK(pick({5, 2}, {0, 0, 0}, 64) == 0);
  CHECK(pick({-2, -3}, {0}, 64) == 1);
  CHECK(pick({3, 2, 0}, {0, 2}, 1) == 0);
  CHECK(pick({3, 2}, {0}, 0) == 0);
}

TEST_CASE("the sampler takes an option, or else the file's key, or else the usual") {
  struct : Monitor {
    void warn(const std::string& sentence) override { warnings += sentence; }
    std::string warnings;
  } monitor;
  Metadata keys;
  keys.set("general.sampling.temp", Value::f32(0.6));
  keys.set("general.sampling.top_k", Value::integer(ValueType::kI32, 20));
  keys.set("general.sampling.top_p", Value::f32(7));
  SamplerOptions given = ReplyOptions().sampling.sampler;
  given.top_k = 3;
  const SamplerOptions sampler = with_model_defaults(given, keys, monitor);
  CHECK(sampler.temperature == 0.6);
  CHECK(sampler.top_k == 3);
  CHECK(sampler.top_p == 0.95);
  CHECK(sampler.repeat_penalty == 1);
  check_contains(monitor.warnings, "general.sampling.top_p is passed over");
}

TEST_CASE("reusing a prefix changes no token, in models that can go back or cannot") {
  std::vector<fs::path> folders = family_folders();
  for (const char* name : {"qwen3", "mistral"}) folders.push_back(data_path("checkpoints") / name);
  const Wording endless{[](int32_t, std::string_view) { return false; },
                        [](int32_t, bool) { return std::string(); }};
  std::mt19937 random(1);
  Monitor quiet;
  for (const fs::path& folder : folders) {
    CAPTURE(folder);
    const ModelData data = open_model(folder, Need::kWeights);
    // One token at a time, so that each meets the same kernels.
    Context kept = load_model(data, {.threads = 1}, {1, 1, 96}, quiet);
    Context fresh(kept, kept.limits());
    Tokens held;
    Tokens prompt;
    for (const size_t cut : {0, 0, 3, 50}) {
      prompt.resize(prompt.size() - cut);
      for (int i = 0; i < 18; ++i) prompt.push_back(static_cast<int32_t>(random() % 100));
      const int64_t before = std::ssize(held);
      Tokens none;
      Generation actual;
      Generation expected;
      generate_tokens(kept, held, prompt, {.count = 3}, endless, quiet, actual);
      generate_tokens(fresh, none, prompt, {.count = 3}, endless, quiet, expected);
      CHECK(actual.tokens == expected.tokens);
      if (cut == 0) CHECK(actual.reused_tokens == before);
      prompt.insert(prompt.end(), actual.tokens.begin(), actual.tokens.end());
    }
  }
}

TEST_CASE("a reply is split into reasoning and content as its template would write them") {
  const auto split = [](const std::string& text, const ReplyForm& form) {
    Reply reply;
    reply.text = text;
    reply.split(form);
    return reply.reasoning + '|' + reply.content;
  };
  const ReplyForm form{"[a]", "[end][b]", "[b]", "[stop]"};
  CHECK(split("[a]\nWhy\n[end][b]\n\nSo", form) == "Why|So");
  CHECK(split("Why[end][b]So", form) == "Why|So");
  CHECK(split("[b]So", form) == "|So");
  CHECK(split("[a]Wh", form) == "Wh|");
  CHECK(split(" So [a]", form) == "| So [a]");
  CHECK(split("[a]Why", {}) == "|[a]Why");

  const ReplyForm opened_by_prompt{"", "[b]", "", "[stop]"};
  CHECK(split("Wh", opened_by_prompt) == "Wh|");
  Reply finished;
  finished.text = "So";
  finished.stop = Generation::Stop::kEndOfText;
  finished.split(opened_by_prompt);
  CHECK(finished.content == "So");
}

TEST_CASE("a turn ends where its template ends it, and not after the reasoning") {
  const Metadata keys = open_model(data_path("checkpoints/qwen3"), Need::kTokenizer).metadata;
  const Tokenizer tokenizer(keys);
  const ControlTokens controls = control_tokens_of(keys);
  const int32_t begin = tokenizer.encode("<|begin|>", {.add_bos = false}).at(0);
  const int32_t end = tokenizer.encode("<|end|>", {.add_bos = false}).at(0);
  const ReplyForm form{"[a]", "<|end|>[b]", "[b]", "<|begin|>"};
  const Wording wording = reply_wording(tokenizer, controls, form);
  CHECK(!wording.ends(end, "[a]Why"));
  CHECK(wording.ends(end, "[a]Why<|end|>[b]So"));
  CHECK(wording.ends(end, "[b]So"));
  CHECK(wording.ends(begin, "[b]So"));
  CHECK(wording.spell(end, false) == "<|end|>");

  const ReplyForm alike{"", "<|end|>[b]", "", "<|end|>[stop]"};
  CHECK(!reply_wording(tokenizer, controls, alike).ends(end, "Why"));
  CHECK(reply_wording(tokenizer, controls, alike).ends(end, "Why<|end|>[b]So"));
}

TEST_CASE("a template gets the special tokens that the tokenizer's settings name") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("qwen3");
  write_file(path / "chat_template.jinja", "{{ bos_token }}{{ eos_token }}{{ image_token }}");
  write_file(path / "tokenizer_config.json",
             R"({"eos_token": "<|end|>", "image_token": "<think>"})");
  edit_file(path / "config.json", "\"vocab_size\"", R"("bos_token_id": 5, "vocab_size")");
  const Metadata keys = open_model(path, Need::kWholeFile).metadata;
  CHECK(keys.find("tokenizer.ggml.bos_token_id") != nullptr);
  CHECK((chat_tokens_of(keys) == ChatTexts{{"eos_token", "<|end|>"}, {"image_token", "<think>"}}));
}

TEST_CASE("only what cannot be a path is a name on the hub") {
  const HubName name = hub_name("some-one/Model-1.5B-GGUF@refs/pr/1:Q4_K_M").value_or(HubName());
  CHECK(name.repository == "some-one/Model-1.5B-GGUF");
  CHECK(name.revision == "refs/pr/1");
  CHECK(name.choice == "Q4_K_M");
  CHECK(name.title() == "Model-1.5B");
  CHECK(hub_name("hf://gpt2").has_value());
  for (const char* path :
       {"", "model", "./a/b", "../b", "/a/b", "a/b/", "a/b/c", "a/b.gguf", "~/b"})
    CHECK_MESSAGE(!hub_name(path), path);
}

TEST_CASE("a tokenizer opens without its weights") {
  for (const char* name : {"qwen3", "gemma3-vision", "phi3"}) {
    const fs::path path = data_path("checkpoints") / name;
    const auto encoded_by = [](const ModelData& data) {
      return Tokenizer(data.metadata).encode("Once <|end|>  upon a time", {});
    };
    CHECK(encoded_by(open_tokenizer(path)) == encoded_by(open_model(path, Need::kTokenizer)));
  }
}

TEST_CASE("without a Python, the command says what to install") {
  const Workspace work;
  const std::string bare = "TILEQ_PYTHON=/absent/python";
  check_refusal(work, {"chat", "-m", work.model, "--chat-template", "{{ 1 }}", "-st", "-p", "a"},
                "pip install 'jinja2", 1, bare);
  check_refusal(work, {"inspect", "some-one/model"}, "pip install 'huggingface_hub'", 1, bare);
  check_refusal(work, {"chat", "-m", work.model, "-st", "-p", "a"}, "has no chat template", 1,
                bare);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
