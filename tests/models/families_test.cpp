// What holds for each trained model in data/families. `-sc=NAME` picks one.
#include <cmath>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "ggml/gguf.h"
#include "ggml/split_backend.h"
#include "models/checkpoint/checkpoint.h"
#include "models/hyperparameters.h"
#include "tests/models/edited_weights.h"
#include "tests/models/families.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("families");

constexpr double kTolerance = 0.0005;

struct Fixture {
  explicit Fixture(fs::path folder)
      : path(std::move(folder)),
        expected(read_json(path / "expected.json")),
        tokens(expected["tokens"].get<std::vector<int32_t>>()) {}

  // How far our perplexity is from the one in `record`.
  double error(const ModelData& model, const Json& record, const Backend& backend = *exact_cpu(),
               int64_t batch = 256) const {
    const std::vector<float> logits = logits_of(model, backend, tokens, std::ssize(tokens), batch);
    const size_t vocabulary = logits.size() / tokens.size();
    double loss = 0;
    for (size_t i = 0; i + 1 < tokens.size(); ++i) {
      const auto row = std::span(logits).subspan(i * vocabulary, vocabulary);
      double total = 0;
      for (const float logit : row) total += std::exp(logit - row[tokens[i + 1]]);
      loss += std::log(total) / static_cast<double>(tokens.size() - 1);
    }
    return std::abs(std::exp(loss) / record["perplexity"].get<double>() - 1);
  }

  ModelData model() const { return open_model(path, Need::kWeights); }

  ModelData edited(const Folder& folder, const Json& edits) const {
    fs::remove_all(folder / "edited");
    fs::copy(path, folder / "edited");
    edit_json(folder / "edited/config.json", [&](Json& config) {
      for (const auto& edit : edits.items()) config[Json::json_pointer(edit.key())] = edit.value();
    });
    return open_model(folder / "edited", Need::kWeights);
  }

  fs::path path;
  Json expected;
  std::vector<int32_t> tokens;
};

void for_each_fixture(const std::function<void(const Fixture&)>& check) {
  for (const fs::path& path : family_folders()) {
    SUBCASE(path.filename().c_str()) { check(Fixture(path)); }
  }
}

TEST_CASE("a family has transformers' perplexity as published, as saved again, and from GGUF") {
  for_each_fixture([](const Fixture& f) {
    const ModelData published = open_model(f.path, Need::kWholeFile);
    for (const std::string& warning : published.warnings) check_contains(warning, "will differ");
    CHECK(f.error(published, f.expected) < kTolerance);
    const ModelData saved = open_model(f.path / "saved", Need::kWeights);
    CHECK(saved.warnings == published.warnings);
    CHECK(f.error(saved, f.expected) < kTolerance);

    const Folder folder;
    write_gguf(published, folder / "model.gguf");
    const ModelData file = open_model(folder / "model.gguf", Need::kWholeFile);
    CHECK(file.warnings.empty());
    for (const int64_t batch : {1, 37})
      CHECK(f.error(file, f.expected, *exact_cpu(), batch) < kTolerance);
  });
}

TEST_CASE("it has it on the emulated GPU too, and split between that and the CPU") {
  for_each_fixture([](const Fixture& f) {
    const auto gpu = [] { return cuda::make_backend(cuda::emulator::open(), {Precision::kExact}); };
    CHECK(f.error(f.model(), f.expected, *gpu(), 191) < kTolerance);
    const int64_t layers = Hyperparameters::read(f.model().metadata).layers;
    CHECK(f.error(f.model(), f.expected, *split_backend(exact_cpu(), layers - 1, gpu()), 70) <
          kTolerance);
  });
}

TEST_CASE("without any one feature, it would not") {
  for_each_fixture([](const Fixture& f) {
    const Folder folder;
    for (const Json& setting : f.expected["settings"]) {
      CAPTURE(setting["name"].get<std::string>());
      const ModelData model = f.edited(folder, setting["edits"]);
      CHECK(f.error(model, setting) < kTolerance);
      CHECK(f.error(model, f.expected) > kTolerance);
    }
    for (const Json& ablation : f.expected["ablations"]) {
      CAPTURE(ablation["name"].get<std::string>());
      CHECK(f.error(f.model(), ablation) > kTolerance);
    }
  });
}

TEST_CASE(
    "another value for any key of its config does what it does in transformers, or is refused") {
  for_each_fixture([](const Fixture& f) {
    const Folder folder;
    size_t followed = 0;
    for (const Json& record : f.expected["keys"]) {
      CAPTURE(record["edits"].dump());
      double error = 0;
      const auto run = [&] { error = f.error(f.edited(folder, record["edits"]), record); };
      followed += refusal(run) == "accepted" ? 1 : 0;
      CHECK(error < kTolerance);
    }
    CHECK(2 * followed > f.expected["keys"].size());
  });
}

