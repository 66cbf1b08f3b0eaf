
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/config.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("checkpoint");

TEST_CASE("any rows of a transposed or reordered tensor can be read on their own") {
  for (const std::string& name : kCheckpoints) {
    const ModelData model = open_model(data_path("checkpoints") / name, Need::kWeights);
    for (const Tensor& tensor : model.tensors()) {
      std::vector<uint8_t> pieces;
      for (int64_t first = 0; first < tensor.rows(); first += 5) {
        const auto piece = tensor.read(first, std::min<int64_t>(5, tensor.rows() - first));
        pieces.insert(pieces.end(), piece.begin(), piece.end());
      }
      CHECK(pieces == tensor.read(0, tensor.rows()));
    }
  }
}

TEST_CASE("matrices keep their type, and vectors become F32") {
  const ModelData model = open_model(data_path("checkpoints/qwen2"), Need::kWholeFile);
  CHECK(model.tensor("blk.1.attn_q.weight").format->name == "BF16");
  CHECK(model.tensor("blk.1.attn_q.bias").format->name == "F32");
  CHECK(model.metadata.texts("tokenizer.ggml.tokens", 1000).back() == "[PAD383]");
}

TEST_CASE("an output matrix of its own is kept, even if the config says that it is tied") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("qwen2");
  edit_file(path / "config.json", R"("tie_word_embeddings": false)",
            R"("tie_word_embeddings": true)");
  CHECK(open_model(path, Need::kWeights).find("output.weight") != nullptr);
}

TEST_CASE("the older spelling of the RoPE settings means the same") {
  Json json = read_json(data_path("checkpoints/llama-3/config.json"));
  const Config expected = parse_config(json);
  json["rope_scaling"] = json["rope_parameters"];
  json["rope_theta"] = json["rope_parameters"]["rope_theta"];
  json["rope_scaling"].erase("rope_theta");
  json.erase("rope_parameters");
  CHECK(parse_config(json).shape.rope.base == 500);
  CHECK(parse_config(json).rope_divisors == expected.rope_divisors);
}

TEST_CASE("the RoPE base counts under rope_scaling too") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("qwen3-moe");
  edit_file(path / "config.json", R"("rope_parameters")",
            R"("rope_scaling": {"rope_type": "default", "rope_theta": 123456}, "unused")");
  CHECK(open_model(path, Need::kWeights).metadata.positive_real("qwen3moe.rope.freq_base") ==
        123456);
}

TEST_CASE("a cache snapshot of symbolic links opens, under the model's name") {
  const Folder folder;
  const fs::path snapshot = folder / "models--someone--tiny/snapshots/0123";
  fs::create_directories(snapshot);
  for (const auto& file : fs::directory_iterator(data_path("checkpoints/llama-3"))) {
    fs::create_symlink(file, snapshot / file.path().filename());
  }
  CHECK(open_model(snapshot, Need::kWholeFile).metadata.text("general.name") == "tiny");
  fs::create_directory(folder / "models--someone--tiny/refs");
  write_file(folder / "models--someone--tiny/refs/main", "0123\n");
  CHECK(open_model(folder / "models--someone--tiny", Need::kWeights).files[0].parent_path() ==
        snapshot);
}

TEST_CASE("a link to a missing file is not taken for an optional file that is absent") {
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "tokenizer.model",
                           "chat_template.jinja", "quantize_config.json"}) {
    const Folder folder;
    const fs::path path = folder.copy_checkpoint("phi3");
    fs::remove(path / name);
    fs::create_symlink("../blobs/1f", path / name);
    check_refused("cannot read " + (path / name).string(),
                  [&] { open_model(path, Need::kWholeFile); });
  }
}

TEST_CASE("a chat template with CRLF is the same template, and a config in UTF-16 is named") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  write_file(path / "chat_template.jinja", "\xEF\xBB\xBF{{ a }}\r\nb");
  CHECK(open_model(path, Need::kWholeFile).metadata.text("tokenizer.chat_template") ==
        "{{ a }}\nb");
  write_file(path / "config.json", "\xFF\xFE{");
  check_refused("config.json: it is UTF-16", [&] { open_model(path, Need::kWeights); });
}

TEST_CASE("a chat template in Latin-1 stops only the writing of a file") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  write_file(path / "chat_template.jinja", "caf\xE9");
  CHECK(open_model(path, Need::kTokenizer).warnings.empty());
  check_refused("chat_template.jinja", [&] { open_model(path, Need::kWholeFile); });
}

