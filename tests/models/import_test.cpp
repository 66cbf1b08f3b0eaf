// The checkpoints in data/quantized were saved by the real producers.
#include <map>
#include <numeric>

#include <fmt/format.h>
#include <xxhash.h>

#include "backends/cpu/backend.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "models/architecture.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/experts.h"
#include "models/checkpoint/json_file.h"
#include "models/model_graph.h"
#include "models/text/text.h"
#include "quants/encode.h"
#include "tests/backends/subject.h"
#include "tests/models/edited_weights.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

// With the type of each one's down projection.
const std::map<std::string, std::string> kVariants = {
    {"gptq-4", "GPTQ4_G32"},
    {"gptq-4-act-order", "GPTQ4_G64_Z"},
    {"gptq-4-v2", "GPTQ4_G16_Z"},
    {"gptq-8", "GPTQ8_ROW_Z"},
    {"gptq-3", "GPTQ3_G32_Z"},
    {"gptq-2", "GPTQ2_G32_Z"},
    {"gptq-overrides", "GPTQ8_G64_Z"},
    {"gptq-uneven-halves", "GPTQ4_G32"},
    {"auto-round", "GPTQ4_G32"},
    {"awq", "GPTQ4_G32_Z"},
    {"pack-quantized-4", "GPTQ4_G32_Z_BF16"},
    {"pack-quantized-8", "GPTQ8_ROW_BF16"},
    {"nf4", "NF4_G64"},
    {"nf4-nested", "NF4_G64"},
    {"nf4-fused", "NF4_G64"},
    {"nf4-crossing", "NF4_G1"},
    {"fp4", "FP4_G16"},
};

fs::path variant_path(const std::string& name) { return data_path("quantized") / name; }

// In the order of the producer's rows.
std::vector<float> module_weights(const ModelData& model, const std::string& module) {
  static const std::map<std::string, std::string> kNames = {
      {"self_attn.q_proj", "attn_q"},      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},      {"self_attn.qkv_proj", "attn_qkv"},
      {"self_attn.o_proj", "attn_output"}, {"mlp.gate_proj", "ffn_gate"},
      {"mlp.up_proj", "ffn_up"},           {"mlp.gate_up_proj", "ffn_up"},
      {"mlp.down_proj", "ffn_down"},       {"attn.c_attn", "attn_qkv"},
      {"attn.c_proj", "attn_output"},      {"mlp.c_fc", "ffn_up"},
      {"mlp.c_proj", "ffn_down"}};
  const std::string name = kNames.at(module.substr(module.find(".0.") + 3));
  const Tensor& tensor = model.tensor("blk.0." + name + ".weight");
  const Hyperparameters shape = Hyperparameters::read(model.metadata);
  const bool paired = shape.architecture->name == "llama" && (name == "attn_q" || name == "attn_k");
  const int64_t half = shape.head_size / 2;
  std::vector<float> weights;
  for (int64_t r = 0; r < tensor.rows(); ++r) {
    const int64_t within = r % shape.head_size;
    const auto row = tensor.decode(paired ? r - within + within % half * 2 + within / half : r, 1);
    weights.insert(weights.end(), row.begin(), row.end());
  }
  return weights;
}

void check_weights(const ModelData& model, const std::string& variant) {
  const Json matrices = read_json(variant_path(variant) / "expected.json")["matrices"];
  REQUIRE(matrices.size() >= 4);
  for (const auto& entry : matrices.items()) {
    CAPTURE(entry.key());
    std::vector<float> weights = module_weights(model, entry.key());
    const Element type = format_named(entry.value()["type"].get<std::string>()).element;
    for (float& weight : weights) weight = rounded_to(type, weight);
    CHECK(fmt::format("{:016x}", XXH3_64bits(weights.data(), weights.size() * sizeof(float))) ==
          entry.value()["xxh3"].get<std::string>());
  }
}

// A copy of a variant, to be changed.
class QuantizedCopy : public EditedWeights {
 public:
  explicit QuantizedCopy(const std::string& variant)
      : EditedWeights(variant_path(variant) / "model.safetensors") {
    fs::copy(variant_path(variant), path);
    config = read_json(path / "config.json");
    fs::remove(path / "quantize_config.json");
  }

