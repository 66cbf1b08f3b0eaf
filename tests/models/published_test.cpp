// The mixtures in data/published, which are in FP8, MXFP4 and int4 as large models are.
#include <fmt/format.h>
#include <xxhash.h>

#include "backends/cpu/backend.h"
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "pipeline/jobs/quantize.h"
#include "tests/models/edited_weights.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("import");

const std::string kExpertDown = "model.layers.0.mlp.experts.0.down_proj.";
const std::string kDownStack = "blk.0.ffn_down_exps.weight";

// A copy of one, to be changed. It keeps what its jobs say.
struct Published : EditedWeights, Monitor {
  explicit Published(const std::string& name)
      : EditedWeights(data_path("published") / name / "model.safetensors") {
    fs::copy(data_path("published") / name, path);
    fs::copy(data_path("checkpoints/llama/tokenizer.json"), path);
    config = read_json(path / "config.json");
  }

  void log(const std::string& line) override { said += line + '\n'; }
  void warn(const std::string& sentence) override { log("warning: " + sentence); }

  Json& settings() { return config["quantization_config"]; }
  std::string saved() {
    said.clear();
    save(path / "model.safetensors");
    write_file(path / "config.json", config.dump());
    return path;
  }
  ModelData open() { return open_model(saved(), Need::kWeights); }
  ModelData convert() {
    engines = convert_model({.input = saved(), .output = out}, *this).engines;
    return read_gguf(out);
  }
  ModelData quantize(QuantizeOptions options) {
    if (options.input.empty()) options.input = saved();
    options.output = out;
    quantize_model(options, *this);
    return read_gguf(out);
  }

  // Whether the weights are the reference's, bit for bit but for the sign of zero.
  bool is_exact(const ModelData& model, const std::string& only = "") const {
    const Json hashes = read_json(path / "expected.json")["hashes"];
    size_t agreeing = 0;
    for (const auto& entry : hashes.items()) {
      if (!only.empty() && entry.key() != only) continue;
      const Tensor& tensor = model.tensor(entry.key());
      std::vector<float> weights = tensor.decode(0, tensor.rows());
      for (float& weight : weights) weight += 0.0F;
      const uint64_t hash = XXH3_64bits(weights.data(), weights.size() * sizeof(float));
      agreeing += entry.value() == fmt::format("{:016x}", hash) ? 1 : 0;
    }
    return agreeing == (only.empty() ? 5 : 1);
  }

  Folder folder;
  fs::path path = folder / "copy";
  std::string out = folder / "out.gguf";
  Json config;
  std::string said;
  std::vector<std::string> engines;
};

std::string_view down_type(const ModelData& model) { return model.tensor(kDownStack).format->name; }

TEST_CASE("published weights are those that their producers decode, and give the same logits") {
  for (const char* name :
       {"fp8-block", "fp8-channel", "fp8-tensor", "fp8-stacked", "int4", "mxfp4"}) {
    CAPTURE(std::string(name));
    Published copy(name);
    const ModelData model = copy.open();
    for (const std::string& warning : model.warnings) check_contains(warning, "other engines");
    CHECK(copy.is_exact(model));
    const Json expected = read_json(copy.path / "expected.json");
    const auto logits = logits_of(model, *cpu::make_backend({.precision = Precision::kExact}),
                                  expected["tokens"].get<std::vector<int32_t>>(), 1, 64);
    CHECK(relative_difference(logits, expected["logits"].get<std::vector<float>>()) < 0.002);

    // Rows are read in pieces that start within a block.
    const Tensor& stack = model.tensor(kDownStack);
    const std::vector<float> all = stack.decode(0, stack.rows());
    CHECK(std::ranges::equal(stack.decode(23, 50),
                             std::span(all).subspan(23 * stack.columns(), 50 * stack.columns())));
  }
}

