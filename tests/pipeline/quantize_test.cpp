#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "ggml/gguf.h"
#include "models/random_model.h"
#include "pipeline/quantize/budget.h"
#include "pipeline/quantize/prior.h"
#include "pipeline/quantize/quantize.h"
#include "pipeline/quantize/target.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("quantize");

// The types chosen for tensors of these names, with rows of `columns`.
std::string types_for(const Recipe& recipe, const std::vector<std::string>& names,
                      int64_t columns = 256) {
  ModelData model;
  for (const std::string& name : names) model.add(gaussian_tensor(name, columns, 2, 1));
  std::string types;
  for (const Tensor& tensor : model.tensors()) {
    types += concat(types.empty() ? "" : " ", choose_type(recipe, model, tensor).format->name);
  }
  return types;
}

TEST_CASE("the output matrix and the embeddings follow their options, tied or not") {
  const std::vector<std::string> untied = {"token_embd.weight", "blk.0.attn_output.weight",
                                           "output.weight"};
  const std::vector<std::string> tied = {"token_embd.weight", "blk.0.attn_output.weight"};
  const Preset base = preset_named("iq4_k");
  const Format* q8 = &format_named("q8_0");
  CHECK(types_for({base}, untied) == "IQ4_K IQ4_K Q6_K");
  CHECK(types_for({base}, tied) == "Q6_K IQ4_K");
  CHECK(types_for({base, true}, untied) == "IQ4_K IQ4_K IQ4_K");
  CHECK(types_for({base, true, q8}, untied) == "IQ4_K IQ4_K Q8_0");
  CHECK(types_for({base, true, q8}, tied) == "Q8_0 IQ4_K");
  CHECK(types_for({base, false, nullptr, q8}, untied) == "Q8_0 IQ4_K Q6_K");
  CHECK(types_for({base, false, base.format, q8}, tied) == "Q8_0 IQ4_K");
  CHECK(types_for({preset_named("Q8_0")}, untied) == "Q8_0 Q8_0 Q8_0");
  CHECK(types_for({preset_named("F16")}, untied) == "F16 F16 F16");
  CHECK(types_for({base}, {"position_embd.weight", "blk.0.attn_q_norm.weight",
                           "blk.0.ffn_gate_inp.weight", "a.bias"}) == "F32 F32 F32 F32");
}

TEST_CASE("rows that are not whole blocks fall back, through every option") {
  const std::vector<std::string> names = {"token_embd.weight", "blk.0.ffn_up.weight",
                                          "output.weight"};
  const std::vector<std::pair<std::string, std::string>> fallbacks = {
      {"IQ4_K", "Q5_0"},  {"IQ5_K", "Q6_0"}, {"IQ6_K", "Q8_0"}, {"IQ4_KS", "IQ4_NL"},
      {"Q3_K", "IQ4_NL"}, {"Q4_K", "Q5_0"},  {"Q4_0", "Q4_0"}};
  for (const auto& [type, fallback] : fallbacks) {
    const Format* format = &format_named(type);
    std::array recipes = {Recipe{preset_named(type), false, format, format},
                          Recipe{preset_named(type), true}, Recipe{preset_named("F32")},
                          Recipe{preset_named("F32"), false, format, format}};
    recipes[2].rules = parse_rules("weight=" + type);
    recipes[3].role_types.fill(format);
    for (const Recipe& recipe : recipes) {
      for (const int64_t columns : {128, 896, 1408}) {
        CHECK(types_for(recipe, names, columns) == concat(fallback, ' ', fallback, ' ', fallback));
      }
      CHECK(types_for(recipe, names, 100) == "F16 F16 F16");
    }
  }
}

