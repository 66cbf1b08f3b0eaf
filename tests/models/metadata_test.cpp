// What a conversion keeps for other engines and for readers.
#include <cmath>

#include "models/checkpoint/card/model_id.h"
#include "models/checkpoint/checkpoint.h"
#include "models/tokenizer/tokenizer.h"
#include "tests/models/edited_weights.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("checkpoint");

using Texts = std::vector<std::string>;

Metadata all_keys_at(const fs::path& path) { return open_model(path, Need::kWholeFile).metadata; }

void check_keys(const Metadata& keys, const std::map<std::string, Value>& expected) {
  for (const auto& entry : expected) {
    const Value* found = keys.find(entry.first);
    CHECK_MESSAGE((found != nullptr && *found == entry.second), entry.first);
  }
}

TEST_CASE("YaRN has llama.cpp's keys, with a factor that corrects the magnitude that it implies") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("qwen2");
  edit_file(path / "config.json", R"("default")",
            R"("yarn", "factor": 4, "original_max_position_embeddings": 64)");
  check_keys(all_keys_at(path), {{"qwen2.rope.scaling.type", Value::text("yarn")},
                                 {"qwen2.rope.scaling.factor", Value::f32(4)},
                                 {"qwen2.rope.scaling.original_context_length", Value::u32(64)}});
  CHECK(all_keys_at(path).find("qwen2.rope.scaling.attn_factor") == nullptr);
  edit_file(path / "config.json", R"("yarn")", R"("yarn", "attention_factor": 1.0)");
  check_keys(all_keys_at(path),
             {{"qwen2.rope.scaling.attn_factor", Value::f32(1 / (1 + 0.1 * std::log(4)))}});
}

TEST_CASE(
    "Python's NaN and Infinity are read, and strings that hold those words stay as they are") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  edit_file(path / "config.json", "{", R"({"limits": [-Infinity,Infinity], "loss": NaN,)");
  edit_file(path / "tokenizer_config.json", "{",
            R"({"model_max_length": Infinity, "chat_template": "\\\" NaN\\",)");
  CHECK(all_keys_at(path).text("tokenizer.chat_template") == R"(\" NaN\)");
}

TEST_CASE("every EOS id of either config ends a text, and has a key") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  const int64_t eos = all_keys_at(path).integer("tokenizer.ggml.eos_token_id", 0, 383);
  const auto stops = [&] {
    const Tokenizer tokenizer(all_keys_at(path));
    std::vector<int64_t> ids;
    for (int32_t id = 0; id < tokenizer.size(); ++id) {
      if (tokenizer.ends_text(id)) ids.push_back(id);
    }
    return ids;
  };
  edit_file(path / "config.json", R"("eos_token_id": null)", R"("eos_token_id": 5)");
  CHECK(stops() == std::vector<int64_t>{5, eos});
  write_file(path / "generation_config.json",
             concat(R"({"eos_token_id": [7, )", eos, ", 9, 999]}"));
  CHECK(stops() == std::vector<int64_t>{7, 9, eos});
  check_keys(all_keys_at(path), {{"tokenizer.ggml.eos_token_id", Value::u32(eos)},
                                 {"tokenizer.ggml.eot_token_id", Value::u32(7)},
                                 {"tokenizer.ggml.eom_token_id", Value::u32(9)}});
  edit_file(path / "config.json", R"("eos_token_id": 5)", R"("eos_token_id": [5, 6])");
  CHECK(stops() == std::vector<int64_t>{5, 6, 7, 9, eos});
  check_contains(open_model(path, Need::kWholeFile).warnings.at(0), "other engines may run past");
}

TEST_CASE("add_eos_token is kept, and only a whole text gets the token") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("mistral");
  edit_file(path / "tokenizer_config.json", "{", R"({"add_eos_token": true,)");
  CHECK(all_keys_at(path).flag("tokenizer.ggml.add_eos_token"));
  const Tokenizer tokenizer(all_keys_at(path));
  CHECK(tokenizer.encode("", {.add_eos = true}) == std::vector{1, 2});
  CHECK(tokenizer.encode("", {}) == std::vector{1});
}

TEST_CASE("named chat templates are kept, from each place where they may be") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  const auto check = [&](const char* usual, const std::string& name, const char* named) {
    check_keys(all_keys_at(path), {{"tokenizer.chat_template", Value::text(usual)},
                                   {"tokenizer.chat_template." + name, Value::text(named)},
                                   {"tokenizer.chat_templates", Value::array(Texts{name})}});
  };
  edit_file(path / "tokenizer_config.json", "{", R"({"chat_template": [
      {"name": "default", "template": "a"}, {"name": "tool-usé", "template": "b"}],)");
  check("a", "tool_us_", "b");
  write_file(path / "chat_template.json", R"({"chat_template": {"default": "c", "rag": "d"}})");
  check("c", "rag", "d");
  write_file(path / "chat_template.jinja", "e");
  fs::create_directory(path / "additional_chat_templates");
  write_file(path / "additional_chat_templates/Tools2.jinja", "f");
  write_file(path / "additional_chat_templates/notes.txt", "g");
  check("e", "Tools2", "f");
}