TEST_CASE("FP8's other spellings give the same weights") {
  Published channel("fp8-channel");
  channel.settings()["format"] = "naive-quantized";
  CHECK(channel.is_exact(channel.open()));
  channel.settings() = {{"quant_method", "fbgemm_fp8"}, {"activation_scale_ub", 1200.0}};
  channel.add(kExpertDown + "input_scale_ub", "F32", 1, "xxxx");
  CHECK(channel.is_exact(channel.open()));

  Published stacked("fp8-stacked");
  const std::string scales = "model.layers.0.mlp.experts.down_proj_scale_inv";
  REQUIRE(stacked.header[scales]["dtype"] == "F8_E8M0");
  stacked.header[scales]["dtype"] = "U8";
  stacked.rename(scales, "model.layers.0.mlp.experts.down_proj.weight_scale");
  stacked.config = {{"model_type", "any_wrapper"}, {"text_config", stacked.config}};
  CHECK(stacked.is_exact(stacked.open()));
}

TEST_CASE("FP8 experts that are stored inputs by outputs are transposed, with their scales") {
  Published copy("mxfp4");
  const std::string stack = "model.layers.0.mlp.experts.down_proj";
  copy.settings() = {{"quant_method", "fbgemm_fp8"}};
  for (const auto& [name, outputs] :
       {std::pair{stack, 64}, {"model.layers.0.mlp.experts.gate_up_proj", 128}}) {
    copy.header.erase(name + "_blocks");
    copy.header.erase(name + "_scales");
    std::string codes(size_t{3} * 64 * outputs, 0);
    codes[5 * outputs + 2] = '\xBC';  // -1.5, from input 5 to output 2.
    std::string scales(size_t{3} * outputs, 127);
    scales[2] = 125;
    copy.add(name, "F8_E4M3", 0, codes);
    copy.header[name]["shape"] = {3, 64, outputs};
    copy.add(name + "_scale", "F8_E8M0", 0, scales);
    copy.header[name + "_scale"]["shape"] = {3, 1, outputs};
  }
  std::vector<float> expected(size_t{2} * 64);
  expected[64 + 5] = -0.375F;
  CHECK(copy.open().tensor(kDownStack).decode(1, 2) == expected);
}

TEST_CASE("FP8 or MXFP4 whose parts do not fit is refused, naming the tensor or key") {
  const auto check = [](const char* name, const std::string& cause,
                        const std::function<void(Published&)>& change) {
    Published copy(name);
    change(copy);
    check_refused(cause, [&] { finite_vector(&copy.open().tensor(kDownStack)); });
  };
  const std::string scales = kExpertDown + "weight_scale_inv";
  check("fp8-block", scales + " is missing", [&](Published& copy) { copy.header.erase(scales); });
  check("fp8-block", "scale_inv: it is 3 x 1 for weights of 64 x 40, which no block size",
        [](Published& copy) {
          copy.settings()["weight_block_size"] = {32, 32};
        });
  check("fp8-block", "'weight_block_size' must be two positive sizes", [](Published& copy) {
    copy.settings()["weight_block_size"] = {0, 48};
  });
  check("fp8-block", "no quantization_config says how",
        [](Published& copy) { copy.settings() = nullptr; });
  check("fp8-block", scales + " scales FP8 weights, but",
        [](Published& copy) { copy.header[kExpertDown + "weight"]["dtype"] = "F8_E5M2"; });
  check("fp8-block", "its type is F8_E4M3, not F16", [&](Published& copy) {
    copy.header[scales]["dtype"] = "F8_E4M3";
    copy.header[scales]["shape"][1] = 4;
    copy.settings()["weight_block_size"] = {24, 10};
  });
  check("fp8-block", "row 1 holds a NaN",
        [](Published& copy) { copy.bytes(kExpertDown + "weight")[41] = 0x7F; });
  check("fp8-channel", "'symmetric' is false", [](Published& copy) {
    copy.settings()["config_groups"].front()["weights"]["symmetric"] = false;
  });
  const std::string exponents = "model.layers.0.mlp.experts.down_proj_scales";
  check("mxfp4", "scales is missing", [&](Published& copy) { copy.header.erase(exponents); });
  check("mxfp4", "scales: its shape is [2, 64]", [&](Published& copy) {
    copy.header[exponents]["shape"] = {3, 2, 64};
  });
  check("mxfp4", "row 0 holds a NaN", [&](Published& copy) { *copy.bytes(exponents) = '\xFF'; });
}