TEST_CASE("checkpoints that are broken or unsupported are refused, naming the cause") {
  const std::vector<std::array<std::string, 5>> cases = {
      {"llama", "config.json", R"("llama")", R"("bert")", "the architecture 'bert' is unknown"},
      {"llama", "config.json", "{", "{{", "config.json: parse error"},
      {"llama", "config.json", R"("silu")", R"("relu")", "'hidden_act' is relu"},
      {"llama", "config.json", R"("default")", R"("axial")", "'axial'"},
      {"llama", "config.json", R"("hidden_size": 32)", R"("hidden_size": "32")",
       "'hidden_size' must be an integer"},
      {"llama", "config.json", R"("num_attention_heads": 4)", R"("num_attention_heads": 0)",
       "'num_attention_heads' is 0"},
      {"llama", "config.json", R"("intermediate_size": 48)", R"("intermediate_size": 64)",
       "ffn_up.weight is 32 x 48"},
      {"llama", "config.json", R"("tie_word_embeddings": true)", R"("tie_word_embeddings": false)",
       "lm_head.weight is missing"},
      {"llama", "config.json", "{", R"({"quantization_config": {"quant_method": "hqq"},)",
       "'quant_method' is 'hqq'"},
      {"llama", "model.safetensors", R"("BF16")", R"("I16" )", "its type is I16"},
      {"llama", "model.safetensors", "[384,32]", "[384,33]", "its shape needs"},
      {"llama", "model.safetensors", "mlp.up_proj", "mlp.xx_proj",
       "no tensor blk.0.ffn_up.weight; its config has no place for model.layers.0.mlp.xx_proj"},
      {"llama", "tokenizer.json", R"("type":"BPE")", R"("type":"Unigram")", "not byte-level BPE"},
      {"llama", "tokenizer.json", R"("normalizer":null)", R"("normalizer":{"type":"Lowercase"})",
       "Lowercase"},
      {"llama-3", "tokenizer.json", "{1,3}", "{1,4}", "pre-tokenizer is unknown"},
      {"llama-3", "model.safetensors.index.json", R"(: "model-00001)", R"(: "model-00009)",
       "model-00009"},
      {"llama-3", "model.safetensors.index.json", R"(: "model-00001)", R"(: "../model-00001)",
       "outside the model's folder"},
      {"qwen2", "tokenizer_config.json", "{", R"({"add_prefix_space": true,)", "add_prefix_space"},
      {"gpt2", "tokenizer.json", R"("dropout":null)", R"("dropout":0.1)", "'dropout'"},
      {"gpt2", "tokenizer.json", R"("merges":[)", R"("merges":[["no","such"],)",
       "the merge 'no such'"},
      {"gpt2", "tokenizer.json", R"("!":0)", R"("!":1)", "both have the id 1"},
      {"gpt2", "tokenizer.json", "<think>", std::string(1025, 'x'), "above the limit of 1024"},
      {"mistral", "tokenizer.json", "<0x0A>", "<0x0G>", "no token <0x0A>"},
      {"phi3-long", "tokenizer.model", "<0x0A>", "<0x0\xFF>", "not valid UTF-8"},
      {"llama-3", "tokenizer.json", R"("ids":[)", R"("ids":[1,)", "several tokens at one end"},
      {"llama-3", "tokenizer.json", R"("ids":[)", R"("ids":[999],"old":[)", "adds the id 999"},
      {"qwen2", "config.json", R"("rope_theta": 10000.0)", R"("rope_theta": Infinity)",
       "'rope_theta' must be a finite number"},
      {"llama-3", "config.json", "{", R"({"partial_rotary_factor": 0.5,)",
       "'partial_rotary_factor' must be 1"},
      {"llama", "config.json", "{", R"({"per_layer_config": {"1": {"head_dim": 4}},)",
       "'per_layer_config'"},
      {"llama-3", "tokenizer.json", "TemplateProcessing", "BertProcessing", "post-processor"},
      {"gpt2", "config.json", "gelu_new", "gelu", "'activation_function' is gelu"},
      {"gemma3", "config.json", "gelu_pytorch_tanh", "gelu", "'hidden_activation' is gelu"},
      {"gemma3", "config.json", R"("attn_logit_softcapping": null)",
       R"("attn_logit_softcapping": 50)", "'attn_logit_softcapping'"},
      {"gemma3", "config.json", R"("use_bidirectional_attention": false)",
       R"("use_bidirectional_attention": true)", "'use_bidirectional_attention' is true"},
      {"gemma3", "config.json", R"("default")", R"("dynamic")", "dynamic for sliding_attention"},
      {"gemma3", "config.json", R"("rope_parameters": {)", R"("rope_parameters": {"factor": 2,)",
       "'rope_parameters' must hold only"},
      {"gemma3-vision", "config.json", R"("head_dim")",
       R"("final_logit_softcapping": 30, "head_dim")", "'text_config': 'final_logit_softcapping'"},
  };
  const Folder folder;
  for (const auto& [name, file, from, to, cause] : cases) {
    const fs::path path = folder.copy_checkpoint(name);
    edit_file(path / file, from, to);
    check_refused(cause, [&] { open_model(path, Need::kWholeFile); });
  }
}

TEST_CASE("weights that are cut short or absent are refused") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  const auto open = [&] { open_model(path, Need::kWeights); };
  for (const uintmax_t size :
       {fs::file_size(path / "model.safetensors") - 1, uintmax_t{100}, uintmax_t{3}}) {
    fs::resize_file(path / "model.safetensors", size);
    check_refused("cut short", open);
  }
  write_file(path / "model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  check_refused("Git LFS pointer", open);
  fs::remove(path / "model.safetensors");
  check_refused("neither model.safetensors", open);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
