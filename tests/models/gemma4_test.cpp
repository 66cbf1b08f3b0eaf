// What the perplexities in families_test.cpp cannot show.
#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/config.h"
#include "pipeline/quantize/recipe.h"
#include "tests/models/edited_weights.h"
#include "tests/models/families.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("families");

TEST_CASE("Gemma 4's files from other converters keep unused weights, and lack a key of ours") {
  for (const char* name : {"gemma4-small", "gemma4-mixture"}) {
    ModelData model = fixture(name);
    const std::vector<float> expected = logits(model);
    model.metadata.erase("gemma4.attention.keys_as_values");
    if (model.find("blk.3.attn_q.weight") != nullptr) {
      for (const char* stem : {"attn_k", "attn_v", "attn_k_norm"}) {
        Tensor unused = model.tensor(concat("blk.1.", stem, ".weight"));
        unused.name = concat("blk.3.", stem, ".weight");
        model.add(unused);
      }
    }
    CHECK(logits(model) == expected);
  }
}

TEST_CASE("Gemma 4's unified checkpoints have the same text model") {
  const Json json = {{"model_type", "gemma4_unified_text"}, {"attention_k_eq_v", true}};
  Json same = json;
  same.update({{"model_type", "gemma4_text"},
               {"hidden_size_per_layer_input", 0},
               {"sliding_window", 1024},
               {"max_position_embeddings", 262144}});
  const auto keys_of = [](const Json& config) {
    Config parsed = parse_config(config);
    parsed.shape.write(parsed.own_keys);
    return parsed.own_keys.entries();
  };
  CHECK(keys_of(json) == keys_of(same));
}

TEST_CASE("Gemma 4's settings that tileq cannot follow are refused by name") {
  for (const auto& [edits, part] :
       {std::pair{R"({"per_layer_config": {"05": {"skip": ["mlp"]}}})", "'skip' is not"},
        {R"({"per_layer_config": {"30": {}}})", "'30' is not one of 30 layers"},
        {R"({"per_layer_config": {"05": {"head_dim": 64}}})", "layer 5 differs"},
        {R"({"global_head_dim": 1024})", "above the limit of 512"},
        {R"({"num_kv_shared_layers": 25})", "none before them is global"},
        {R"({"num_kv_shared_layers": 99})", "'num_kv_shared_layers'"},
        {R"({"use_bidirectional_attention": "all"})", "'use_bidirectional_attention'"},
        {R"({"rope_scaling": {"rope_type": "linear"}})", "'rope_scaling'"},
        {R"({"enable_moe_block": true})", "'num_experts' is missing"}}) {
    Json json = Json::parse(edits);
    json["model_type"] = "gemma4_text";
    check_refused(part, [&] { parse_config(json); });
  }
  const Config unusual = parse_config({{"model_type", "gemma4_text"}, {"num_kv_shared_layers", 3}});
  check_contains(unusual.warnings.at(0), "will differ");
}

TEST_CASE("a list of sizes must have a positive one for each of Gemma 4's layers") {
  ModelData model = fixture("gemma4-mixture");
  for (const auto& sizes : {std::vector<int32_t>{}, {2}, {2, 0}, {2, 1, 1}}) {
    model.metadata.set("gemma4.attention.head_count_kv", Value::array(sizes));
    check_refused("gemma4.attention.head_count_kv", [&] { logits(model); });
  }
}

TEST_CASE(
    "Gemma 4's experts are written as one stack, though a checkpoint holds their gates apart") {
  const Folder folder;
  fs::copy(data_path("families/gemma4-mixture"), folder / "apart");
  EditedWeights weights(folder / "apart/model.safetensors");
  const std::string experts = "model.layers.1.experts.";
  const Json stack = weights.header.at(experts + "gate_up_proj");
  weights.header.erase(experts + "gate_up_proj");
  constexpr int64_t kBytes = int64_t{32} * 32 * 2;
  for (int64_t half = 0; half < 8; ++half) {
    const int64_t start = stack["data_offsets"][0].get<int64_t>() + half * kBytes;
    weights.header[concat(experts, half / 2, half % 2 == 0 ? ".gate" : ".up", "_proj.weight")] = {
        {"dtype", "BF16"}, {"shape", {32, 32}}, {"data_offsets", {start, start + kBytes}}};
  }
  weights.save(folder / "apart/model.safetensors");
  const std::string name = "blk.1.ffn_gate_up_exps.weight";
  CHECK(open_model(folder / "apart", Need::kWeights).tensor(name).read(5, 250) ==
        fixture("gemma4-mixture").tensor(name).read(5, 250));
}

TEST_CASE("the table of per-layer inputs takes the embeddings' type, unless a rule names it") {
  const ModelData model = fixture("gemma4-small");
  const Tensor& table = model.tensor("per_layer_token_embd.weight");
  Recipe recipe{.preset = preset_named("Q4_0"), .embedding_type = &format_named("Q8_0")};
  CHECK(choose_type(recipe, model, table).wanted == recipe.embedding_type);
  recipe.rules = parse_rules("per_layer_token_embd=q5_0");
  CHECK(choose_type(recipe, model, table).wanted == &format_named("Q5_0"));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
