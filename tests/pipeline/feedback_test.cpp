// What the statistics of a model's inputs are made to say.
#include <cmath>

#include "backends/cpu/backend.h"
#include "models/context.h"
#include "pipeline/calibrate/imatrix_watcher.h"
#include "pipeline/quantize/prior.h"
#include "pipeline/quantize/write.h"
#include "tests/pipeline/calibrating.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("calibrate");

// Layer 0 writes mostly in a few directions, as trained models do.
ModelData with_strong_neurons() {
  return edited(small_llama(), "blk.0.ffn_down.weight",
                [](int64_t /*row*/, int64_t column, float& w) { w *= column < 8 ? 100 : 1; });
}

ImpliedCovariance::Importances importances_of(const ModelData& model, const Backend& backend) {
  Imatrix imatrix;
  Context(build_model_graph(model, 1, imatrix_watcher(imatrix, true)), backend, {256, 256, 256})
      .evaluate(random_text(4, 1).tokens, 0, 256);
  ImpliedCovariance::Importances all;
  for (const Tensor& tensor : model.tensors()) all[tensor.name] = imatrix.importance(tensor);
  return all;
}

TEST_CASE("the covariance that the weights imply lowers the error, on any number of threads") {
  const Folder folder;
  const ModelData model = with_strong_neurons();
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const auto importances = importances_of(model, *backend);
  const ImpliedCovariance implied(model, importances, 1);
  CHECK(implied.serves("blk.1.attn_v.weight"));
  CHECK_FALSE(implied.serves("blk.0.attn_v.weight"));
  CHECK_FALSE(implied.serves("blk.1.ffn_up.weight"));
  CHECK(ImpliedCovariance(model, importances, 2).serves("blk.1.ffn_up.weight"));
  CHECK_FALSE(ImpliedCovariance(model, importances, 0).serves("blk.1.attn_v.weight"));

  const auto error = [&](const WriteOptions& options) {
    Quantization plan(
        model, {.preset = preset_named("F32"), .rules = parse_rules("1.attn_[qkv]=q4_0")}, {});
    for (Conversion& each : plan.conversions())
      each.guidance.importance = importances.at(each.source.name);
    Output output{plan, folder / "out"};
    write_quantized(model, {&output, 1}, options);
    const std::vector<int32_t> tokens = random_text(1, 5).tokens;
    return relative_difference(logits_of(read_gguf(folder / "out"), *backend, tokens, 64, 64),
                               logits_of(model, *backend, tokens, 64, 64));
  };
  const double helped = error({.threads = 1, .implied = &implied});
  CHECK(helped < 0.9 * error({}));
  CHECK(error({.threads = 3, .implied = &implied}) == helped);
}

TEST_CASE("an imatrix without the output matrix tells which of its inputs are large") {
  const ModelData model =
      edited(small_llama(), "blk.1.ffn_down.weight",
             [](int64_t row, int64_t /*column*/, float& w) { w *= row == 37 ? 30 : 1; });
  auto importances = importances_of(model, *cpu::make_backend({}));
  REQUIRE(std::ranges::max(importances.at("output.weight")) == importances.at("output.weight")[37]);
  importances.erase("output.weight");
  Quantization plan(model, {preset_named("IQ4_K")}, {});
  for (Conversion& each : plan.conversions())
    each.guidance.importance = importances[each.source.name];
  guess_output_importance(model, plan);
  for (const Conversion& each : plan.conversions()) {
    if (each.source.name == "output.weight")
      CHECK(each.guidance.importance[37] > 100 * each.guidance.importance[38]);
  }
}

// The cost that the feedback puts on an error along `direction`.
double cost_along(const Feedback& feedback, std::span<const float> direction) {
  double cost = 0;
  for (int64_t j = 0; j < std::ssize(direction); ++j) {
    double left = direction[feedback.order[j]];
    for (int64_t k = 0; k < j; ++k)
      left += direction[feedback.order[k]] * feedback.factor[Feedback::factor_at(k, j)];
    cost += feedback.costs[j] * left * left;
  }
  return cost;
}