TEST_CASE("the card and the sampling defaults become general keys") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  write_file(
      path / "README.md",
      "---\r\nlicense: [mit, other]\r\nlicense_link: LICENSE\r\nlanguage:\r\n- no\r\n"
      "tags:\r\n\t- chat\r\npipeline_tag: text-generation\r\nmodel_creator: Ann\r\n"
      "base_model: some-lab/tiny-base-v2\r\ndatasets:\r\n- {name: Tales}\r\n---\r\n# \xFF: [");
  write_file(path / "generation_config.json",
             R"({"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25})");
  check_keys(all_keys_at(path), {{"general.type", Value::text("model")},
                                 {"general.size_label", Value::text("28K")},
                                 {"general.license", Value::text("mit,other")},
                                 {"general.license.link", Value::text("LICENSE")},
                                 {"general.author", Value::text("Ann")},
                                 {"general.languages", Value::array(Texts{"no"})},
                                 {"general.tags", Value::array(Texts{"chat", "text-generation"})},
                                 {"general.base_model.count", Value::u32(1)},
                                 {"general.base_model.0.name", Value::text("Tiny Base v2")},
                                 {"general.base_model.0.organization", Value::text("Some Lab")},
                                 {"general.base_model.0.version", Value::text("v2")},
                                 {"general.base_model.0.repo_url",
                                  Value::text("https://huggingface.co/some-lab/tiny-base-v2")},
                                 {"general.dataset.0.name", Value::text("Tales")},
                                 {"general.sampling.temp", Value::f32(0.5)},
                                 {"general.sampling.top_k", Value::integer(ValueType::kI32, 20)},
                                 {"general.sampling.top_p", Value::f32(1)},
                                 {"general.sampling.penalty_repeat", Value::f32(1.25)}});
  CHECK(all_keys_at(data_path("checkpoints/mixtral")).text("general.size_label") == "4x28K");
}

TEST_CASE("a broken card or generation config draws only a warning") {
  std::string aliases = "---\nname: &a " + std::string(100000, 'x') + "\ntags:\n";
  for (int i = 0; i < 20; ++i) aliases += "- *a\n";
  const std::vector<std::array<std::string, 3>> cases = {
      {"README.md", "---\ntags: [a\n---\n", "licence and tags are left out"},
      {"README.md", "---\ntags: " + std::string(100000, '['), "licence and tags are left out"},
      {"README.md", aliases, "above the limit"},
      {"generation_config.json", "{", "generation_config.json: parse error"},
      {"generation_config.json", R"({"temperature": NaN})", "'temperature' must be a finite"},
  };
  const Folder folder;
  for (const auto& [file, text, cause] : cases) {
    const fs::path path = folder.copy_checkpoint("llama");
    write_file(path / file, text);
    check_contains(open_model(path, Need::kWholeFile).warnings.at(0), cause);
  }
}

TEST_CASE("a model's name gives its basename, size, finetune and version") {
  const std::vector<std::tuple<std::string, double, Texts>> cases = {
      {"meta-llama/Llama-3.1-8B-Instruct", 8e9, {"Llama-3.1", "8B", "Instruct", ""}},
      {"Mixtral-8x7B-Instruct-v0.1", 47e9, {"Mixtral", "8x7B", "Instruct", "v0.1"}},
      {"Phi-3-mini-128k-instruct", 4e9, {"Phi-3", "mini", "128k-instruct", ""}},
      {"Qwen3-30B-A3B-bf16", 30e9, {"Qwen3", "30B-A3B", "", ""}},
      {"bloom-1b7", 2e9, {"bloom", "1.7B", "", ""}},
      {"phi-4", 14e9, {"phi", "", "", "4"}},
      {"gpt2", 1e8, {"", "", "", ""}},
  };
  for (const auto& [name, weights, expected] : cases) {
    const ModelId id = parse_model_id(name, std::llround(weights));
    const std::string shown = name;
    CHECK_MESSAGE((Texts{id.basename, id.size_label, id.finetune, id.version} == expected), shown);
  }
}

TEST_CASE("a folder's name in Latin-1 gives keys in UTF-8") {
  const Folder folder;
  fs::rename(folder.copy_checkpoint("llama"), folder / "caf\xE9-chat");
  check_keys(all_keys_at(folder / "caf\xE9-chat"),
             {{"general.name", Value::text(R"(caf\xe9-chat)")},
              {"general.basename", Value::text(R"(caf\xe9)")}});
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
