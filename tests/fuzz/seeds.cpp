// Small, valid inputs, from tileq's own writers and the fixtures.
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/random_model.h"
#include "pipeline/calibrate/imatrix.h"
#include "pipeline/evaluate/logits_file.h"
#include "tests/fuzz/targets.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test::fuzz {
namespace {

std::string gguf_bytes(const ModelData& model) {
  const Folder folder;
  write_gguf(model, folder / "file");
  return read_file(folder / "file");
}

std::string split_gguf_bytes(const ModelData& model) {
  const Folder folder;
  GgufWriter writer(model, {0, 1});
  for (const size_t shard : {1, 0}) {
    OutputFile file(folder / concat(shard), writer.files()[shard].bytes, {});
    if (shard == 1) writer.write_tensor(file, 0, model.tensors()[0], 1);
    writer.write_header(file, shard);
    file.commit();
  }
  return concat(read_file(folder / "0"), kNextShard, read_file(folder / "1"));
}

Bundle files_in(const fs::path& folder, std::initializer_list<const char*> names) {
  Bundle files;
  for (const char* name : names) {
    if (fs::exists(folder / name)) files[name] = read_file(folder / name);
  }
  return files;
}

std::string checkpoint_seed(const std::string& fixture) {
  Bundle files = files_in(data_path(fixture), {"config.json", "quantize_config.json"});
  const std::string whole = read_file(data_path(fixture) / "model.safetensors");
  ByteReader reader(whole);
  files["fixture"] = fixture;
  const Json header = parse_json(files["header"] = reader.text());
  if (fixture.ends_with("qwen2")) {
    files["model.safetensors.index.json"] = R"({"weight_map": {"model.norm.weight": "shard"}})";
  }
  // Some tensors hold settings rather than weights.
  for (const auto& entry : header.items()) {
    const std::string& name = entry.key();
    if (name.find("down_proj") == std::string::npos ||
        (name.find("quant_state") == std::string::npos && !name.ends_with("g_idx") &&
         !name.ends_with("weight_shape"))) {
      continue;
    }
    const auto ends = entry.value().at("data_offsets").get<std::vector<size_t>>();
    files[concat('@', ends[0])] = whole.substr(reader.position() + ends[0], ends[1] - ends[0]);
  }
  return bundled(files);
}

// `type` is for the matrices that it fits.
std::string description(const ModelData& model, const char* type) {
  Json json = {{"tokens", {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}}, {"exact", false}};
  for (const auto& entry : model.metadata.entries()) {
    if (entry.first.starts_with("tokenizer.")) continue;
    std::visit([&](auto value) { json["keys"][entry.first] = value; }, entry.second.scalar());
  }
  for (const Tensor& tensor : model.tensors()) {
    const bool fits = tensor.rows() > 1 && format_named(type).fits(tensor.columns()) &&
                      tensor.name.find("embd") == std::string::npos;
    json["tensors"][tensor.name] = {{"type", fits ? type : "F16"}, {"shape", tensor.shape}};
  }
  return json.dump();
}

}  // namespace

std::vector<std::string> gguf_seeds() {
  std::vector<std::string> seeds;
  for (const char* type : {"F32", "BF16", "IQ4_KS", "Q4_K", "Q5_1", "GPTQ3_G48_Z", "NF4_G64"}) {
    ModelData model;
    model.metadata.set("general.architecture", Value::text("llama"));
    model.metadata.set("general.alignment", Value::u32(8));
    model.metadata.set("llama.block_count", Value::u32(8));
    model.metadata.set("llama.attention.head_count", Value::array(std::vector<int32_t>{4, 2}));
    model.metadata.set("nested",
                       Value::array(ValueType::kArray, {Value::array(std::vector<float>{1})}));
    const Format& format = format_named(type);
    Tensor tensor = gaussian_matrix(format, 2, format.fits(64) ? 64 : 256, 1);
    tensor.name = "blk.0.ffn_down.weight";
    model.add(format.is_grouped() ? with_act_order(tensor) : tensor);
    seeds.push_back(format.is_coded() ? gguf_bytes(model) : split_gguf_bytes(model));
  }
  for (const char* name : {"checkpoints/qwen2", "checkpoints/phi3"}) {
    ModelData keys;
    keys.metadata = open_model(data_path(name), Need::kTokenizer).metadata;
    seeds.push_back(gguf_bytes(keys));
  }
  return seeds;
}