TEST_CASE("presets go by name or by number") {
  CHECK(preset_named("q3_k_m").format->name == "Q3_K");
  CHECK(preset_named("Q3_K_L").file_type == 13);
  CHECK(preset_named("140").format->name == "IQ4_K");
  CHECK(preset_named("IQ2_S").format->name == "IQ2_XS");
  CHECK(preset_named("IQ2_S").file_type == 28);
  CHECK(preset_named("29").name == "IQ2_M");
  CHECK(preset_named("IQ2_M").format == parse_rules("a=iq2_s")[0].format());
  CHECK(preset_named("copy").format == nullptr);
  check_refused("unknown type 'Q9_K'", [] { preset_named("Q9_K"); });
  check_refused("Q3_K_S", [] { preset_named("q3_k_x"); });
}

// The types of one role's tensors, layer by layer, in a model of 16 layers.
std::string layer_types(const Recipe& recipe, const std::string& role, int64_t key_heads,
                        int64_t experts = 0) {
  ModelData model;
  model.metadata.set("general.architecture", Value::text("any"));
  model.metadata.set("any.block_count", Value::u32(16));
  model.metadata.set("any.attention.head_count", Value::u32(8));
  model.metadata.set("any.attention.head_count_kv",
                     Value::array(std::vector<int32_t>(16, key_heads)));
  model.metadata.set("any.expert_count", Value::u32(experts));
  std::string bits;
  for (int layer = 0; layer < 16; ++layer) {
    model.add(gaussian_tensor(concat("blk.", layer, '.', role, ".weight"), 256, 2, 1));
    bits += std::to_string(
        choose_type(recipe, model, model.tensors().back()).format->coding.code_bits());
  }
  return bits;
}

TEST_CASE("mixes give more bits where llama-quantize does") {
  const auto mix = [](const char* name, bool guided = false) {
    return Recipe{.preset = preset_named(name), .guided = guided};
  };
  CHECK(layer_types(mix("Q4_K"), "ffn_down", 8) == "6644644644644666");
  CHECK(layer_types(mix("Q4_K_M"), "attn_v", 2) == "6655655655655666");
  CHECK(layer_types(mix("Q3_K"), "attn_v", 8) == "5544444444444444");
  CHECK(layer_types(mix("Q3_K_M"), "ffn_down_exps", 8, 8) == "5444444444444444");
  CHECK(layer_types(mix("IQ4_K"), "attn_v", 8) == "4444444444444444");
  CHECK(layer_types(mix("IQ4_K"), "attn_v", 4) == "5555555555555555");
  CHECK(layer_types(mix("IQ4_K"), "attn_k", 4, 8) == "8888888888888888");
  CHECK(layer_types(mix("IQ4_KS"), "ffn_down", 8) == "5544444444444444");
  CHECK(layer_types(mix("IQ4_KS", true), "ffn_down", 8) == "4444444444444444");
  CHECK(layer_types({preset_named("Q4_K_M"), true}, "ffn_down", 8) == "4444444444444444");
}

// The bits of the values' codes, in a model whose layers have attn_v (v), attn_qkv (q) or neither.
std::string value_types(Engine engine, const char* preset, const std::string& layers) {
  ModelData model;
  model.metadata.set("general.architecture", Value::text("any"));
  model.metadata.set("any.block_count", Value::u32(layers.size()));
  for (size_t i = 0; i < layers.size(); ++i) {
    const char* role = layers[i] == 'v' ? "attn_v" : layers[i] == 'q' ? "attn_qkv" : "attn_q";
    for (const char* stem : {"attn_norm", role})
      model.add(gaussian_tensor(concat("blk.", i, '.', stem, ".weight"), 256, 2, 1));
  }
  std::string bits;
  for (size_t i = 1; i < model.tensors().size(); i += 2) {
    const Recipe recipe{.preset = preset_named(preset), .engine = engine};
    bits +=
        std::to_string(choose_type(recipe, model, model.tensors()[i]).format->coding.code_bits());
  }
  return bits;
}

