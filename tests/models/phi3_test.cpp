// Sliding windows, LongRoPE and fused matrices, from config.json to the logits.
#include "backends/cpu/backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/config.h"
#include "models/model_graph.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("checkpoint");

Json config_of(const std::string& name) {
  return read_json(data_path("checkpoints") / name / "config.json");
}

// Lists each half of gate_up_proj as a tensor of its own.
void part_gates(const fs::path& path) {
  const std::string file = read_file(path);
  ByteReader reader(file);
  const Json fused = Json::parse(reader.text());
  Json header = fused;
  for (const auto& entry : fused.items()) {
    const size_t at = entry.key().find("gate_up_proj");
    if (at == std::string::npos) continue;
    header.erase(entry.key());
    Json half = entry.value();
    half["shape"][0] = half["shape"][0].get<int64_t>() / 2;
    const auto [begin, end] = half["data_offsets"].get<std::pair<int64_t, int64_t>>();
    half["data_offsets"] = {begin, (begin + end) / 2};
    header[entry.key().substr(0, at) + "gate_proj.weight"] = half;
    half["data_offsets"] = {(begin + end) / 2, end};
    header[entry.key().substr(0, at) + "up_proj.weight"] = half;
  }
  std::string parted;
  append_text(parted, header.dump());
  write_file(path, parted + file.substr(reader.position()));
}

TEST_CASE("LongRoPE's short factors serve the original context, and the long ones one token more") {
  const fs::path path = data_path("checkpoints/phi3-long");
  const Json expected = read_json(path / "expected.json");
  const auto tokens = expected["tokens"].get<std::vector<int32_t>>();
  REQUIRE(expected["prefixes"].size() == 2);
  for (const Json& prefix : expected["prefixes"]) {
    const auto logits = logits_of(open_model(path, Need::kWeights), *cpu::make_backend({}),
                                  std::span(tokens).first(prefix["length"].get<size_t>()), 1, 16);
    CHECK(relative_difference(logits, prefix["logits"].get<std::vector<float>>()) < 1e-3);
  }
}

TEST_CASE("separate gate and up matrices give the same logits, and are fused for GGUF") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("phi3");
  part_gates(path / "model.safetensors");
  const ModelData fused = open_model(data_path("checkpoints/phi3"), Need::kWholeFile);
  const ModelData parted = open_model(path, Need::kWeights);
  CHECK(parted.find("blk.0.ffn_gate.weight") != nullptr);
  const auto backend = cpu::make_backend({});
  CHECK(logits_of(parted, *backend, some_tokens(), 4, 64) ==
        logits_of(fused, *backend, some_tokens(), 4, 64));

  const ModelData whole = open_model(path, Need::kWholeFile);
  CHECK(whole.tensors().size() == fused.tensors().size());
  for (const auto& [first, count] : {std::pair(0, 96), {3, 10}, {47, 2}, {48, 48}, {90, 3}}) {
    CHECK(whole.tensor("blk.1.ffn_up.weight").read(first, count) ==
          fused.tensor("blk.1.ffn_up.weight").read(first, count));
  }
}

TEST_CASE("the spelling of Phi-3's published configs means the same") {
  Json json = config_of("phi3-long");
  const Config expected = parse_config(json);
  const Json parameters = json["rope_parameters"];
  json.erase("rope_parameters");
  json["partial_rotary_factor"] = parameters["partial_rotary_factor"];
  for (const char* type : {"longrope", "su"}) {
    json["rope_scaling"] = {{"type", type},
                            {"short_factor", parameters["short_factor"]},
                            {"long_factor", parameters["long_factor"]}};
    const Config config = parse_config(json);
    CHECK(config.rope_divisors == expected.rope_divisors);
    CHECK(config.shape.rope.magnitude == expected.shape.rope.magnitude);
    CHECK(config.shape.rope.original_context == 64);
  }
  json["rope_scaling"]["attention_factor"] = 1.5;
  CHECK(parse_config(json).shape.rope.magnitude == 1.5);
}

TEST_CASE("Mistral's window is none if null, and 4096 if absent") {
  Json json = config_of("mistral");
  json["sliding_window"] = nullptr;
  CHECK(parse_config(json).shape.window == 0);
  json.erase("sliding_window");
  CHECK(parse_config(json).shape.window == 4096);
}

TEST_CASE("windows and LongRoPE settings that make no sense are refused") {
  const std::vector<std::tuple<std::string, Json, std::string>> cases = {
      {"/sliding_window", 0, "'sliding_window' is 0"},
      {"/rope_parameters/long_factor", {1, 2}, "'long_factor' has 2 values, but RoPE turns 3"},
      {"/rope_parameters/short_factor", nullptr, "'short_factor' is missing"},
      {"/rope_parameters/long_factor/1", 0, "rope_factors_long.weight holds 0"},
      {"/rope_parameters/partial_rotary_factor", 1.5, "'partial_rotary_factor' is 1.5"},
      {"/rope_parameters/partial_rotary_factor", 0.875, "RoPE turns 7 of a head's 8"},
      {"/rope_parameters/attention_factor", -1, "attn_factor: it is -1"},
  };
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("phi3-long");
  for (const auto& [place, value, cause] : cases) {
    Json json = config_of("phi3-long");
    json[Json::json_pointer(place)] = value;
    write_file(path / "config.json", json.dump());
    check_refused(cause, [&] { open_model(path, Need::kWeights); });
  }
  ModelData data = open_model(data_path("checkpoints/phi3-long"), Need::kWeights);
  data.metadata.erase("phi3.rope.scaling.original_context_length");
  check_refused("LongRoPE needs the key", [&] { build_model_graph(data); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
