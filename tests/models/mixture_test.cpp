// Mixtures of experts, from a checkpoint to a calibrated file.
#include <numeric>

#include "backends/cpu/backend.h"
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/experts.h"
#include "models/context.h"
#include "models/random_model.h"
#include "pipeline/calibrate/imatrix_watcher.h"
#include "pipeline/quantize/write.h"
#include "tests/cli/command.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("mixture");

constexpr int64_t kWidth = 256;

// Of 8 experts, the last has the first's scores, and so loses every tie for the one place.
ModelData small_mixture(int64_t used = 1) {
  const ModelData source = random_model({.architecture = &architecture_named("qwen3moe"),
                                         .context = 256,
                                         .width = kWidth,
                                         .layers = 1,
                                         .feed_forward = 256,
                                         .heads = 2,
                                         .kv_heads = 1,
                                         .head_size = 32,
                                         .experts = 8,
                                         .experts_used = used},
                                        300);
  ModelData model;
  model.metadata = source.metadata;
  for (const Tensor& tensor : source.tensors()) {
    std::vector<float> weights = tensor.decode(0, tensor.rows());
    if (tensor.name == "blk.0.ffn_gate_inp.weight")
      std::copy_n(weights.begin(), kWidth, weights.end() - kWidth);
    model.add(tensor_in_memory(tensor.name, tensor.shape, weights));
  }
  return model;
}

TEST_CASE("an expert's importance comes from its own tokens, and together they are the router's") {
  Imatrix imatrix;
  const ModelData model = small_mixture(3);
  Context(build_model_graph(model, 1, imatrix_watcher(imatrix, false)), *cpu::make_backend({}),
          {32, 32, 70})
      .evaluate(some_tokens(), 0, 70);
  const Imatrix::Entry& up = imatrix.entries.at("blk.0.ffn_up_exps.weight");
  CHECK(std::accumulate(up.counts.begin(), up.counts.end(), 0.0) == 3 * 70);
  CHECK(imatrix.entries.at("blk.0.ffn_down_exps.weight").counts == up.counts);
  for (int64_t j = 0; j < kWidth; ++j) {
    double total = 0;
    for (int64_t expert = 0; expert < 8; ++expert) total += up.sums[expert * kWidth + j];
    CHECK(total == doctest::Approx(3 * imatrix.entries.at("blk.0.ffn_gate_inp.weight").sums[j]));
  }
}

TEST_CASE("an expert that the legacy form filled in weighs nothing in a merge") {
  const Folder folder;
  const std::string up = "blk.0.ffn_up_exps.weight";
  const auto with_experts = [&](const Imatrix::Entry& entry) {
    return Imatrix{{{"blk.0.ffn_gate_inp.weight", {{1, 1}, {1024}}}, {up, entry}}, {}};
  };
  write_imatrix(with_experts({{2048, 1024, 0, 0}, {1024, 0}}), folder / "file",
                ImatrixForm::kLegacy);
  Imatrix merged = read_imatrix(folder / "file");
  CHECK(coverage_report(merged.coverage())[0] == "coverage: 1 of 2 experts saw tokens");
  merged.merge(with_experts({{0, 0, 6, 8}, {0, 2}}));
  CHECK(merged.entries.at(up).means() == std::vector<float>{2, 1, 3, 4});
}

TEST_CASE("llama.cpp's imatrix of a mixture is ours") {
  const Workspace work;
  output_of({"imatrix", "-m", data_path("checkpoints/qwen3-moe"), "-f", work.text, "-c", "64",
             "--chunks", "2", "--output-format", "gguf", "-o", work.out});
  const Imatrix ours = read_imatrix(work.out);
  const Imatrix theirs = read_imatrix(data_path("qwen3-moe.imatrix.gguf"));
  REQUIRE(theirs.entries.size() == ours.entries.size());
  for (const auto& [name, entry] : theirs.entries) {
    CHECK(ours.entries.at(name).counts == entry.counts);
    // Both round keys and values to fp16.
    CHECK(relative_difference(ours.entries.at(name).means(), entry.means()) < 1e-3);
  }
}

TEST_CASE("importances of zero draw a warning") {
  const Workspace work;
  write_imatrix({{{"blk.0.attn_q.weight", {std::vector<double>(256), {512}}},
                  {"blk.0.attn_k.weight", {std::vector<double>(256), {0}}}},
                 {}},
                work / "zeros", ImatrixForm::kGguf);
  const Outcome outcome = run_tileq(
      {"quantize", "--dry-run", "--imatrix", work / "zeros", work.model, work.out, "IQ4_K"});
  check_contains(outcome.log, "the importance is 0 over whole groups of blk.0.attn_q.weight");
  check_contains(outcome.log, "blk.0.attn_k.weight saw no token");
}

TEST_CASE("calibration helps the experts that it sees, and leaves one that it does not as it was") {
  const Folder folder;
  const ModelData source = small_mixture();
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  Calibration calibration{{64, {}}, *backend};
  for (int32_t i = 0; i < 64 * 64; ++i) calibration.text.tokens.push_back(i * i / 7 % 40);
  // The route is then that of the source.
  Recipe recipe{preset_named("F32")};
  recipe.rules = parse_rules("exps=IQ3_K");
  Coverage coverage;
  const auto quantized = [&](const char* name, const Calibration* used, int threads) {
    Quantization quantization(source, recipe, {.effort = 0});
    Output output{quantization, folder / name};
    write_quantized(source, {&output, 1},
                    {.threads = threads,
                     .calibration = used,
                     .on_calibrated = [&](const Coverage& seen) { coverage = seen; }});
    return read_gguf(folder / name);
  };
  const ModelData plain = quantized("plain", nullptr, 2);
  const ModelData calibrated = quantized("one", &calibration, 1);
  quantized("three", &calibration, 3);
  CHECK((read_file(folder / "one") == read_file(folder / "three")));
  CHECK(coverage.at("blk.0.ffn_down_exps.weight")[7] == 0);

  for (const char* name : {"blk.0.ffn_gate_exps.weight", "blk.0.ffn_down_exps.weight"}) {
    CHECK((calibrated.tensor(name).read(7 * kWidth, kWidth) ==
           plain.tensor(name).read(7 * kWidth, kWidth)));
  }
  std::vector<int32_t> tokens(40);
  std::iota(tokens.rbegin(), tokens.rend(), 0);
  const auto error = [&](const ModelData& model) {
    return relative_difference(logits_of(model, *backend, tokens, 40, 40),
                               logits_of(source, *backend, tokens, 40, 40));
  };
  CHECK(error(calibrated) < 0.8 * error(plain));
}