TEST_CASE("mixes count the layers that have values, each engine in its own way") {
  CHECK(value_types(Engine::kIk, "Q4_K_S", "qvqvqvqvqv") == "4545454544");
  CHECK(value_types(Engine::kLlamaCpp, "Q4_K_S", "qvqvqvqvqv") == "5555444444");
  CHECK(value_types(Engine::kIk, "Q4_K_M", "qvqvqvqv") == "46444446");
  CHECK(value_types(Engine::kLlamaCpp, "Q4_K_M", "vv-vv-vv-vv-") == "644464444664");
}

TEST_CASE("the ternary presets keep the embeddings and the output in more bits") {
  const std::vector<std::string> names = {"output.weight", "token_embd.weight",
                                          "blk.0.ffn_up.weight"};
  for (const std::string type : {"TQ1_0", "TQ2_0", "Q2_0"})
    CHECK(types_for({preset_named(type)}, names) == "Q6_K Q4_K " + type);
  CHECK(types_for({preset_named("Q1_0")}, names) == "Q6_K Q1_0 Q1_0");
}

TEST_CASE("F8_E4M3 counts as quantized, so only floats are made of it unasked") {
  CHECK(types_for({preset_named("F8_E4M3")}, {"blk.0.ffn_up.weight"}) == "F8_E4M3");
  Tensor matrix = encoded(format_named("F8_E4M3"), 256, gaussian(512, 1));
  matrix.name = "blk.0.ffn_up.weight";
  ModelData model;
  model.add(matrix);
  CHECK(choose_type({preset_named("F16")}, model, matrix).format->name == "F16");
  check_refused("--allow-requantize", [&] { choose_type({preset_named("Q8_0")}, model, matrix); });
}

TEST_CASE("the two MXFP4 presets, and the tensors that the engines treat differently") {
  const std::vector<std::string> names = {"output.weight", "blk.0.attn_k_b.weight",
                                          "blk.0.ffn_gate_up_exps.weight",
                                          "blk.0.ffn_up_shexp.weight"};
  CHECK(types_for({preset_named("MXFP4_MOE")}, names) == "Q8_0 Q8_0 MXFP4 Q8_0");
  CHECK(types_for({preset_named("MXFP4")}, names) == "Q6_K MXFP4 MXFP4 MXFP4");
  CHECK(preset_named("38").name == "MXFP4_MOE");

  Recipe recipe{preset_named("Q4_0")};
  const std::vector<std::string> per_layer = {"per_layer_token_embd.weight",
                                              "per_layer_model_proj.weight"};
  CHECK(types_for(recipe, per_layer) == "Q4_0 Q4_0");
  CHECK(layer_types(recipe, "attn_kv_a_mqa", 8, 8) == "8888888888888888");
  recipe.engine = Engine::kLlamaCpp;
  CHECK(types_for(recipe, per_layer) == "Q6_K F32");
  CHECK(layer_types(recipe, "attn_kv_a_mqa", 8, 8) == "4444444444444444");
}

TEST_CASE("rules beat role types, under a mix, --pure and a float type alike") {
  const std::vector<std::string> names = {
      "token_embd.weight",   "blk.0.attn_qkv.weight", "blk.0.attn_output.weight",
      "blk.0.ffn_up.weight", "blk.12.ffn_up.weight",  "blk.0.ffn_norm.weight",
      "output.weight"};
  for (const auto& [type, pure] : {std::pair{"Q5_0", false}, {"Q5_0", true}, {"F16", false}}) {
    Recipe recipe{preset_named(type), pure, &format_named("Q8_0")};
    recipe.role_types[static_cast<size_t>(Role::kQuery)] = &format_named("Q5_K");
    recipe.role_types[static_cast<size_t>(Role::kUp)] = &format_named("Q4_1");
    recipe.rules = parse_rules(
        "# Both outputs, by accident\r\noutput\\.weight=iq6_k,\n "
        "blk\\.\\d{2,3}\\.ffn=IQ2_K,norm=q4_0");
    CHECK(types_for(recipe, names) == concat(type, " Q5_K IQ6_K Q4_1 IQ2_K F32 Q8_0"));
  }
}

