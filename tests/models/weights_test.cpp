// Which of a checkpoint's tensors count, and how its files must hold them.
#include <bit>

#include "backends/cpu/backend.h"
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/engines.h"
#include "models/model_graph.h"
#include "tests/models/edited_weights.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("checkpoint");

struct Copy {
  explicit Copy(const std::string& fixture)
      : name(fixture), path(folder.copy_checkpoint(fixture)) {}

  void edit_weights(const std::function<void(EditedWeights&)>& change) const {
    EditedWeights weights(path / "model.safetensors");
    change(weights);
    weights.save(path / "model.safetensors");
  }
  void edit_index(const std::function<void(Json&)>& change) const {
    edit_json(path / "model.safetensors.index.json",
              [&](Json& index) { change(index["weight_map"]); });
  }
  ModelData open() const { return open_model(path, Need::kWholeFile); }

  // Returns the warnings.
  std::vector<std::string> check_unchanged() const {
    const ModelData model = open();
    const ModelData original = open_model(data_path("checkpoints") / name, Need::kWholeFile);
    CHECK(model.tensors().size() == original.tensors().size());
    for (const Tensor& tensor : original.tensors()) {
      CHECK(model.tensor(tensor.name).read(0, tensor.rows()) == tensor.read(0, tensor.rows()));
    }
    return model.warnings;
  }

  Folder folder;
  std::string name;
  fs::path path;
};

TEST_CASE("tied embeddings are one matrix, whether they are stored under either name or both") {
  for (const auto& [name, table] :
       {std::pair<std::string, std::string>{"llama", "model.embed_tokens.weight"},
        {"gpt2", "transformer.wte.weight"}}) {
    const Copy copy(name);
    const std::string embeddings = table;
    CHECK(copy.open().find("output.weight") == nullptr);
    copy.edit_weights([&](EditedWeights& weights) {
      weights.header["lm_head.weight"] = Json(weights.header[embeddings]);
    });
    CHECK(copy.check_unchanged().empty());
    copy.edit_weights([&](EditedWeights& weights) { weights.header.erase(embeddings); });
    CHECK(copy.check_unchanged().empty());
    edit_json(copy.path / "config.json", [](Json& json) { json["tie_word_embeddings"] = false; });
    check_refused("no tensor token_embd.weight", [&] { copy.open(); });
  }
}

TEST_CASE(
    "a GPT-2 file with a second output matrix, as older versions wrote, gives the same logits") {
  const Copy copy("gpt2");
  ModelData doubled = copy.open();
  Tensor output = doubled.tensor("token_embd.weight");
  output.name = "output.weight";
  doubled.add(output);
  write_gguf(doubled, copy.folder / "a.gguf");
  const ModelData opened = open_model(copy.folder / "a.gguf", Need::kTokenizer);
  CHECK(opened.warnings.empty());
  const auto backend = cpu::make_backend({});
  CHECK(logits_of(opened, *backend, some_tokens(), 2, 64) ==
        logits_of(copy.open(), *backend, some_tokens(), 2, 64));
}

TEST_CASE("tensors that the model does not have are left out, with a warning") {
  for (const std::string name :
       {"v_head.summary.weight", "score.weight", "lm_head.bias", "model.norm.bias",
        "model.layers.0.self_attn.q_norm.weight", "model.layers.0.self_attn.qkv_proj.weight",
        "model.layers.0.self_attn.q_proj.bias", "model.layers.0.mlp.experts.0.up_proj.weight",
        "model.layers.2.input_layernorm.weight"}) {
    const Copy copy("llama");
    copy.edit_weights([&](EditedWeights& weights) { weights.add(name, "I64", 1, "12345678"); });
    check_contains(copy.check_unchanged().at(0), name + ": left out");
  }
}

TEST_CASE("a bias that the config calls for and the checkpoint lacks is zero, with a warning") {
  const Copy copy("qwen2");
  copy.edit_weights(
      [](EditedWeights& weights) { weights.header.erase("model.layers.1.self_attn.k_proj.bias"); });
  const ModelData model = copy.open();
  CHECK(model.tensor("blk.1.attn_k.bias").decode(0, 1) == std::vector<float>(16));
  check_contains(model.warnings.at(0), "blk.1.attn_k.bias: config.json calls for a bias");
}

