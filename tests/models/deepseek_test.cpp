// The forms that deepseek2 files take, beyond the one that families_test.cpp converts to.
#include "backends/cpu/backend.h"
#include "ggml/bundles.h"
#include "models/blocks/latent_attention.h"
#include "models/checkpoint/checkpoint.h"
#include "models/engines.h"
#include "models/random_model.h"
#include "models/random_weights.h"
#include "pipeline/calibrate/imatrix_watcher.h"
#include "pipeline/calibrate/layerwise.h"
#include "pipeline/quantize/target.h"
#include "pipeline/quantize/trials.h"
#include "quants/interleaved.h"
#include "tests/models/families.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("families");

// Of the fixture.
constexpr int64_t kHeads = 4;
constexpr int64_t kPlain = 32;
constexpr int64_t kLatent = 64;
constexpr int64_t kValue = 16;

Tensor joined_heads(const Tensor& keys, const Tensor& values, const std::string& name) {
  std::vector<float> weights;
  for (int64_t head = 0; head < kHeads; ++head) {
    const std::vector<float> own = keys.decode(head * kLatent, kLatent);
    for (int64_t i = 0; i < kPlain * kLatent; ++i)
      weights.push_back(own[i % kLatent * kPlain + i / kLatent]);
    std::ranges::copy(values.decode(head * kValue, kValue), std::back_inserter(weights));
  }
  return tensor_in_memory(name, {kLatent, kHeads * (kPlain + kValue)}, weights);
}

// As ik_llama.cpp's converter writes it, or with attn_kv_b alone.
ModelData older_form(const ModelData& model, bool with_halves) {
  ModelData older;
  older.metadata = model.metadata;
  for (const std::string key : {"key_length", "value_length"}) {
    const std::string name = "deepseek2.attention." + key;
    older.metadata.set(name, Value::u32(model.metadata.integer(name + "_mla", 1, 512)));
    older.metadata.erase(name + "_mla");
  }
  older.metadata.set("deepseek2.attention.head_count_kv", Value::u32(kHeads));
  for (Tensor tensor : model.tensors()) {
    const std::string layer = tensor.name.substr(0, tensor.name.find("attn_"));
    const bool is_keys = tensor.name == layer + "attn_k_b.weight";
    if (is_keys) {
      older.add(joined_heads(tensor, model.tensor(layer + "attn_v_b.weight"),
                             layer + "attn_kv_b.weight"));
    }
    const bool is_half = is_keys || tensor.name == layer + "attn_v_b.weight";
    if (is_half) tensor.shape = {tensor.columns(), tensor.rows()};
    if (with_halves || !is_half) older.add(tensor);
  }
  return older;
}

Imatrix imatrix_of(const ModelData& model) {
  Imatrix imatrix;
  const std::vector<int32_t> tokens = some_tokens();
  const int64_t count = std::ssize(tokens);
  exact_cpu()
      ->compile(build_model_graph(model, count, imatrix_watcher(imatrix, false)),
                {count, count, count})
      ->run({.count = count, .outputs = count, .tokens = tokens});
  return imatrix;
}

TEST_CASE("deepseek2 has the same logits in all three forms of its heads' matrices") {
  const ModelData model = fixture("deepseek-v3");
  CHECK(model.tensor("blk.0.attn_k_b.weight").shape == std::vector{kPlain, kLatent, kHeads});
  CHECK(model.tensor("blk.0.attn_v_b.weight").shape == std::vector{kLatent, kValue, kHeads});
  const std::vector<float> expected = logits(model);
  for (const bool with_halves : {true, false})
    CHECK(logits(older_form(model, with_halves)) == expected);
}

TEST_CASE("an imatrix of one form of deepseek2 serves the others") {
  const ModelData stacked = fixture("deepseek-v3");
  const ModelData flat = older_form(stacked, true);
  const Imatrix by_head = imatrix_of(stacked);
  const Imatrix pooled = imatrix_of(flat);
  for (const char* name : {"blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight"}) {
    CAPTURE(name);
    CHECK(by_head.entries.at(name).counts == std::vector<double>(kHeads, 70));
    const std::vector<float> own = pooled.importance(flat.tensor(name));
    CHECK(relative_difference(by_head.importance(flat.tensor(name)), own) < 1e-6);
    const std::vector<float> spread = pooled.importance(stacked.tensor(name));
    REQUIRE(spread.size() == kHeads * own.size());
    CHECK(std::ranges::equal(std::span(spread).last(own.size()), own));
  }
  CHECK(by_head.importance(flat.tensor("blk.1.attn_kv_b.weight")).size() == kLatent);

  Imatrix theirs;
  theirs.entries["blk.1.attn_kv_b.weight"] = pooled.entries.at("blk.1.attn_kv_b.weight");
  theirs.entries["blk.1.attn_k_b.weight (reshaped)"] = by_head.entries.at("blk.1.attn_k_b.weight");
  CHECK(theirs.importance(stacked.tensor("blk.1.attn_v_b.weight")).size() == kHeads * kLatent);
  const Tensor& keys = stacked.tensor("blk.1.attn_k_b.weight");
  CHECK(theirs.importance(keys) == by_head.importance(keys));
  CHECK(coverage_report(theirs.coverage()).empty());
}

