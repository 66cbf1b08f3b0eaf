// What the fixtures' logits cannot show.
#include <cmath>

#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/config.h"
#include "models/tokenizer/tokenizer.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("checkpoint");

TEST_CASE("Gemma 3 27B's scale needs no key, and a setting that the peers ignore draws a warning") {
  Json json = {
      {"model_type", "gemma3_text"}, {"hidden_size", 5376}, {"num_hidden_layers", 62},
      {"num_attention_heads", 32},   {"head_dim", 128},     {"query_pre_attn_scalar", 168}};
  const Config config = parse_config(json);
  CHECK(config.warnings.empty());
  Metadata keys;
  config.shape.write(keys);
  const Hyperparameters shape = Hyperparameters::read(keys);
  for (const Layer& layer : shape.architecture->layers(shape, keys)) {
    CHECK(layer.attention_scale == doctest::Approx(1 / std::sqrt(168.0)));
    CHECK(layer.window == (layer.index % 6 == 5 ? 0 : 4096));
  }
  for (const auto& [key, warning] : {std::pair{"query_pre_attn_scalar", "to be 168"},
                                     {"sliding_window_pattern", "every sixth layer"},
                                     {"rope_local_base_freq", "RoPE base of 4"}}) {
    Json changed = json;
    changed[key] = 4;
    check_contains(parse_config(changed).warnings.at(0), warning);
  }
}

TEST_CASE("Gemma 3's vision tower is left out without a warning") {
  CHECK(open_model(data_path("checkpoints/gemma3-vision"), Need::kWholeFile).warnings.empty());
}

TEST_CASE("Gemma's runs of spaces are spelled with spaces, where other engines look for them") {
  for (const char* name : {"gemma3", "gemma3-vision"}) {
    const Metadata keys = open_model(data_path("checkpoints") / name, Need::kTokenizer).metadata;
    CHECK(std::ranges::count(keys.texts("tokenizer.ggml.tokens", 384), "   ") == 1);
  }
}

TEST_CASE("those runs are found without the idle pre-tokenizer, and from tokenizer.model alone") {
  const auto ids = [](const fs::path& model) {
    return Tokenizer(open_model(model, Need::kTokenizer).metadata).encode("a   the\n  end", {});
  };
  const Folder folder;
  const fs::path model = folder.copy_checkpoint("gemma3");
  const auto expected = ids(model);
  Json tokenizer = read_json(model / "tokenizer.json");
  tokenizer["pre_tokenizer"] = nullptr;
  write_file(model / "tokenizer.json", tokenizer.dump());
  CHECK(ids(model) == expected);
  fs::remove(model / "tokenizer.json");
  CHECK(ids(model) == expected);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
