// Files that hold what tileq does not understand, or that are not what their names say.
#include <nlohmann/json.hpp>

#include "ggml/gguf.h"
#include "quants/foreign.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("strangers");

Tensor foreign_tensor(const std::string& name, uint32_t id, std::vector<int64_t> shape,
                      size_t bytes) {
  std::vector<uint8_t> stored(bytes);
  for (size_t i = 0; i < bytes; ++i) stored[i] = static_cast<uint8_t>(255 - i % 7);
  return tensor_in_memory(name, *find_foreign_format(id), std::move(shape), stored);
}

TEST_CASE("a model of another architecture is quantized, and what is not understood is kept") {
  const Workspace work;
  ModelData model;
  model.metadata.set("general.architecture", Value::text("unheard-of"));
  model.metadata.set("unheard-of.attention.head_count", Value::array(std::vector<int32_t>{4, 8}));
  for (const char* name : {"blk.0.mixer.weight", "blk.0.time_mix_w1.weight", "blk.0.ssm_a"}) {
    model.add(tensor_in_memory(name, {256, 2, 3}, gaussian(1536, 1)));
  }
  model.add(foreign_tensor("blk.0.routes.weight", 26, {256, 2}, 2048));
  model.add(foreign_tensor("blk.0.ffn_up_exps.weight", 134, {64, 2, 2}, 60));
  model.add(foreign_tensor("blk.0.ffn_down_exps.weight", 135, {512, 3}, 396));
  for (const char* name : {"v.patch_embd.weight", "v.sam.neck.0.weight"}) {
    model.add(tensor_in_memory(name, {256, 2}, gaussian(512, 2)));
  }
  write_gguf(model, work.model);

  const auto tensors =
      nlohmann::json::parse(output_of({"inspect", "--json", work.model}))["tensors"];
  CHECK(tensors[3]["type"] == "I32");
  CHECK(tensors[5]["type"] == "IQ2_BN");
  check_contains(run_tileq({"quantize", "--allow-requantize", work.model, work.out, "IQ4_K"}).log,
                 "blk.0.ffn_up_exps.weight is IQ1_BN, which tileq cannot decode, so it cannot "
                 "follow TYPE. The rule "
                 "--custom-q '\\bffn_up_exps\\b=copy'");
  check_contains(run_tileq({"dump", work.model, "blk.0.routes.weight", work.out}).log, "is I32");
  CHECK_FALSE(fs::exists(work.out));

  output_of({"quantize", "--custom-q", "_exps=copy", work.model, work.out, "IQ4_K"});
  const ModelData result = read_gguf(work.out);
  for (const auto& [key, value] : model.metadata.entries())
    CHECK(*result.metadata.find(key) == value);
  CHECK(result.tensors()[0].format->name == "IQ4_K");
  for (size_t i = 1; i < model.tensors().size(); ++i) {
    const Tensor& tensor = model.tensors()[i];
    CHECK(result.tensors()[i].read(0, tensor.rows()) == tensor.read(0, tensor.rows()));
  }
  const std::string verified = output_of({"verify", work.out});
  check_contains(verified, "8 match");
  check_contains(verified, "but for the values of 3");
}

TEST_CASE("a model with a type that cannot be decoded is not run") {
  const Workspace work;
  const ModelData source = small_llama();
  ModelData model;
  model.metadata = source.metadata;
  for (const Tensor& tensor : source.tensors()) {
    model.add(tensor.name == "blk.1.ffn_up.weight"
                  ? foreign_tensor(tensor.name, 135, tensor.shape,
                                   tensor.weights() / 4 + 4 * tensor.rows())
                  : tensor);
  }
  write_gguf(model, work.model);
  const Outcome outcome = run_tileq({"generate", "-m", work.model, "-p", "a"});
  CHECK(outcome.status == 1);
  check_contains(outcome.log, "blk.1.ffn_up.weight is IQ2_BN");
}

TEST_CASE("Phi-3's gate and up matrices keep their type if a rule copies them") {
  const Workspace work;
  ModelData model;
  model.metadata.set("general.architecture", Value::text("phi3"));
  for (const char* name : {"blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"}) {
    model.add(foreign_tensor(name, 135, {256, 2}, 136));
  }
  write_gguf(model, work.model);
  output_of({"quantize", "--custom-q", "ffn_=copy", work.model, work.out, "Q8_0"});
  CHECK(read_gguf(work.out).tensor("blk.0.ffn_up.weight").bytes() == 272);
}

TEST_CASE("a file of keys alone is copied, but meets no target") {
  const Workspace work;
  write_gguf({}, work.model);
  output_of({"quantize", work.model, work.out, "Q4_0"});
  check_contains(run_tileq({"quantize", "--target-size", "1MB", work.model, work.out, "Q4_0"}).log,
                 "no tensors");
}

TEST_CASE("no foreign type is one of ours") {
  for (const Format& format : all_formats()) CHECK(find_foreign_format(format.gguf_id) == nullptr);
}

TEST_CASE("what a failed download left is called what it is, in place of any file") {
  const Workspace work;
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {pointer, ": it is a Git LFS pointer"},
      {"\xEF\xBB\xBF\r\n<!DOCTYPE html>\n<title>404</title>", ": it is an HTML page"},
      {"Entry not found", ": it is a server's message, not the file itself: Entry not found"},
      {R"({"error":"Invalid credentials"})", ": it is a server's message"}};
  const fs::path folder = work.copy_checkpoint("llama");
  for (const auto& [bytes, cause] : cases) {
    write_file(work / "x", bytes);
    for (const std::vector<std::string>& command : std::vector<std::vector<std::string>>{
             {"inspect", work / "x"},
             {"quantize", "--imatrix", work / "x", work.model, work.out, "Q4_0"},
             {"quantize", "--tensor-type-file", work / "x", work.model, work.out, "Q4_0"},
             {"perplexity", "-m", work.model, "--kl-divergence", "--kl-divergence-base",
              work / "x"}}) {
      check_contains(run_tileq(command).log, "/x" + cause);
    }
    for (const std::string name : {"config.json", "model.safetensors", "tokenizer.json"}) {
      const std::string good = read_file(folder / name);
      write_file(folder / name, bytes);
      check_contains(run_tileq({"convert", folder, work.out}).log, name + cause);
      write_file(folder / name, good);
    }
    write_file(folder / "chat_template.jinja", bytes);
    check_contains(run_tileq({"convert", folder, work.out}).log, ".jinja" + cause);
    fs::remove(folder / "chat_template.jinja");
  }
  write_file(work.text, pointer);
  check_contains(run_tileq({"tokenize", "-m", work.model, "-f", work.text}).log, "Git LFS pointer");
  fs::remove(folder / "model.safetensors");
  fs::create_symlink("../blobs/1f", folder / "model.safetensors");
  check_contains(run_tileq({"inspect", folder}).log, "a link to ../blobs/1f, which is missing");
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