TEST_CASE("a key that tileq does not know is refused by name, or warned of where it never was") {
  const Folder folder;
  const Fixture f(data_path("families/glm4-moe"));
  for (const char* key : {"residual_multiplier", "attn_output_gate", "drop_tokens"}) {
    check_refused(concat("'", key, "': no setting of a glm4_moe model"), [&] {
      f.edited(folder, {{concat('/', key), 2}});
    });
  }
  check_refused("'rope_scaling.slope'", [&] {
    f.edited(folder, {{"/rope_scaling", {{"slope", 2}}}});
  });
  CHECK(f.edited(folder, {{"/num_local_experts", 6}}).warnings.empty());
  CHECK(f.edited(folder, {{"/use_magic", false}, {"/unsloth_fixed", true}}).warnings.empty());
  const Fixture qwen(data_path("families/llava"));
  check_contains(qwen.edited(folder, {{"/text_config/attn_output_gate", true}}).warnings.at(0),
                 "'attn_output_gate': no setting of a qwen3 model");
}

TEST_CASE("a family that tileq lacks is refused by name, with the way round") {
  const Folder folder;
  const Fixture f(data_path("families/glm4-moe"));
  for (const char* part : {"'jamba' is unknown", "llama.cpp's convert_hf_to_gguf.py, and quantize"})
    check_refused(part, [&] { f.edited(folder, {{"/model_type", "jamba"}}); });
}

TEST_CASE(
    "a prediction layer is carried if the checkpoint has it, and not if it is only announced") {
  const ModelData with = open_model(data_path("families/glm4-moe"), Need::kWeights);
  CHECK(with.metadata.integer("glm4moe.block_count", 0, 9) == 4);
  CHECK(with.metadata.integer("glm4moe.nextn_predict_layers", 0, 9) == 1);
  for (const char* name : {"blk.3.nextn.eh_proj.weight", "blk.3.ffn_down_exps.weight"})
    CHECK(with.find(name) != nullptr);
  const ModelData without = open_model(data_path("families/glm4-moe/saved"), Need::kWeights);
  CHECK(without.metadata.integer("glm4moe.block_count", 0, 9) == 3);
  CHECK(without.metadata.find("glm4moe.nextn_predict_layers") == nullptr);
}

TEST_CASE("a prediction layer that lacks what other engines need draws a warning") {
  const Fixture f(data_path("families/glm4-moe"));
  const auto warnings_without = [&](const std::string& stem) {
    const Folder folder;
    fs::copy(f.path, folder / "copy");
    EditedWeights weights(f.path / "model.safetensors");
    REQUIRE(weights.header.erase(concat("model.layers.3.", stem, ".weight")) == 1);
    weights.save(folder / "copy/model.safetensors");
    return open_model(folder / "copy", Need::kWeights).warnings;
  };
  CHECK(warnings_without("embed_tokens") == f.model().warnings);
  check_contains(warnings_without("eh_proj").back(), "blk.3.nextn.eh_proj.weight: missing from");
  check_contains(warnings_without("self_attn.o_proj").back(), "blk.3.attn_output.weight: missing");
}

TEST_CASE("Llama 4's experts may have modules of their own, which are not transposed") {
  const Fixture f(data_path("families/llama4"));
  const ModelData stacked = f.model();
  EditedWeights weights(f.path / "model.safetensors");
  for (const int layer : {1, 3}) {
    const std::string stem = concat("model.layers.", layer, ".feed_forward.experts.");
    for (const char* stack : {"gate_up_proj", "down_proj"}) weights.header.erase(stem + stack);
    for (const char* part : {"gate", "up", "down"}) {
      const Tensor& stack = stacked.tensor(concat("blk.", layer, ".ffn_", part, "_exps.weight"));
      for (int64_t expert = 0; expert < stack.matrices(); ++expert) {
        const auto bytes = stack.read(expert * stack.matrix_rows(), stack.matrix_rows());
        const std::string name = concat(stem, expert, '.', part, "_proj.weight");
        weights.add(name, "BF16", 0, {bytes.begin(), bytes.end()});
        weights.header[name]["shape"] = {stack.matrix_rows(), stack.columns()};
      }
    }
  }
  const Folder folder;
  fs::copy(f.path, folder / "apart");
  weights.save(folder / "apart/model.safetensors");
  CHECK(logits(open_model(folder / "apart", Need::kWeights)) == logits(stacked));
}

// Each expert's gate rows, and then its up rows.
Tensor fused_stack(const Tensor& gate, const Tensor& up, const std::string& name) {
  std::vector<float> values;
  for (int64_t first = 0; first < gate.rows(); first += gate.matrix_rows()) {
    for (const Tensor* part : {&gate, &up})
      std::ranges::copy(part->decode(first, gate.matrix_rows()), std::back_inserter(values));
  }
  return tensor_in_memory(name, {gate.columns(), 2 * gate.matrix_rows(), gate.matrices()}, values);
}

TEST_CASE("the experts' gates and up projections may be one stack") {
  const Fixture f(data_path("families/minimax-m2"));
  const ModelData apart = f.model();
  ModelData fused;
  fused.metadata = apart.metadata;
  for (const Tensor& tensor : apart.tensors()) {
    const std::string layer = tensor.name.substr(0, tensor.name.find("ffn_"));
    if (tensor.name.ends_with("ffn_gate_exps.weight")) {
      fused.add(fused_stack(tensor, apart.tensor(layer + "ffn_up_exps.weight"),
                            layer + "ffn_gate_up_exps.weight"));
    } else if (!tensor.name.ends_with("ffn_up_exps.weight")) {
      fused.add(tensor);
    }
  }
  CHECK(f.error(fused, f.expected) < kTolerance);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
