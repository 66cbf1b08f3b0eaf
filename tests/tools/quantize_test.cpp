#include <cmath>

#include "ggml/gguf.h"
#include "tests/support.h"
#include "tools/models/random_model.h"
#include "tools/quantize/quantize.h"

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
    const Recipe recipe{preset_named(type), false, &format_named(type), &format_named(type)};
    for (const int64_t columns : {128, 896, 1408}) {
      CHECK(types_for(recipe, names, columns) == concat(fallback, ' ', fallback, ' ', fallback));
    }
    CHECK(types_for(recipe, names, 100) == "F16 F16 F16");
  }
}

TEST_CASE("presets go by name or by number") {
  CHECK(preset_named("q3_k_m").format->name == "Q3_K");
  CHECK(preset_named("Q3_K_L").file_type == 13);
  CHECK(preset_named("140").format->name == "IQ4_K");
  CHECK(preset_named("copy").format == nullptr);
  check_refused("unknown type 'Q9_K'", [] { preset_named("Q9_K"); });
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