TEST_CASE("calibration and budgets see the heads' matrices in every form of deepseek2") {
  const ModelData stacked = fixture("deepseek-v3");
  const auto backend = exact_cpu();
  const Calibration calibration{{70, some_tokens()}, *backend};
  const Format& probe = format_named("Q4_0");
  for (const auto& [model, name] : {std::pair{stacked, "blk.0.attn_k_b.weight"},
                                    {stacked, "blk.0.attn_v_b.weight"},
                                    {older_form(stacked, true), "blk.0.attn_k_b.weight"},
                                    {older_form(stacked, false), "blk.0.attn_kv_b.weight"}}) {
    const auto prices =
        measure_sensitivities(model, {{name, {}}}, calibration, {&calibration}).at(name);
    const RowSample sample(model.tensor(name));
    const double cost = sample.cost(format_named("Q8_0"), prices, {});
    CHECK(cost > 0);
    CHECK(sample.cost(probe, prices, {}) > cost);
  }
}

TEST_CASE("a budget leaves attn_kv_b, which only other engines multiply by, to the mix") {
  const ModelData model = older_form(fixture("deepseek-v3"), true);
  const auto backend = exact_cpu();
  const Calibration calibration{{70, some_tokens()}, *backend};
  const Quantization plan(model, {preset_named("Q4_0")}, {.effort = 0});
  TypeCosts costs(model,
                  measure_sensitivities(model, possible_trials(model), calibration, {&calibration}),
                  plan.options(), 1);
  const auto types = TargetSearch(plan, format_named("Q4_0"), {.bits_per_weight = 7}).choose(costs);
  CHECK(types.contains("blk.0.attn_v_b.weight"));
  CHECK(!types.contains("blk.0.attn_kv_b.weight"));
}

TEST_CASE("the graph does not count a matrix as in use if it takes only parts of it") {
  const std::set<std::string> names = matrices_in_use(older_form(fixture("deepseek-v3"), false));
  CHECK(names.contains("token_embd.weight"));
  CHECK(names.contains("blk.0.attn_q_b.weight"));
  CHECK(!names.contains("blk.0.attn_kv_b.weight"));
}

TEST_CASE("ik_llama.cpp runs a stack of heads only in the published sizes") {
  const ModelData small = fixture("deepseek-v3");
  CHECK(runs_in(Engine::kLlamaCpp, small));
  CHECK(!runs_in(Engine::kIk, small));
  CHECK(runs_in(Engine::kIk, older_form(small, true)));
  ModelData published = speed_model_of("deepseek2");
  CHECK(runs_in(Engine::kIk, published));
  published.metadata.set("deepseek2.attention.q_lora_rank", Value::u32(0));
  CHECK(!runs_in(Engine::kIk, published));
}

TEST_CASE("a quantized kv_b_proj is cut into the same weights, whichever rows are read") {
  const Layer layer{.heads = kHeads, .rope = Rope{.unrotated = kPlain}};
  const Tensor both =
      encoded(format_named("Q4_0"), kLatent, gaussian(kHeads * (kPlain + kValue) * kLatent, 1));
  const Tensor keys = key_stack(both, layer);
  const Tensor values = value_stack(both, layer);
  CHECK(values.format == both.format);
  CHECK(joined_heads(keys, values, "").decode(0, both.rows()) == both.decode(0, both.rows()));
  const std::vector<float> all = keys.decode(0, keys.rows());
  CHECK(std::ranges::equal(keys.decode(kLatent - 3, 7),
                           std::span(all).subspan((kLatent - 3) * kPlain, 7 * kPlain)));
  check_refused("are not 5 heads", [&] { key_stack(both, {.heads = 5, .rope = layer.rope}); });
}

TEST_CASE("the heads' matrices are cut from interleaved rows as from plain ones") {
  const Format& format = format_named("Q8_0_R8");
  const auto backend = exact_cpu();
  for (const bool with_halves : {false, true}) {
    const ModelData source = older_form(fixture("deepseek-v3"), with_halves);
    ModelData plain;
    ModelData mixed;
    plain.metadata = mixed.metadata = source.metadata;
    for (const Tensor& tensor : source.tensors()) {
      const bool is_cut =
          tensor.name.ends_with("v_b.weight") || tensor.name.ends_with("k_b.weight");
      plain.add(is_cut ? encoded_by_sampling(tensor, plain_rows(format), 1) : tensor);
      mixed.add(is_cut ? interleaved(plain.tensors().back(), format) : tensor);
    }
    CHECK((logits_of(mixed, *backend, some_tokens(), 2, 70) ==
           logits_of(plain, *backend, some_tokens(), 2, 70)));
  }
}

TEST_CASE("deepseek2 files of other models get their own gating, or are refused by the key") {
  Metadata keys = fixture("deepseek-v3").metadata;
  keys.erase("deepseek2.expert_gating_func");
  CHECK(Hyperparameters::read(keys).routing.gating == Gating::kSoftmax);
  keys.set("deepseek2.block_count", Value::u32(47));
  CHECK(Hyperparameters::read(keys).routing.gating == Gating::kSigmoid);
  for (const std::string key : {"attention.temperature_scale", "rope.scaling.attn_factor"}) {
    Metadata other = keys;
    other.set("deepseek2." + key, Value::f32(0.1));
    check_refused(key, [&] { Hyperparameters::read(other); });
  }
}

TEST_CASE("the speed model of deepseek2 has DeepSeek-V3's shapes") {
  const ModelData model = speed_model_of("deepseek2");
  CHECK(shape_text(model.tensor("blk.2.attn_k_b.weight").shape) == "128 x 512 x 128");
  CHECK(shape_text(model.tensor("blk.2.attn_q_b.weight").shape) == "1536 x 24576");
  CHECK(shape_text(model.tensor("blk.2.ffn_up_exps.weight").shape) == "7168 x 2048 x 32");
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
