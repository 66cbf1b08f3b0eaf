// data/variants.json changes the checkpoints' settings, and has what transformers then computes.
#include "backends/cpu/backend.h"
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/tokenizer/tokenizer.h"
#include "tests/models/edited_weights.h"

namespace tileq::test {
namespace {

void apply_edit(const fs::path& folder, const Json& edit) {
  const fs::path path = folder / edit[0].get<std::string>();
  const Json::json_pointer place(edit[1].get<std::string>());
  const bool removes = edit.size() == 2;
  if (!place.empty()) {
    edit_json(path, [&](Json& json) {
      if (removes) {
        json[place.parent_pointer()].erase(place.back());
      } else {
        json[place] = edit[2];
      }
    });
  } else if (removes) {
    fs::remove(path);
  } else {
    write_file(path, edit[2].is_string() ? edit[2].get<std::string>() : edit[2].dump());
  }
}

fs::path edited(const Folder& folder, const Json& variant) {
  fs::path path = folder.copy_checkpoint(variant["base"].get<std::string>());
  for (const Json& edit : variant["edits"]) apply_edit(path, edit);
  return path;
}

fs::path edited_tokenizer(const Folder& folder, const std::string& name) {
  const Json variants = read_json(data_path("variants.json"))["tokenizers"];
  const auto found =
      std::ranges::find_if(variants, [&](const Json& variant) { return variant["name"] == name; });
  REQUIRE(found != variants.end());
  return edited(folder, *found);
}

// By way of a file, so that every setting has to find a key.
ModelData converted(const Folder& folder, const Json& variant) {
  write_gguf(open_model(edited(folder, variant), Need::kWholeFile), folder / "model.gguf");
  return read_gguf(folder / "model.gguf");
}

TEST_SUITE_BEGIN("checkpoint");

TEST_CASE("each setting of a config does what it does in transformers") {
  const Json variants = read_json(data_path("variants.json"))["models"];
  REQUIRE(!variants.empty());
  const auto backend = cpu::make_backend({});
  for (const Json& variant : variants) {
    CAPTURE(variant["name"].get<std::string>());
    const fs::path base = data_path("checkpoints") / variant["base"].get<std::string>();
    const auto tokens = read_json(base / "expected.json")["tokens"].get<std::vector<int32_t>>();
    const Folder folder;
    const auto logits = logits_of(converted(folder, variant), *backend, tokens, 1, 64);
    if (variant.contains("logits")) {
      // Both round keys and values to fp16, though a near tie may fall either way.
      CHECK(relative_difference(logits, variant["logits"].get<std::vector<float>>()) < 1e-3);
    } else {
      CHECK(logits == logits_of(open_model(base, Need::kWeights), *backend, tokens, 1, 64));
    }
  }
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("tokenizer");

TEST_CASE("each setting of a tokenizer does what it does in transformers") {
  const Json all = read_json(data_path("variants.json"));
  REQUIRE(!all["tokenizers"].empty());
  for (const Json& variant : all["tokenizers"]) {
    const auto name = variant["name"].get<std::string>();
    CAPTURE(name);
    const Folder folder;
    const Metadata keys = converted(folder, variant).metadata;
    if (find_pre_tokenizer(name) != nullptr) CHECK(keys.text("tokenizer.ggml.pre") == name);
    const Tokenizer tokenizer(keys);
    for (size_t i = 0; i < all["texts"].size(); ++i) {
      const auto text = all["texts"][i].get<std::string>();
      CHECK_MESSAGE(tokenizer.encode(text, {.add_eos = true}) ==
                        variant["ids"][i].get<std::vector<int32_t>>(),
                    text);
    }
  }
}

TEST_CASE("the tokens that a class names beside vocab.json are added, if they are new") {
  const Folder folder;
  const fs::path path = edited_tokenizer(folder, "vocab.json for GPT-2");
  const Metadata keys = open_model(path, Need::kTokenizer).metadata;
  const int64_t unknown = keys.integer("tokenizer.ggml.unknown_token_id", 0, 383);
  CHECK(keys.texts("tokenizer.ggml.tokens", 384)[unknown] == "<|endoftext|>");
}

TEST_CASE("a merges.txt that is cut short is refused, unless hardly any token is lost") {
  const Folder folder;
  const fs::path path = edited_tokenizer(folder, "vocab.json for GPT-2");
  const std::string whole = read_file(path / "merges.txt");
  const auto open_cut = [&](size_t length) {
    write_file(path / "merges.txt", whole.substr(0, whole.rfind('\n', length) + 1));
    return open_model(path, Need::kTokenizer);
  };
  CHECK(open_cut(whole.size()).warnings.empty());
  check_contains(open_cut(whole.size() - 2).warnings.at(0), "no merge for 1 of the");
  for (const size_t length : {size_t{0}, whole.size() / 2, whole.size() * 9 / 10}) {
    check_refused("cut short or of another model", [&] { open_cut(length); });
  }
}

TEST_CASE("writing a file that appends EOS draws a warning") {
  const auto check_warning = [](const fs::path& path, bool transformers_appends) {
    CHECK(open_model(path, Need::kTokenizer).warnings.empty());
    const std::string warning = open_model(path, Need::kWholeFile).warnings.at(0);
    check_contains(warning, "--override-kv tokenizer.ggml.add_eos_token=bool:false");
    CHECK((warning.find("transformers 5 ignores") == std::string::npos) == transformers_appends);
  };
  const Folder folder;
  check_warning(edited_tokenizer(folder, "EOS from the post-processor"), true);
  check_warning(edited_tokenizer(folder, "vocab.json for Qwen"), true);
  const fs::path path = folder.copy_checkpoint("mistral");
  edit_file(path / "tokenizer_config.json", "{", R"({"add_eos_token": true,)");
  check_warning(path, false);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