TEST_CASE("a rule that decides nothing is reported, with what shadows it") {
  Recipe recipe{preset_named("Q4_0")};
  recipe.rules =
      parse_rules("output.weight=iq6_k,blk.0.attn_output.weight=iq4_k,_exps=q8_0,blk.*=q5_0");
  recipe.role_types[static_cast<size_t>(Role::kDown)] = &format_named("Q8_0");
  CHECK(idle_settings(recipe, small_llama()) ==
        std::vector<std::string>{"the rule blk.0.attn_output.weight=iq4_k is shadowed: "
                                 "blk.0.attn_output.weight follows the rule output.weight=iq6_k",
                                 "the rule _exps=q8_0 matches no tensor that can be quantized",
                                 "--ffn-down-type decides no tensor"});
}

TEST_CASE("any choice of types comes back from its printed rules") {
  std::mt19937 engine(1);
  const auto formats = coded_formats();
  std::map<std::string, const Format*> types;
  for (const std::string role : {"attn_output", "attn_q", "attn_qkv"}) {
    for (int layer = 0; layer < 25; ++layer)
      types[concat("blk.", layer, '.', role, ".weight")] = formats[engine() % formats.size()];
  }
  types["output.weight"] = &format_named("Q6_K");
  const std::string text = rules_text(types);
  check_contains(text, "^output\\.weight$=q6_K");
  const std::vector<Rule> rules = parse_rules(text);
  for (const auto& [name, format] : types) {
    int matches = 0;
    for (const Rule& rule : rules) {
      if (!rule.matches(name)) continue;
      ++matches;
      CHECK(rule.format() == format);
    }
    CHECK(matches == 1);
  }
}

TEST_CASE("a budget is kept, filled, and spent nearly as well as by trying every choice") {
  std::mt19937 engine(2);
  for (int round = 0; round < 40; ++round) {
    std::vector<std::vector<Offer>> lists(7);
    int64_t most = 0;
    for (auto& list : lists) {
      const auto size = static_cast<int64_t>(100 + engine() % 300);
      const auto sensitivity = static_cast<double>(1 + engine() % 50);
      for (int bits = 2; bits < 6; ++bits)
        list.push_back({nullptr, size * bits, sensitivity * std::exp2(-2 * bits)});
      most += size * 7 / 2;
    }
    const auto totals = [&](const auto& place) {
      std::pair<int64_t, double> sums;
      for (size_t i = 0; i < lists.size(); ++i)
        sums = {sums.first + lists[i][place(i)].bytes, sums.second + lists[i][place(i)].cost};
      return sums;
    };
    const int64_t least = most * 99 / 100;
    double best = INFINITY;
    for (size_t choice = 0; choice < 1 << 14; ++choice) {
      const auto [bytes, cost] = totals([&](size_t i) { return choice >> (2 * i) & 3; });
      if (bytes >= least && bytes <= most) best = std::min(best, cost);
    }
    const std::vector<size_t> taken = spend(lists, least, most);
    const auto [bytes, cost] = totals([&](size_t i) { return taken[i]; });
    CHECK(bytes <= most);
    CHECK(bytes >= least);
    CHECK(cost <= 1.25 * best);
  }
}

TEST_CASE("each expert is fitted by its own importance, wherever a piece of rows starts") {
  Tensor experts = gaussian_tensor("experts.weight", 256, 15, 3);
  experts.shape = {256, 5, 3};
  const Format& format = format_named("IQ4_K");
  Guidance guidance{gaussian(3 * 256, 4)};
  for (float& value : guidance.importance) value *= value;
  std::vector<uint8_t> bytes(9 * format.row_bytes(256));
  encode_rows(experts, 3, experts.decode(3, 9), format, guidance, {}, bytes.data());
  for (int64_t row = 3; row < 12; ++row) {
    std::vector<uint8_t> expected(format.row_bytes(256));
    Encoder(format, 256, {.importance = std::span(guidance.importance).subspan(row / 5 * 256, 256)})
        .encode(experts.decode(row, 1), expected.data());
    CHECK(std::equal(expected.begin(), expected.end(), &bytes[(row - 3) * expected.size()]));
  }
}