std::shared_ptr<const Feedback> first_feedback(const ModelData& model, const Chunks& text,
                                               const std::string& name) {
  const auto backend = cpu::make_backend({});
  const Calibration calibration{text, *backend};
  LayerwiseCalibration layerwise(model, calibration, {name});
  const GraphParts parts(layerwise.graph(), [](const GraphPart& /*part*/) { return true; });
  WorkFolder folder;
  TextRows rows(folder, "");
  Forecast forecast;
  layerwise.run(parts.all()[0], rows, forecast);
  return layerwise.run(parts.all()[1], rows, forecast).at(name)[0];
}

TEST_CASE("for attention, a chunk's first token counts as much as all its others") {
  const ModelData model = small_llama();
  Chunks text = random_text(16, 1);
  for (int64_t first = 0; first < std::ssize(text.tokens); first += text.context) {
    text.tokens[first] = 100;
    text.tokens[first + 9] = 101;
  }
  // The queries have the same inputs, whether or not the keys are wanted.
  const auto feedback = first_feedback(model, text, "blk.0.attn_q.weight");
  const Tensor& table = model.tensor("token_embd.weight");
  CHECK(cost_along(*feedback, table.decode(100, 1)) >
        16 * cost_along(*feedback, table.decode(101, 1)));
}

TEST_CASE("a token with huge inputs does not outweigh its chunk") {
  // One neuron of layer 0 fires for one token, which alone has anything in channel 0.
  ModelData model =
      edited(small_llama(), "token_embd.weight", [](int64_t row, int64_t j, float& w) {
        if (j == 0) w = row == 100 ? 1000 : 0;
      });
  for (const char* name : {"blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"}) {
    model = edited(model, name, [](int64_t row, int64_t column, float& w) {
      if (row == 5) w = column == 0 ? 300 : 0;
    });
  }
  model = edited(model, "blk.0.attn_output.weight",
                 [](int64_t /*row*/, int64_t /*column*/, float& w) { w = 0; });
  Chunks text = random_text(16, 1);
  text.start_each_with(100);
  std::vector<float> costs = first_feedback(model, text, "blk.0.ffn_down.weight")->importance();
  const float huge = costs[5];
  std::ranges::sort(costs);
  CHECK(huge == costs.back());
  CHECK(huge < 1e4F * costs[256]);
}

TEST_CASE("outputs of one call fit a tensor once for each type, and resume together") {
  const Folder folder;
  const ModelData source = small_llama();
  const auto backend = cpu::make_backend({});
  const Calibration calibration{random_text(4, 6), *backend, 2, Precision::kFast};
  const std::array recipes = {
      Recipe{preset_named("Q4_0")},
      Recipe{.preset = preset_named("Q4_0"), .rules = parse_rules("attn_k=q8_0,ffn_up=f16")}};
  const auto write = [&](const std::vector<size_t>& which, const char* name, int64_t tensors) {
    std::deque<Quantization> plans;
    std::vector<Output> outputs;
    outputs.reserve(which.size());
    for (const size_t i : which) {
      outputs.push_back({plans.emplace_back(source, recipes[i], EncodeOptions{.effort = 0}),
                         folder / concat(name, i)});
    }
    const auto progress = [&](int64_t /*weights*/) {
      if (--tensors < 0) throw std::bad_alloc();
    };
    write_quantized(source, outputs,
                    {.calibration = &calibration, .resume = true, .progress = progress});
    return outputs.back().reuse;
  };
  CHECK(write({0, 1}, "both", 99).shared == 12);
  CHECK_THROWS(write({0, 1}, "resumed", 11));
  CHECK(write({0, 1}, "resumed", 99).resumed == 5);
  for (const size_t i : {0, 1}) {
    write({i}, "alone", 99);
    for (const char* name : {"both", "resumed"})
      CHECK((read_file(folder / concat(name, i)) == read_file(folder / concat("alone", i))));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