  Json& settings() { return config["quantization_config"]; }

  ModelData open(const std::string& file_name = "model.safetensors") const {
    fs::remove(path / "model.safetensors");
    save(path / file_name);
    write_file(path / "config.json", config.dump());
    return open_model(path, Need::kWeights);
  }

  Folder folder;
  fs::path path = folder / "copy";
  Json config;
};

const std::string kDown = "model.layers.0.mlp.down_proj.";

TEST_SUITE_BEGIN("import");

TEST_CASE("weights equal the producer's bit for bit, from the folder and from its GGUF file") {
  for (const auto& variant : kVariants) {
    CAPTURE(variant.first);
    const ModelData model = open_model(variant_path(variant.first), Need::kWeights);
    CHECK(model.tensor("blk.0.ffn_down.weight").format->name == variant.second);
    const bool crosses_rows = variant.first == "nf4-crossing" || variant.first == "fp4";
    CHECK(model.warnings.empty() != crosses_rows);
    check_weights(model, variant.first);
    const Folder folder;
    write_gguf(model, folder / "file", 2);
    const ModelData saved = read_gguf(folder / "file");
    check_weights(saved, variant.first);
    CHECK(verify_tensors(saved).matched == std::ssize(model.tensors()));
  }
}

TEST_CASE("matrices with one input and one column order share a gather") {
  const ModelData model = open_model(variant_path("gptq-4-act-order"), Need::kWeights);
  const auto is_gather = [](const Node& node) {
    return std::holds_alternative<op::Gather>(node.op);
  };
  // The other matrices have one group, which needs no order.
  CHECK(std::ranges::count_if(build_model_graph(model).nodes(), is_gather) == 1);
  const ModelData narrow = open_model(variant_path("gptq-3"), Need::kWeights);
  CHECK(std::ranges::count_if(build_model_graph(narrow).nodes(), is_gather) == 4);
}

TEST_CASE("AutoGPTQ's habits change nothing: its file names, and biases of zero") {
  QuantizedCopy copy("gptq-4");
  copy.add(kDown + "bias", "F16", 64, std::string(128, 0));
  write_file(copy.path / "quantize_config.json",
             R"({"bits": 4, "group_size": 32, "is_marlin_format": false})");
  copy.config.erase("quantization_config");
  const ModelData model = copy.open("gptq_model-4bit-32g.safetensors");
  check_weights(model, "gptq-4");
  CHECK(model.find("blk.0.ffn_down.bias") == nullptr);
  copy.bytes(kDown + "bias")[9] = 0x3C;
  const auto backend = cpu::make_backend({});
  const std::array<int32_t, 2> tokens = {1, 2};
  CHECK(logits_of(copy.open(), *backend, tokens, 1, 2) != logits_of(model, *backend, tokens, 1, 2));
}