TEST_CASE("the output matrix is fitted closely where the last norm's gain is large") {
  for (const std::string name : {"output.weight", "token_embd.weight"}) {
    std::vector<float> gains(256, 1);
    gains[37] = -17;
    gains[38] = 0;
    ModelData model;
    model.add(gaussian_tensor(name, 256, 200, 1));
    model.add(tensor_in_memory("output_norm.weight", {256}, gains));
    Quantization quantization(model, {preset_named("IQ4_K")}, {});
    guess_output_importance(model, quantization);
    const auto before = model.tensor(name).decode(0, 200);
    const auto after = quantization.result().tensor(name).decode(0, 200);
    std::vector<double> errors(256);
    for (size_t i = 0; i < before.size(); ++i) errors[i % 256] += std::pow(after[i] - before[i], 2);
    CHECK(errors[37] < errors[38] / 4);
    CHECK(quantization.conversions()[0].guidance.importance[38] == 1);
  }
}

TEST_CASE("a budget tries slow types only near its size, and trellises only if TYPE is one") {
  const ModelData model = small_llama();
  const auto offered = [&](const char* type, double bits) {
    const Preset preset = preset_named(type);
    const Quantization plan(model, {preset}, {});
    const TargetSearch search(plan, *preset.format, {bits});
    std::string names;
    for (const Offer& offer : search.offers().at("blk.0.ffn_up.weight")) {
      if (offer.format->coding.has_codewords()) names += concat(offer.format->name, ' ');
    }
    return names;
  };
  CHECK(offered("IQ4_K", 5.2).empty());
  CHECK(offered("IQ4_KT", 5.2) == "IQ4_KT ");
  CHECK(offered("IQ4_K", 4.1) == "IQ3_XXS IQ3_S IQ2_KL ");
  CHECK(offered("Q4_K", 4.1) == "IQ3_XXS IQ3_S ");
  CHECK(offered("IQ1_S", 1.7) == "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S ");
}

TEST_CASE("noise that is encoded by sampling has rows of the right size, and no two alike") {
  const Tensor noise = gaussian_tensor("noise", 4096, 400, 1, 0.02F);
  for (const char* name : {"Q4_0", "IQ4_KS", "IQ2_KS", "GPTQ4_G48_Z"}) {
    const Tensor tensor = encoded_by_sampling(noise, format_named(name), 1);
    std::set<std::vector<float>> rows;
    for (int64_t r = 0; r < tensor.rows(); ++r) {
      const std::vector<float> row = *rows.insert(tensor.decode(r, 1)).first;
      const double power = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / 4096;
      REQUIRE(std::fabs(std::log2(power / 0.0004)) < 2);
    }
    CHECK(std::ssize(rows) == tensor.rows());
  }
}

TEST_CASE("the error reported is the error in the file") {
  const Folder folder;
  const ModelData source = small_llama();
  const Quantization quantization(source, {preset_named("IQ5_K")}, {});
  write_gguf(quantization.result(), folder / "f", 3);
  const ModelData written = read_gguf(folder / "f");
  CHECK(written.metadata.integer("general.file_type", 0, 999) == 141);
  for (const Conversion& each : quantization.conversions()) {
    const int64_t rows = each.source.rows();
    const double error = relative_difference(written.tensor(each.source.name).decode(0, rows),
                                             each.source.decode(0, rows));
    CHECK((rows == 1 ? 0 : std::sqrt(each.squared_error / each.squared_weights)) ==
          doctest::Approx(error));
  }
  check_refused("--allow-requantize",
                [&] { const Quantization again(written, {preset_named("Q4_0")}, {}); });
  check_refused("accepted", [&] {
    const Quantization again(written, {.preset = preset_named("Q4_0"), .allow_requantize = true},
                             {});
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
