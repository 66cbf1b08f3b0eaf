#include <cmath>

#include "ggml/gguf.h"
#include "tests/cli/command.h"
#include "tools/checkpoint/checkpoint.h"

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

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