TEST_CASE("the commands follow a recipe for experts, meet a budget, and report coverage") {
  const Workspace work;
  write_gguf(small_mixture(), work.model);
  const std::string imatrix = work / "imatrix.dat";
  const std::string warning =
      "in blk.0, 1 of 8 experts saw no token, so their columns count equally: 7";
  std::string text;
  for (int i = 0; i < 400; ++i) text += static_cast<char>('!' + i * 7 % 59);
  write_file(work.text, text);
  const Outcome collected =
      run_tileq({"imatrix", "-m", work.model, "-f", work.text, "-c", "64", "-o", imatrix});
  check_contains(collected.log, "coverage: 7 of 8 experts");
  check_contains(collected.log, warning);

  const Outcome quantized =
      run_tileq({"quantize", "--imatrix", imatrix, "--custom-q",
                 "ffn_(gate|up)_exps=iq4_k,ffn_down_exps=iq5_k,attn_[qkv]=iq6_k", work.model,
                 work.out, "Q8_0"});
  check_contains(quantized.log, warning);
  const ModelData result = read_gguf(work.out);
  for (const auto& [name, type] : {std::pair{"blk.0.ffn_gate_exps", "IQ4_K"},
                                   {"blk.0.ffn_down_exps", "IQ5_K"},
                                   {"blk.0.attn_q", "IQ6_K"},
                                   {"blk.0.ffn_gate_inp", "F32"},
                                   {"output", "Q8_0"}}) {
    CHECK(std::string(result.tensor(concat(name, ".weight")).format->name) == type);
  }
  std::vector<std::string> scoring = {"perplexity", "-m", work.out, "-f", work.text, "-c", "64"};
  const std::string repacked = output_of(scoring);
  scoring.emplace_back("--no-repack");
  CHECK(output_of(scoring) == repacked);

  output_of({"quantize", "--imatrix", imatrix, "--target-bpw", "5", "--effort", "0", work.model,
             work.out, "IQ4_K"});
  const ModelData budgeted = read_gguf(work.out);
  CHECK(8 * budgeted.bytes() <= 5 * budgeted.weights());
  CHECK(8 * budgeted.bytes() > 4 * budgeted.weights());
}

TEST_CASE("a checkpoint whose experts disagree with its config is refused") {
  const Folder folder;
  for (const auto& [from, to, cause] :
       {std::tuple{R"("num_local_experts": 6)", R"("num_local_experts": 7)", "expert 6 is missing"},
        {R"("num_local_experts": 6)", R"("num_experts": 5)", "only 5 experts"},
        {R"("num_experts_per_tok": 3)", R"("num_experts_per_tok": 7)", "expert_used_count"},
        {R"("moe_intermediate_size": 20)", R"("moe_intermediate_size": 21)", "32 x 21 x 6"},
        {R"("norm_topk_prob": true)", R"("norm_topk_prob": false)", "norm_topk_prob"},
        {R"("mlp_only_layers": [])", R"("mlp_only_layers": [0])", "mlp_only_layers"}}) {
    const fs::path path = folder.copy_checkpoint("qwen3-moe");
    edit_file(path / "config.json", from, to);
    check_refused(cause, [&] { open_model(path, Need::kWeights); });
  }
}

TEST_CASE("fused experts are checked before they are cut up") {
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  for (const auto& [key, experts, bytes] :
       {std::tuple{name, 4096, 8192}, {name, 2, 0}, {std::string(99, '0') + name, 2, 8}}) {
    std::map<std::string, StoredTensor> stored = {
        {key, {"F16", {experts, 2, 1}, nullptr, 0, bytes}}};
    check_refused(name, [&] { split_fused_experts(stored, 2); });
  }
}

TEST_CASE("imported experts keep their type if they share it, whatever their column orders") {
  for (const int variant : {0, 1, 2}) {
    const bool differs = variant == 2;
    const Tensor plain = gaussian_matrix(format_named("GPTQ4_G32"), 3, 64, 1);
    const std::array parts = {
        plain, variant == 1 ? with_act_order(plain)
                            : gaussian_matrix(format_named(differs ? "GPTQ8_G32" : "GPTQ4_G32"), 3,
                                              64, 1, 2)};
    std::map<Place, Tensor> tensors;
    for (int i = 0; i < 2; ++i) {
      const Place place{.layer = 0, .module = {"", "ffn_up_exps"}, .expert = i};
      (tensors[place] = parts[i]).name = place.name();
    }
    std::vector<std::string> warnings;
    stack_experts(tensors, 2, warnings);
    const Tensor& stack = tensors.begin()->second;
    CHECK(stack.format->is_grouped() != differs);
    CHECK(warnings.empty() != differs);
    std::vector<float> across = parts[0].decode(2, 1);
    std::ranges::copy(parts[1].decode(0, 2), std::back_inserter(across));
    CHECK(stack.decode(2, 3) == across);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