std::vector<std::string> checkpoint_seeds() {
  std::vector<std::string> seeds;
  for (const char* kind : {"checkpoints", "quantized"}) {
    for (const auto& entry : fs::directory_iterator(data_path(kind))) {
      if (!fs::exists(entry.path() / "model.safetensors")) continue;
      seeds.push_back(checkpoint_seed(concat(kind, '/', entry.path().filename().string())));
    }
  }
  std::ranges::sort(seeds);
  return seeds;
}

std::vector<std::string> imatrix_seeds() {
  const Folder folder;
  const Imatrix imatrix{{{"blk.0.attn_q.weight", {{1, 2}, {512}}},
                         {"blk.0.ffn_up_exps.weight", {{4, 2, 0, 0, 1, 3}, {9, 0, 2}}}},
                        {"a text"},
                        2};
  std::vector<std::string> seeds;
  for (const ImatrixForm form : {ImatrixForm::kLegacy, ImatrixForm::kGguf}) {
    write_imatrix(imatrix, folder / "file", form);
    seeds.push_back(read_file(folder / "file"));
  }
  return seeds;
}

std::vector<std::string> logits_seeds() {
  const Folder folder;
  LogitsWriter writer(folder / "file", {4, {0, 1, 2, 1, 2, 2, 1, 0}}, 3, {});
  for (const int64_t record : {0, 1})
    writer.write(record, logits_record(std::array{0.0F, -1.0F, -30.0F}, 0.3133));
  writer.commit();
  return {read_file(folder / "file")};
}

std::vector<std::string> tokenizer_seeds() {
  std::vector<std::string> seeds;
  for (const char* name : {"llama", "llama-3", "qwen2", "gpt2", "mistral", "phi3", "phi3-long"}) {
    Bundle files = files_in(data_path("checkpoints") / name,
                            {"tokenizer.json", "tokenizer.model", "tokenizer_config.json"});
    files["text"] = "The ferry's 123  \n<|end|> é<think>🙂";
    seeds.push_back(bundled(files));
  }
  seeds.push_back(bundled(
      {{"vocab.json", R"({"a": 0, "b": 1, "ab": 2, "<s>": 3})"},
       {"merges.txt", "#version: 0.2\na b\n"},
       {"tokenizer_config.json", R"({"tokenizer_class": "Qwen2Tokenizer"})"},
       {"special_tokens_map.json", R"({"bos_token": {"content": "<s>", "lstrip": true}})"},
       {"chat_template.json", R"({"chat_template": [{"name": "rag", "template": "a"}]})"},
       {"generation_config.json", R"({"eos_token_id": [0, 1, 2], "top_k": 5, "top_p": NaN})"},
       {"README.md",
        "---\nlicense: &a mit\ntags: [*a]\nbase_model:\n- a/b-7b-v1\n- {name: c}\n---\n"},
       {"text", "ab <s>b"}}));
  return seeds;
}

std::vector<std::string> model_seeds() {
  std::vector<std::string> seeds;
  for (const std::string& name : kCheckpoints) {
    const ModelData model = open_model(data_path("checkpoints") / name, Need::kWeights);
    seeds.push_back(description(model, seeds.size() % 2 == 0 ? "Q4_0" : "GPTQ4_G16_Z"));
  }
  for (const int64_t experts : {0, 3}) {
    const ModelData model = random_model({.architecture = &architecture_named("llama"),
                                          .context = 16,
                                          .width = 256,
                                          .layers = 1,
                                          .feed_forward = 7,
                                          .heads = 2,
                                          .kv_heads = 1,
                                          .head_size = 4,
                                          .experts = experts,
                                          .experts_used = 2},
                                         258);
    seeds.push_back(description(model, "IQ4_K"));
  }
  return seeds;
}

}  // namespace tileq::test::fuzz