TEST_CASE("a bias of zeros never keeps llama.cpp from loading a model") {
  for (const std::string name : {"qwen3", "qwen3-moe"}) {
    const Copy copy(name);
    edit_json(copy.path / "config.json", [](Json& json) { json["attention_bias"] = true; });
    const auto warns_of_llama_cpp = [](const std::vector<std::string>& warnings) {
      return std::ranges::any_of(warnings, [](const std::string& warning) {
        return warning.find("llama.cpp cannot load") != std::string::npos;
      });
    };
    const auto store_bias = [&](char byte) {
      copy.edit_weights([&](EditedWeights& weights) {
        weights.add("model.layers.0.self_attn.o_proj.bias", "F32", 32, std::string(128, byte));
      });
    };
    CHECK(!warns_of_llama_cpp(copy.check_unchanged()));
    store_bias(0);
    CHECK(!warns_of_llama_cpp(copy.check_unchanged()));
    CHECK(runs_in(Engine::kLlamaCpp, copy.open()));
    store_bias(0x3C);
    CHECK(warns_of_llama_cpp(copy.open().warnings));
    CHECK(!runs_in(Engine::kLlamaCpp, copy.open()));
  }
}

TEST_CASE("F64 tensors become F32") {
  // One has interleaved rows, and the other transposed matrices.
  for (const std::string name : {"llama", "gpt2"}) {
    const Copy copy(name);
    const ModelData original = open_model(data_path("checkpoints") / name, Need::kWeights);
    copy.edit_weights([](EditedWeights& weights) {
      for (Json& entry : weights.header) {
        const auto [begin, end] = entry["data_offsets"].get<std::pair<size_t, size_t>>();
        const Format& format = format_named(entry["dtype"].get<std::string>());
        const std::string bytes = weights.data.substr(begin, end - begin);
        const Tensor stored{"",
                            &format,
                            {std::ssize(bytes) / format.block_bytes},
                            [&](int64_t /*first*/, int64_t /*count*/, uint8_t* out) {
                              std::ranges::copy(bytes, out);
                            }};
        const size_t start = weights.data.size();
        for (const double value : stored.decode(0, 1)) {
          const auto wide = std::bit_cast<std::array<char, sizeof value>>(value);
          weights.data.append(wide.data(), wide.size());
        }
        entry["dtype"] = "F64";
        entry["data_offsets"] = {start, weights.data.size()};
      }
    });
    const ModelData model = copy.open();
    for (const Tensor& tensor : original.tensors()) {
      const Tensor& narrowed = model.tensor(tensor.name);
      CHECK(narrowed.format->name == "F32");
      CHECK(narrowed.decode(0, tensor.rows()) == tensor.decode(0, tensor.rows()));
    }
  }
}

TEST_CASE("shards and their index may lie in a subfolder") {
  const Copy copy("llama-3");
  fs::create_directory(copy.path / "parts");
  copy.edit_index([&](Json& shards) {
    for (Json& shard : shards) {
      const auto name = shard.get<std::string>();
      if (fs::exists(copy.path / name)) fs::rename(copy.path / name, copy.path / "parts" / name);
      shard = "parts/" + name;
    }
  });
  CHECK(copy.check_unchanged().empty());
  const std::string index = "parts/model.safetensors.index.json";
  fs::rename(copy.path / "model.safetensors.index.json", copy.path / index);
  const auto name_weights = [&](const std::string& name) {
    edit_json(copy.path / "config.json", [&](Json& json) { json["transformers_weights"] = name; });
  };
  name_weights(index);
  CHECK(copy.check_unchanged().empty());
  for (const fs::path& outside : {copy.path / index, fs::path("parts/../../model.safetensors")}) {
    name_weights(outside);
    check_refused("outside the model's folder", [&] { copy.open(); });
  }
}

