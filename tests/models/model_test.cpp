#include <cmath>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels/kernels.h"
#include "ggml/gguf.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/context.h"
#include "models/model_graph.h"
#include "models/text/text.h"
#include "pipeline/quantize/quantize.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("model");

std::vector<float> cpu_logits(const ModelData& data, const cpu::Options& options,
                              std::span<const int32_t> tokens, int64_t outputs, int64_t batch) {
  return logits_of(data, *cpu::make_backend(options), tokens, outputs, batch);
}

TEST_CASE(
    "every architecture and RoPE variant gives transformers' logits, from a folder and from GGUF") {
  const Folder folder;
  for (const std::string& name : kCheckpoints) {
    CAPTURE(name);
    const fs::path path = data_path("checkpoints") / name;
    const Json expected = read_json(path / "expected.json");
    const auto tokens = expected["tokens"].get<std::vector<int32_t>>();
    const auto logits = cpu_logits(open_model(path, Need::kWeights), {}, tokens, 6, 512);
    // The keys and values are rounded to fp16, which is one part in 2048.
    CHECK(relative_difference(logits, expected["logits"].get<std::vector<float>>()) < 1e-3);

    write_gguf(open_model(path, Need::kWholeFile), folder / "model.gguf");
    for (const int64_t batch : {1, 37}) {
      CHECK(cpu_logits(read_gguf(folder / "model.gguf"), {}, tokens, 6, batch) == logits);
    }
  }
}

TEST_CASE(
    "a quantized model gives its decoded weights' logits in exact precision, and nearly in fast") {
  const ModelData source = small_llama();
  for (const char* type : {"IQ4_K", "IQ5_K", "IQ6_K", "Q4_0"}) {
    CAPTURE(std::string(type));
    const Quantization quantized(source, {preset_named(type)}, {.effort = 0});
    const Quantization decoded(quantized.result(), {preset_named("F32")}, {});
    const auto expected =
        cpu_logits(decoded.result(), {.precision = Precision::kExact}, some_tokens(), 8, 64);
    CHECK(cpu_logits(quantized.result(), {.precision = Precision::kExact}, some_tokens(), 8, 64) ==
          expected);
    // Each of the 15 matmuls adds an independent error of up to 1.2%.
    for (const int64_t batch : {1, 64}) {
      CHECK(relative_difference(cpu_logits(quantized.result(), {}, some_tokens(), 8, batch),
                                expected) < 0.012 * std::sqrt(15));
    }
  }
}

TEST_CASE("a BF16 model's prompts are rounded only by a CPU that has bf16 products") {
  const ModelData source = small_llama();
  const Quantization model(source, {preset_named("BF16")}, {});
  const double difference = relative_difference(
      cpu_logits(model.result(), {}, some_tokens(), 8, 64),
      cpu_logits(model.result(), {.precision = Precision::kExact}, some_tokens(), 8, 64));
  CHECK((difference > 0) == cpu::kernels_for(default_isa()).traits.has_bfloat_dots);
  CHECK(difference < 0.003 * std::sqrt(15));
}

TEST_CASE("logits are the same bits for any number of threads, run after run") {
  const Folder folder;
  const Quantization quantized(small_llama(), {preset_named("IQ4_K")}, {.effort = 0});
  write_gguf(quantized.result(), folder / "model.gguf");
  const ModelData data = read_gguf(folder / "model.gguf");
  const auto expected = cpu_logits(data, {.threads = 1}, some_tokens(), 5, 32);
  for (const int threads : {2, 3, 8, 64}) {
    CHECK(cpu_logits(data, {.threads = threads}, some_tokens(), 5, 32) == expected);
  }
  for (int run = 0; run < 20; ++run) {
    CHECK(cpu_logits(data, {.threads = 2 * default_threads()}, some_tokens(), 5, 32) == expected);
  }
}

ModelData with_qkv_fused(const ModelData& parted) {
  ModelData fused;
  fused.metadata = parted.metadata;
  for (const Tensor& tensor : parted.tensors()) {
    const auto is = [&](const char* module) {
      return tensor.name.find(module) != std::string::npos;
    };
    if (is("attn_q.")) {
      std::vector<float> values;
      for (const char* module : {"attn_q.", "attn_k.", "attn_v."}) {
        const Tensor& part = parted.tensor(replace_all(tensor.name, "attn_q.", module));
        std::ranges::copy(part.decode(0, part.rows()), std::back_inserter(values));
      }
      std::vector<int64_t> shape = tensor.shape;
      shape.back() = std::ssize(values) * shape.back() / tensor.weights();
      fused.add(tensor_in_memory(replace_all(tensor.name, "attn_q.", "attn_qkv."), shape, values));
    } else if (!is("attn_k.") && !is("attn_v.")) {
      fused.add(tensor);
    }
  }
  return fused;
}

TEST_CASE("queries, keys and values in one matrix give transformers' logits too") {
  for (const std::string name : {"llama-3", "qwen2", "qwen3", "qwen3-moe"}) {
    CAPTURE(name);
    const fs::path path = data_path("checkpoints") / name;
    const Json expected = read_json(path / "expected.json");
    const auto logits = cpu_logits(with_qkv_fused(open_model(path, Need::kWeights)), {},
                                   expected["tokens"].get<std::vector<int32_t>>(), 6, 37);
    CHECK(relative_difference(logits, expected["logits"].get<std::vector<float>>()) < 1e-3);
  }
}

TEST_CASE("tied embeddings are held once") {
  const ModelData data = open_model(data_path("checkpoints/llama"), Need::kWeights);
  const int64_t table = data.tensor("token_embd.weight").bytes();
  ModelData untied = data;
  Tensor output = data.tensor("token_embd.weight");
  output.name = "output.weight";
  untied.add(output);
  const auto backend = cpu::make_backend({});
  CHECK(Context(untied, *backend, {}).memory().weights -
            Context(data, *backend, {}).memory().weights ==
        table);
}

TEST_CASE("keys that disagree with the tensors, or ask for what the graph lacks, are refused") {
  const std::vector<std::tuple<std::string, Value, std::string>> cases = {
      {"general.architecture", Value::text("mamba"), "the architecture 'mamba' is unknown"},
      {"llama.block_count", Value::u32(3), "no tensor blk.2.attn_norm.weight"},
      {"llama.block_count", Value::u32(1), "tensor blk.1.attn_norm.weight has no place"},
      {"llama.attention.head_count", Value::u32(0), "head_count: it is 0"},
      {"llama.attention.head_count_kv", Value::u32(4), "blk.0.attn_k.weight is 256 x 128"},
      {"llama.rope.dimension_count", Value::u32(33), "an even number that fits"},
      {"llama.rope.dimension_count", Value::u32(66), "an even number that fits"},
      {"llama.rope.scaling.type", Value::text("longrope"), "no tensor rope_factors_short.weight"},
      {"llama.rope.scaling.type", Value::text("axial"), "'axial'"},
      {"prism.hadamard.version", Value::u32(1), "rotated activations"},
      {"llama.attention.causal", Value::flag(false), "not causal (llama.attention.causal"},
      {"llama.expert_count", Value::u32(8), "llama.expert_used_count is missing"},
      {"llama.attention.layer_norm_rms_epsilon", Value::f32(-1), "must be positive"},
  };
  for (const auto& [key, value, cause] : cases) {
    ModelData data = small_llama();
    data.metadata.set(key, value);
    check_refused(cause, [&] { build_model_graph(data); });
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