TEST_CASE("MXFP4 experts are converted exactly, and a mix keeps them unless it is smaller") {
  Published copy("mxfp4");
  const ModelData converted = copy.convert();
  CHECK(down_type(converted) == "MXFP4");
  CHECK(copy.is_exact(converted));
  CHECK(copy.engines.size() == 3);
  check_contains(copy.said, "published in MXFP4, and kept exactly, as MXFP4");
  const std::string file = copy.folder / "converted.gguf";
  fs::copy(copy.out, file);
  for (const char* type : {"MXFP4_MOE", "MXFP4", "IQ4_K", "Q8_0"}) {
    for (const std::string& input : {std::string(), file})
      CHECK(copy.is_exact(copy.quantize({.input = input, .type = type}), kDownStack));
  }
  CHECK(down_type(copy.quantize({.type = "Q8_0", .pure = true})) == "Q8_0");
  check_contains(copy.said, "which MXFP4 holds exactly; --custom-q '\\b(ffn_down_exps|");
  CHECK(copy.said.find("already quantized") == std::string::npos);
  check_refused("--allow-requantize",
                [&] { copy.quantize({.input = file, .type = "Q8_0", .pure = true}); });
  CHECK(down_type(copy.quantize({.input = file, .type = "Q8_0", .allow_requantize = true})) ==
        "Q8_0");
}

TEST_CASE("a budget with room to spare keeps published experts exact") {
  for (const char* name : {"mxfp4", "int4"}) {
    Published copy(name);
    copy.config["max_position_embeddings"] = 8;  // The model writes less text to measure on.
    const ModelData model = copy.quantize({.type = "Q4_K_M", .target_bits = 6, .effort = 0});
    for (const char* stack : {"gate", "up", "down"})
      CHECK(copy.is_exact(model, concat("blk.0.ffn_", stack, "_exps.weight")));
  }
}

TEST_CASE("int4 experts become Q4_0 without a search, where their scales fit fp16") {
  Published copy("int4");
  const ModelData converted = copy.convert();
  CHECK(down_type(converted) == "Q4_0");
  CHECK(copy.is_exact(converted));
  CHECK(copy.engines.size() == 3);
  CHECK(copy.is_exact(copy.quantize({.type = "Q4_0"}), kDownStack));
  check_contains(copy.said, "published in int4, and kept exactly, as Q4_0");

  CHECK(down_type(copy.quantize({.type = "Q5_0"})) == "Q5_0");
  CHECK(copy.said.find("warning") == std::string::npos);
  const std::string rule = "\\b(ffn_down_exps|ffn_gate_exps|ffn_up_exps)\\b=q4_0";
  check_contains(copy.said, "holds exactly if the scales fit fp16; --custom-q '" + rule);
  CHECK(copy.is_exact(copy.quantize({.type = "Q5_0", .rules = {rule}}), kDownStack));

  store_as(copy.bytes(kExpertDown + "weight_scale") + 6, to_bfloat(0x1.02p-20F));
  const ModelData source = copy.open();
  const ModelData widened = copy.convert();
  check_contains(copy.said, "warning: " + kDownStack + ": not every scale fits fp16");
  CHECK(down_type(widened) == "F32");
  CHECK(widened.tensor(kDownStack).decode(0, 4) == source.tensor(kDownStack).decode(0, 4));
  CHECK(widened.tensor("blk.0.ffn_up_exps.weight").format->name == "Q4_0");
  CHECK(down_type(copy.quantize({.type = "Q4_0"})) == "Q4_0");
  check_contains(copy.said, "so Q4_0 has to round the weights");
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
