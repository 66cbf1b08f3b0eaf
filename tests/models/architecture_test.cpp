// What holds for every architecture in the list.
#include "models/architecture.h"

#include <tileq_models.h>

#include <cmath>
#include <set>

#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/text_model.h"
#include "models/mix.h"
#include "models/random_model.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("checkpoint");

std::set<std::string> names_of_families() {
  std::set<std::string> names;
  for (const Architecture* architecture : all_architectures()) {
    names.insert(architecture->name);
    for (const ModelType& type : architecture->model_types()) names.emplace(type.name);
  }
  for (const Conventions* conventions : other_conventions()) names.insert(conventions->name);
  return names;
}

std::vector<fs::path> all_fixtures() {
  std::vector<fs::path> all = family_folders();
  for (const std::string& name : kCheckpoints) all.push_back(data_path("checkpoints") / name);
  return all;
}

TEST_CASE("no source names an architecture or a model_type outside models/architectures") {
  // The same words, with other meanings.
  const std::set<std::string> namesakes = {
      "models/tokenizer/tokenizer.h gpt2",  // Kinds of tokenizer.
      "models/tokenizer/tokenizer.h llama",
      "models/tokenizer/tokenizer.h gemma4",
      "models/tokenizer/pre_tokenizer.cpp qwen2",  // Pre-tokenizers.
      "models/tokenizer/pre_tokenizer.cpp qwen35",
      "models/tokenizer/pre_tokenizer.cpp llama4",
      "models/tokenizer/pre_tokenizer.cpp minimax-m2",
      "models/tokenizer/token_families.cpp llama4",
      "models/checkpoint/vocabulary/byte_vocabulary.cpp qwen35",
      "models/tokenizer/token_families.cpp minimax-m2",
      "models/checkpoint/vocabulary/byte_vocabulary.cpp qwen2",
      "models/checkpoint/vocabulary/tokenizer_files.cpp qwen2",
      "models/engines.cpp phi3",  // What llama.cpp looks for in the name of any model.
  };
  const fs::path root = fs::canonical(data_path("../.."));
  const std::set<std::string> names = names_of_families();
  const std::set<fs::path> extensions = {".h", ".cpp", ".cu", ".py"};
  std::set<std::string> found;
  for (const char* folder : {"base", "quants", "ggml", "backends", "models", "pipeline", "api",
                             "tools", "gguf-py/tileq"}) {
    for (const fs::path& path : fs::recursive_directory_iterator(root / folder)) {
      if (!extensions.contains(path.extension())) continue;
      if (path.parent_path() == root / "models/architectures") continue;
      const std::string text = read_file(path);
      for (const std::string& name : names) {
        if (text.find(concat('"', name, '"')) != std::string::npos)
          found.insert(concat(path.lexically_relative(root).string(), ' ', name));
      }
    }
  }
  for (const std::string& each : found) CHECK_MESSAGE(namesakes.contains(each), each);
  for (const std::string& each : namesakes) CHECK_MESSAGE(found.contains(each), each);
}

TEST_CASE("every architecture has a checkpoint among the fixtures, whose keys it writes back") {
  std::set<const Architecture*> seen;
  for (const fs::path& path : all_fixtures()) {
    CAPTURE(path);
    const Metadata keys = open_model(path, Need::kWeights).metadata;
    const Hyperparameters shape = Hyperparameters::read(keys);
    const Json config = text_config(read_json(path / "config.json"));
    CHECK(find_architecture_for(config["model_type"].get<std::string>()) == shape.architecture);
    seen.insert(shape.architecture);
    Metadata again = keys;
    shape.write(again);
    CHECK(again.entries() == keys.entries());
  }
  CHECK(seen.size() == all_architectures().size());
  CHECK(find_architecture_for("mamba") == nullptr);
}

TEST_CASE("the C API names a model_type's architecture, and says how that orders its queries") {
  const char* name = nullptr;
  REQUIRE(tileq_architecture_for("mixtral", &name) == TILEQ_OK);
  CHECK(std::string(name) == "llama");
  int32_t paired = -1;
  for (const Architecture* architecture : all_architectures()) {
    REQUIRE(tileq_architecture_pairs_rows(architecture->name.c_str(), &paired) == TILEQ_OK);
    CHECK(paired == (architecture->name == "llama" ? 1 : 0));
  }
  REQUIRE(tileq_architecture_for("falcon", &name) == TILEQ_OK);
  CHECK(name == nullptr);
  CHECK(tileq_architecture_pairs_rows("falcon", &paired) != TILEQ_OK);
}

TEST_CASE("a random model of any architecture runs") {
  for (const fs::path& path : all_fixtures()) {
    CAPTURE(path);
    const ModelData model = random_model(open_model(path, Need::kWeights).metadata, 300);
    const auto logits = logits_of(model, *cpu::make_backend({}), some_tokens(), 1, 64);
    // The last norm gives each input a size of 1, which the output matrix keeps.
    double squares = 0;
    for (const float logit : logits) squares += logit * logit;
    CHECK(std::abs(std::sqrt(squares / 300) - 1) < 0.25);
  }
}

TEST_CASE("a model that is only quantized gets its family's mix, and a stranger the usual one") {
  const auto type_in = [](const char* family, const char* preset, const char* name) {
    ModelData model;
    model.metadata.set("general.architecture", Value::text(family));
    model.metadata.set(concat(family, ".block_count"), Value::u32(32));
    const Tensor matrix{name, &format_named("F32"), {256}, {}};
    return std::string(mixed_type(preset_named(preset), Engine::kIk, model, matrix, false).name);
  };
  for (const auto& [preset, name, falcon, stranger] :
       {std::array{"Q4_K_M", "output.weight", "Q8_0", "Q6_K"},
        {"Q4_K_M", "blk.1.ffn_down.weight", "Q6_K", "Q6_K"},
        {"Q4_K_M", "blk.2.ffn_down.weight", "Q5_K", "Q6_K"},
        {"Q3_K_M", "blk.1.ffn_down.weight", "Q5_K", "Q5_K"},
        {"Q3_K_M", "blk.4.ffn_down.weight", "Q3_K", "Q4_K"},
        {"Q3_K_L", "blk.4.attn_output.weight", "Q4_K", "Q5_K"}}) {
    const std::array types = {type_in("falcon", preset, name), type_in("mamba", preset, name)};
    const std::array<std::string, 2> expected = {falcon, stranger};
    CHECK(types == expected);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