TEST_CASE("a mixture with experts in no layer is its dense model") {
  const Copy copy("qwen3");
  edit_json(copy.path / "config.json", [](Json& json) {
    json.update({{"model_type", "qwen3_moe"}, {"mlp_only_layers", {0, 1}}});
  });
  CHECK(copy.check_unchanged().empty());
  CHECK(copy.open().metadata.text("general.architecture") == "qwen3");
}

TEST_CASE("the config may name the file of weights") {
  const Copy copy("llama");
  fs::rename(copy.path / "model.safetensors", copy.path / "mine.safetensors");
  fs::copy_file(data_path("checkpoints/qwen3/model.safetensors"), copy.path / "model.safetensors");
  edit_json(copy.path / "config.json",
            [](Json& json) { json["transformers_weights"] = "mine.safetensors"; });
  CHECK(copy.check_unchanged().empty());
}

TEST_CASE("tensors must cover a file's data exactly") {
  const std::string norm = "model.norm.weight";
  const std::vector<std::pair<std::function<void(EditedWeights&)>, std::string>> cases = {
      {[](EditedWeights& file) { file.data.insert(9000, file.data.substr(4904, 4096)); },
       "4096 bytes longer than its tensors"},
      {[](EditedWeights& file) { file.data += '\0'; }, "1 bytes longer than its tensors"},
      {[&](EditedWeights& file) {
         file.header[norm]["data_offsets"] = {2, 66};
       },
       " overlap"},
      {[&](EditedWeights& file) { file.header["twin"] = Json(file.header[norm]); }, " overlap"},
      {[](EditedWeights& file) { file.header.erase("model.layers.0.input_layernorm.weight"); },
       "the 64 bytes before tensor"},
  };
  for (const auto& each : cases) {
    const Copy copy("llama");
    EditedWeights weights(copy.path / "model.safetensors");
    each.first(weights);
    weights.save_verbatim(copy.path / "model.safetensors");
    check_refused(each.second, [&] { copy.open(); });
  }
}

TEST_CASE("an index may list a tied head that no shard holds, but no tensor of a layer") {
  const Copy copy("llama");
  fs::rename(copy.path / "model.safetensors", copy.path / "shard");
  Json index;
  const EditedWeights weights(copy.path / "shard");
  for (const auto& entry : weights.header.items()) index["weight_map"][entry.key()] = "shard";
  index["weight_map"]["lm_head.weight"] = "shard";
  write_file(copy.path / "model.safetensors.index.json", index.dump());
  CHECK(copy.check_unchanged().empty());
  copy.edit_index([](Json& shards) { shards["model.layers.0.mlp.up_proj.bias"] = "shard"; });
  check_refused("up_proj.bias is missing, though the index lists it", [&] { copy.open(); });
}

TEST_CASE(
    "a tensor that is not where the index says draws a warning, and one in two shards is refused") {
  const Copy copy("llama-3");
  const std::string name = "model.norm.weight";
  const std::string first = "model-00001-of-00002.safetensors";
  copy.edit_index([&](Json& shards) { shards[name] = first; });
  check_contains(copy.check_unchanged().at(0), name + ": not where the index says");
  copy.edit_index([&](Json& shards) { shards.erase(name); });
  check_contains(copy.check_unchanged().at(0), name + ": not where the index says");
  fs::copy_file(copy.path / first, copy.path / "again");
  copy.edit_index([&](Json& shards) { shards[name] = "again"; });
  check_refused("another shard has it too", [&] { copy.open(); });
}

TEST_CASE("a model that is not causal converts, and is refused only when it is run") {
  const Copy copy("qwen3");
  edit_json(copy.path / "config.json", [](Json& json) { json["is_causal"] = false; });
  const ModelData model = copy.open();
  CHECK(!model.metadata.flag("qwen3.attention.causal"));
  check_refused("is_causal", [&] { build_model_graph(model); });
}

TEST_CASE("experts in groups, and weights saved for rotated activations, are refused") {
  const Copy copy("qwen3-moe");
  ModelData model = copy.open();
  model.metadata.set("qwen3moe.expert_group_count", Value::u32(2));
  check_refused("expert_group_count", [&] { build_model_graph(model); });
  write_file(copy.path / "hadamard_packing.json", "{}");
  check_refused("cannot rotate activations", [&] { copy.open(); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
