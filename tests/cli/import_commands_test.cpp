#include <cmath>

#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("commands");

TEST_CASE("a GPTQ folder runs as it is, converts without loss, and requantizes on request") {
  const Workspace work;
  const std::string folder = work / "gptq";
  fs::copy(data_path("quantized/gptq-4-act-order"), folder);
  fs::copy(data_path("checkpoints/llama/tokenizer.json"), folder);
  const auto perplexity = [&](const std::string& model) {
    return number_after(
        output_of({"perplexity", "-m", model, "-f", work.text, "-c", "64", "--precision", "exact"}),
        "PPL = ");
  };
  const auto dump = [&](const std::string& model) {
    output_of({"dump", model, "blk.0.ffn_down.weight", work / "dump"});
    return read_file(work / "dump");
  };
  output_of({"convert", folder, work.model});
  check_contains(output_of({"inspect", work.model}), "GPTQ4_G64_Z, act-order");
  CHECK(perplexity(work.model) == perplexity(folder));
  for (const char* type : {"COPY", "F32"}) {
    output_of({"quantize", work.model, work.out, type});
    CHECK(dump(work.out) == dump(folder));
  }

  check_contains(run_tileq({"quantize", work.model, work.out, "Q8_0"}).log, "--allow-requantize");
  output_of({"quantize", "--allow-requantize", work.model, work.out, "Q8_0"});
  CHECK(output_of({"inspect", work.out}).find("GPTQ") == std::string::npos);
  CHECK(std::fabs(perplexity(work.out) / perplexity(folder) - 1) < 0.005);

  const Outcome as_target = run_tileq({"quantize", work.out, work / "other", "NF4"});
  CHECK(as_target.status == 2);
  check_contains(as_target.log, "imports NF4_G64 weights, but does not make them");
}

TEST_CASE("Phi-3's gate and up matrices are fused once requantizing gives them one type") {
  const Workspace work;
  write_gguf(open_model(data_path("quantized/gptq-uneven-halves"), Need::kWeights), work.model, 1);
  output_of({"quantize", "--allow-requantize", work.model, work.out, "F32"});
  const ModelData before = read_gguf(work.model);
  const ModelData after = read_gguf(work.out);
  CHECK(after.find("blk.0.ffn_gate.weight") == nullptr);
  const Tensor& both = after.tensor("blk.0.ffn_up.weight");
  CHECK(both.decode(0, 64) == before.tensor("blk.0.ffn_gate.weight").decode(0, 64));
  CHECK(both.decode(64, 64) == before.tensor("blk.0.ffn_up.weight").decode(0, 64));
}

TEST_CASE("quantize and verify both name a tensor that a file lacks") {
  const Workspace work;
  CHECK(run_tileq({"verify", work.model}).log.empty());
  const ModelData whole = small_llama();
  for (const auto& [dropped, named] : {std::pair{"blk.1.", "blk.1.attn_norm.weight"},
                                       {"blk.0.ffn_gate", "blk.0.ffn_gate.weight"},
                                       {"output_norm", "output_norm.weight"}}) {
    ModelData lacking;
    lacking.metadata = whole.metadata;
    for (const Tensor& tensor : whole.tensors()) {
      if (!tensor.name.starts_with(dropped)) lacking.add(tensor);
    }
    write_gguf(lacking, work.model);
    for (const Outcome& outcome : {run_tileq({"verify", work.model}),
                                   run_tileq({"quantize", work.model, work.out, "Q8_0"})}) {
      CHECK(outcome.status == 0);
      check_contains(
          outcome.log,
          concat("warning: tileq cannot run this file: the model has no tensor ", named));
    }
  }
}

TEST_CASE("generate stops at any of several EOS ids") {
  const Workspace work;
  const fs::path path = work.copy_checkpoint("llama");
  const auto tokens_generated = [&](const std::string& model) {
    return run_tileq({"generate", "-m", model, "-p", "The", "-n", "5", "--temp", "0"}).log;
  };
  check_contains(tokens_generated(path), "\n5 tokens in");
  std::string ids = "0";
  for (int id = 1; id < 384; ++id) ids += concat(',', id);
  write_file(path / "generation_config.json", R"({"eos_token_id": [)" + ids + "]}");
  output_of({"convert", path, work.model});
  check_contains(tokens_generated(path), "\n0 tokens in");
  check_contains(tokens_generated(work.model), "\n0 tokens in");
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