// Both experts are the dense model's feed-forward, so the logits are that model's.
TEST_CASE("a GPTQ mixture of experts, with a float router and one matrix left unquantized") {
  QuantizedCopy copy("gptq-4-act-order");
  const ModelData dense = copy.open();
  const Json header = copy.header;
  const std::string layer = "model.layers.0.mlp.";
  for (const auto& entry : header.items()) {
    if (!entry.key().starts_with(layer)) continue;
    copy.header.erase(entry.key());
    const std::string rest = entry.key().substr(layer.size());
    copy.header[concat(layer, "experts.0.", rest)] = entry.value();
    if (!rest.starts_with("up_proj"))
      copy.header[concat(layer, "experts.1.", rest)] = entry.value();
  }
  const auto add_floats = [&](const std::string& name, int64_t rows,
                              std::span<const float> values) {
    copy.add(name, "F32", rows,
             {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    copy.header[name]["shape"].push_back(std::ssize(values) / rows);
  };
  const Tensor& up = dense.tensor("blk.0.ffn_up.weight");
  add_floats(layer + "experts.1.up_proj.weight", up.rows(), up.decode(0, up.rows()));
  add_floats(layer + "gate.weight", 2, gaussian(2 * up.columns(), 1));
  copy.config.update(
      {{"model_type", "mixtral"}, {"num_local_experts", 2}, {"num_experts_per_tok", 1}});

  const ModelData mixture = copy.open();
  CHECK(mixture.tensor("blk.0.ffn_down_exps.weight").format->name == "GPTQ4_G64_Z");
  CHECK(mixture.tensor("blk.0.ffn_up_exps.weight").format->name == "F32");
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const std::array<int32_t, 8> tokens = {1, 2, 3, 4, 5, 6, 7, 8};
  CHECK(relative_difference(logits_of(mixture, *backend, tokens, 8, 8),
                            logits_of(dense, *backend, tokens, 8, 8)) < 1e-5);
}

// The second expert is the first with its hidden values in reverse, so its down projection has
// another column order, and the logits are still the dense model's.
TEST_CASE("GPTQ experts with column orders of their own stay quantized, through a GGUF file too") {
  const ModelData dense = open_model(variant_path("gptq-4-act-order"), Need::kWeights);
  std::map<Place, Tensor> parts;
  int64_t order = 0;
  for (const char* name : {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}) {
    const Tensor& first = dense.tensor(replace_all(concat("blk.0.", name, ".weight"), "_exps", ""));
    Tensor second = first;
    for (int32_t& column : second.column_order) column = 159 - column;
    if (first.rows() == 160) second = with_rows(first, 160, [](int64_t row) { return 159 - row; });
    Place place{.layer = 0, .module = {"", name}, .order = order++};
    for (place.expert = 0; place.expert < 2; ++place.expert)
      (parts[place] = place.expert == 0 ? first : second).name = place.name();
  }
  ModelData mixture;
  stack_experts(parts, 2, mixture.warnings);
  mixture.metadata = dense.metadata;
  mixture.metadata.set("llama.expert_count", Value::u32(2));
  mixture.metadata.set("llama.expert_used_count", Value::u32(2));
  mixture.add(tensor_in_memory("blk.0.ffn_gate_inp.weight", {64, 2}, gaussian(128, 1, 0.1F)));
  for (const auto& entry : parts) mixture.add(entry.second);
  for (const Tensor& tensor : dense.tensors()) {
    if (tensor.rows() == 1 || !tensor.name.starts_with("blk.0.ffn_")) mixture.add(tensor);
  }
  const Folder folder;
  write_gguf(mixture, folder / "file");
  const ModelData saved = read_gguf(folder / "file");
  Tensor down = saved.tensor("blk.0.ffn_down_exps.weight");
  CHECK(down.format->name == "GPTQ4_G64_Z");
  CHECK(down.column_orders() == 2);
  CHECK(verify_tensors(saved).matched == std::ssize(saved.tensors()));
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const std::array<int32_t, 8> tokens = {1, 2, 3, 4, 5, 6, 7, 8};
  CHECK(relative_difference(logits_of(saved, *backend, tokens, 8, 8),
                            logits_of(dense, *backend, tokens, 8, 8)) < 1e-5);

  down.column_order[161] = down.column_order[160];
  check_refused("does not name each of its 160 columns once", [&] { check_shape(down); });
}

TEST_CASE("running an NF4 model changes nothing that is saved afterwards") {
  const Folder folder;
  write_gguf(open_model(variant_path("nf4"), Need::kWeights), folder / "before");
  const ModelData model = read_gguf(folder / "before");
  logits_of(model, *cpu::make_backend({}), std::array{1, 2}, 1, 2);
  write_gguf(model, folder / "after");
  CHECK((read_file(folder / "after") == read_file(folder / "before")));
}

TEST_CASE("without g_idx, the group size comes from the config or one of its overrides") {
  QuantizedCopy copy("gptq-overrides");
  copy.header.erase(kDown + "g_idx");
  check_weights(copy.open(), "gptq-overrides");
  copy.settings().erase("dynamic");
  check_refused("2 groups for 128 columns, which no group_size", [&] { copy.open(); });
}

TEST_CASE("zero points that may be wrong draw a warning") {
  QuantizedCopy unknown_maker("gptq-4-act-order");
  unknown_maker.settings()["meta"]["quantizer"] = {"optimum:1.23.3", "auto_gptq:0.7.1"};
  check_contains(unknown_maker.open().warnings.at(0), "down_proj: some zero points are 0");

  QuantizedCopy mislabelled("gptq-4");
  std::fill_n(mislabelled.bytes(kDown + "qzeros"), 4 * 64 / 2, '\x88');
  const ModelData model = mislabelled.open();
  check_contains(model.warnings.at(0), "symmetric 'gptq_v2'");
  check_weights(model, "gptq-4");
}

TEST_CASE("a wrong label is noticed in either direction, and despite overrides") {
  QuantizedCopy copy("gptq-4");
  copy.settings()["format"] = "gptq_v2";
  copy.settings()["dynamic"] = {{"-:lm_head", Json::object()}};
  const ModelData model = copy.open();
  check_contains(model.warnings.at(0), "symmetric 'gptq' checkpoint");
  check_weights(model, "gptq-4");
}

TEST_CASE("other spellings of the settings give the same weights") {
  for (const auto& label : {std::pair{"packing_format", "auto_round:auto_gptq"},
                            {"backend", "auto_round:gptq:exllamav2"}}) {
    QuantizedCopy rounded("auto-round");
    rounded.header.erase(kDown + "g_idx");
    rounded.settings() = {{"quant_method", "auto-round"}, {"group_size", 32}, label};
    CHECK(rounded.open().warnings.empty());
    check_weights(rounded.open(), "auto-round");
  }

  QuantizedCopy awq("awq");
  awq.config.erase("quantization_config");
  write_file(awq.path / "quant_config.json",
             R"({"zero_point": true, "q_group_size": 32, "w_bit": 4, "version": "GEMM"})");
  check_weights(awq.open(), "awq");

  QuantizedCopy packed("pack-quantized-8");
  packed.config["compression_config"] = packed.settings();
  packed.config.erase("quantization_config");
  packed.add(kDown + "weight_zero_point", "I8", 64, std::string(64, 0));
  packed.header[kDown + "weight_zero_point"]["shape"] = {64, 1};
  check_weights(packed.open(), "pack-quantized-8");
}

TEST_CASE("a layout that we do not read is refused, naming its key and what to do") {
  struct Case {
    const char* variant;
    const char* key;
    Json value;
    const char* cause;
  };
  for (const Case& each : std::vector<Case>{
           {"gptq-4", "format", "marlin",
            "'format' is 'marlin': the weights are serialized for Marlin"},
           {"gptq-4", "is_marlin_format", true, "use the GPTQ checkpoint"},
           {"gptq-4", "quant_method", "Marlin", "serialized for Marlin"},
           {"gptq-4", "format", "bitblas", "'format' is 'bitblas', a layout"},
           {"gptq-4", "format", "gptq_p", "use a 'gptq' checkpoint"},
           {"gptq-4", "rotation", "hadamard", "'rotation' is set"},
           {"auto-round", "rotation_config", {{"type", "hadamard"}}, "'rotation_config' is set"},
           {"auto-round", "act_bits", 4, "'act_bits' is set"},
           {"pack-quantized-4", "kv_cache_scheme", {{"num_bits", 8}}, "'kv_cache_scheme' is set"},
           {"awq", "version", "GEMV", "'version' is 'gemv'"},
           {"awq", "quant_method", "gptq", "in another layout than it says"},
           {"pack-quantized-4", "format", "float-quantized", "use a 'pack-quantized' checkpoint"},
           {"nf4", "load_in_8bit", true,
            "'load_in_8bit' is true: the weights are bitsandbytes' LLM.int8"}}) {
    QuantizedCopy copy(each.variant);
    copy.settings()[each.key] = each.value;
    check_refused(each.cause, [&] { copy.open(); });
  }
}

TEST_CASE("MLX's weights, and compressed-tensors' other scales, are refused by those names") {
  QuantizedCopy mlx("gptq-4");
  mlx.config["quantization"] = mlx.settings() = {{"group_size", 64}, {"bits", 4}};
  check_refused("'quantization' is set: the weights are in MLX's format", [&] { mlx.open(); });
  mlx.config.erase("quantization");
  mlx.add("model.embed_tokens.biases", "F16", 1, "xx");
  check_refused("embed_tokens.biases: the weights are in MLX's format", [&] { mlx.open(); });

  QuantizedCopy packed("pack-quantized-8");
  packed.add(kDown + "weight_scale", "F16", 1, "xx");
  check_refused("weight_scale: the weights are compressed-tensors with per-tensor scales",
                [&] { packed.open(); });
  packed.settings()["config_groups"].front()["weights"]["strategy"] = "block";
  check_refused("'strategy' is 'block': the weights are compressed-tensors with per-block",
                [&] { packed.open(); });
}

TEST_CASE("an unknown part of a quantized module is not taken for a leftover") {
  QuantizedCopy copy("gptq-4");
  copy.add(kDown + "input_scale", "F16", 1, "xx");
  check_refused("input_scale: it is a part of a quantized module", [&] { copy.open(); });
}

TEST_CASE("an inconsistent checkpoint is refused, naming the tensor") {
  const auto check = [](const char* variant, const std::string& cause,
                        const std::function<void(QuantizedCopy&)>& change) {
    QuantizedCopy copy(variant);
    change(copy);
    check_refused(cause,
                  [&] { cpu::make_backend({})->compile(build_model_graph(copy.open()), {}); });
  };
  for (const int32_t group : {-1, 4}) {
    check("gptq-4",
          concat("g_idx: it puts column 0 in group ", group, ", but the groups are 0 to 3"),
          [&](QuantizedCopy& copy) { store_as(copy.bytes(kDown + "g_idx"), group); });
  }
  check("gptq-4", "g_idx: group 1 has 33 columns",
        [](QuantizedCopy& copy) { store_as(copy.bytes(kDown + "g_idx"), 1); });
  for (const auto& missing : {std::pair{"gptq-4", "qzeros"},
                              {"gptq-4", "qweight"},
                              {"gptq-3", "g_idx"},
                              {"pack-quantized-4", "weight_zero_point"},
                              {"pack-quantized-4", "weight_packed"}}) {
    check(missing.first, concat(kDown, missing.second, " is missing"),
          [&](QuantizedCopy& copy) { copy.header.erase(kDown + missing.second); });
  }
  check("fp4", "down_proj.weight.quant_state is missing", [](QuantizedCopy& copy) {
    copy.header.erase(kDown + "weight.quant_state.bitsandbytes__fp4");
  });
  check("gptq-4", "down_proj.scales: it has 512 bytes",
        [](QuantizedCopy& copy) { copy.header[kDown + "scales"]["shape"][0] = 400; });
  check("gptq-4", "down_proj.qweight: its shape is [64, 16]", [](QuantizedCopy& copy) {
    copy.header[kDown + "qweight"]["shape"] = {64, 16};
  });
  check("gptq-4", "down_proj.scales: its type is I16",
        [](QuantizedCopy& copy) { copy.header[kDown + "scales"]["dtype"] = "I16"; });
  check("gptq-4", "no quantization_config says how",
        [](QuantizedCopy& copy) { copy.settings() = nullptr; });
  check("gptq-4", "down_proj.SCB: the weights are",
        [](QuantizedCopy& copy) { copy.add(kDown + "SCB", "U8", 1, "x"); });
  check("gptq-4", "down_proj.B: the weights are",
        [](QuantizedCopy& copy) { copy.add(kDown + "B", "U8", 1, "x"); });
  check("fp4", "absmax: bitsandbytes rounded and transposed it", [](QuantizedCopy& copy) {
    copy.header[kDown + "weight.absmax"]["shape"] = {2, 80};
  });
  check("fp4", "quant_map: level 1 is 0.25",
        [](QuantizedCopy& copy) { store_as(copy.bytes(kDown + "weight.quant_map") + 4, 0.25F); });
  check("fp4", "bitsandbytes__fp4: parse error", [](QuantizedCopy& copy) {
    *copy.bytes(kDown + "weight.quant_state.bitsandbytes__fp4") = '!';
  });
}

TEST_CASE("changing any size in a checkpoint's header ends in a refusal, never a wild read") {
  for (const char* variant : {"gptq-3", "awq", "pack-quantized-4", "nf4-nested"}) {
    QuantizedCopy copy(variant);
    const Json header = copy.header;
    for (const auto& entry : header.items()) {
      if (!entry.key().starts_with(kDown)) continue;
      CAPTURE(entry.key());
      // Half as long, and honestly so.
      Json& changed = copy.header[entry.key()];
      const auto first = changed["data_offsets"][0].get<int64_t>();
      const auto length = changed["shape"][0].get<int64_t>();
      const int64_t stride = (changed["data_offsets"][1].get<int64_t>() - first) / length;
      changed["shape"][0] = length / 2;
      changed["data_offsets"][1] = first + length / 2 * stride;
      check_refused("tensor ", [&] { copy.open(); });
      copy.header = header;
    }
  }
}

TEST_SUITE_END();

// The model in fp32, with Gaussian noise of that share of their RMS on its quantized matrices.
ModelData with_noise(const ModelData& model, float share, uint32_t seed) {
  ModelData noisy;
  noisy.metadata = model.metadata;
  for (const Tensor& tensor : model.tensors()) {
    std::vector<float> weights = tensor.decode(0, tensor.rows());
    if (tensor.format->is_coded()) {
      const float squares =
          std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.F);
      const float rms = std::sqrt(squares / static_cast<float>(weights.size()));
      std::ranges::transform(weights, gaussian(tensor.weights(), ++seed, share * rms),
                             weights.begin(), std::plus());
    }
    noisy.add(tensor_in_memory(tensor.name, tensor.shape, weights));
  }
  return noisy;
}

// These run on every instruction set and device.
TEST_SUITE_BEGIN("ops");

TEST_CASE("imported checkpoints give transformers' logits") {
  for (const auto& variant : kVariants) {
    CAPTURE(variant.first);
    const Json expected = read_json(variant_path(variant.first) / "expected.json");
    const auto logits = logits_of(open_model(variant_path(variant.first), Need::kWeights),
                                  subject({.precision = Precision::kExact}),
                                  expected["tokens"].get<std::vector<int32_t>>(), 1, 64);
    // transformers was given weights rounded to 16 bits, and we keep them whole.
    const bool coarse = expected["matrices"].front()["type"] == "BF16";
    CHECK(relative_difference(logits, expected["logits"].get<std::vector<float>>()) <
          (coarse             ? 0.016
           : subject_device() ? 0.003
                              : 0.002));
  }
}

TEST_CASE("8-bit GPTQ has the same weights past 128 tokens") {
  const ModelData model = open_model(variant_path("gptq-8"), Need::kWeights);
  const Tensor& matrix = model.tensor("blk.0.ffn_down.weight");
  Graph graph;
  graph.matmul({&matrix}, graph.input(matrix.columns()));
  const auto program = subject().compile(graph, {200, 1, 200});
  for (const int64_t tokens : {128, 129, 200})
    CHECK(relative_error(*program, matrix, tokens) < 0.008);
}

// Each tiny model magnifies errors by a factor of its own, so the bound is measured. A kernel's
// rounding is one draw of noise, as large as its limit at most.
TEST_CASE("fast precision moves their logits no more than 1.4% of noise in the weights does") {
  const auto exact = cpu::make_backend({.precision = Precision::kExact});
  for (const auto& variant : kVariants) {
    CAPTURE(variant.first);
    const auto tokens = read_json(variant_path(variant.first) / "expected.json")["tokens"]
                            .get<std::vector<int32_t>>();
    const auto logits = [&](const ModelData& model, const Backend& backend, int64_t batch) {
      return logits_of(model, backend, tokens, std::ssize(tokens), batch);
    };
    const ModelData model = open_model(variant_path(variant.first), Need::kWeights);
    const std::vector<float> expected = logits(model, *exact, 64);
    constexpr int kDraws = 16;
    double mean = 0;
    double mean_square = 0;
    for (uint32_t draw = 0; draw < kDraws; ++draw) {
      const ModelData noisy = with_noise(model, 0.014F, draw * 100);
      const double error = relative_difference(logits(noisy, *exact, 64), expected);
      mean += error / kDraws;
      mean_square += error * error / kDraws;
    }
    const double bound = mean + 3 * std::sqrt(mean_square - mean * mean);
    for (const int64_t batch : {1, 64}) {
      CHECK(relative_difference(logits(model, subject({}), batch), expected) < bound);
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
