#include <cmath>

#include "backends/cpu/backend.h"
#include "models/random_model.h"
#include "pipeline/quantize/trials.h"
#include "tests/pipeline/calibrating.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("calibrate");

double cost_of(const ModelData& model, const Sensitivities& sensitivities, const std::string& name,
               const char* type) {
  return RowSample(model.tensor(name)).cost(format_named(type), sensitivities.at(name), {});
}

ModelData deep_llama(int64_t layers) {
  return random_model({.architecture = &architecture_named("llama"),
                       .context = 64,
                       .width = 64,
                       .layers = layers,
                       .feed_forward = 96,
                       .heads = 2,
                       .kv_heads = 1,
                       .head_size = 32},
                      300);
}

TEST_CASE("sensitivity tells a tensor that matters from one that cannot, and follows the bits") {
  const ModelData model = edited(small_llama(), "blk.0.ffn_down.weight",
                                 [](int64_t /*row*/, int64_t /*column*/, float& w) { w = 0; });
  const Trials trials = {{"token_embd.weight", {}},
                         {"blk.0.ffn_up.weight", {}},
                         {"blk.1.ffn_up.weight", {}},
                         {"output.weight", std::vector<float>(256)}};
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const Sensitivities found = measure_sensitivities(model, trials, {random_text(2, 9), *backend});
  for (const auto& entry : trials) {
    const std::string& name = entry.first;
    CAPTURE(name);
    const double cost = cost_of(model, found, name, "Q4_0");
    CHECK(cost_of(model, found, name, "F32") == 0);
    if (name == "blk.0.ffn_up.weight") {
      CHECK(cost < 1e-6 * cost_of(model, found, "blk.1.ffn_up.weight", "Q4_0"));
    } else {
      CHECK(cost / cost_of(model, found, name, "Q5_0") == doctest::Approx(4).epsilon(0.1));
    }
  }
}

TEST_CASE("one huge importance does not make a tensor's other columns seem free") {
  const ModelData model = small_llama();
  const std::string name = "blk.0.ffn_down.weight";
  const auto backend = cpu::make_backend({.precision = Precision::kExact});
  const auto cost = [&](float importance) {
    Trials trials = {{name, std::vector<float>(512, 1)}};
    trials[name][7] = importance;
    const Sensitivities found = measure_sensitivities(model, trials, {random_text(2, 9), *backend});
    return cost_of(model, found, name, "IQ4_K");
  };
  CHECK(cost(1e8F) == doctest::Approx(cost(1)).epsilon(0.3).scale(0));
}

// Counts the batches that its programs run.
struct CountingBackend : Backend {
  struct Counter : Executor {
    Counter(std::unique_ptr<Executor> counted, int64_t& total)
        : inner(std::move(counted)), runs(total) {}
    std::span<const float> run(const CheckedBatch& batch) override {
      ++runs;
      return inner->run(batch);
    }
    std::unique_ptr<Executor> share(const Limits& l) const override { return inner->share(l); }
    LayerStates layer_states() const override { return inner->layer_states(); }
    Memory memory() const override { return inner->memory(); }

    std::unique_ptr<Executor> inner;
    int64_t& runs;
  };

  std::string description() const override { return "counting"; }
  std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const override {
    return std::make_unique<Counter>(inner->load(graph, limits), runs);
  }
  std::unique_ptr<Gram> gram(int64_t width) const override { return inner->gram(width); }

  std::unique_ptr<Backend> inner =
      cpu::make_backend({.threads = 1, .precision = Precision::kExact});
  mutable int64_t runs = 0;
};

TEST_CASE("the work of measuring grows in step with the depth") {
  const auto runs = [](int64_t layers) {
    const ModelData model = deep_llama(layers);
    const CountingBackend backend;
    measure_sensitivities(model, possible_trials(model), {random_text(1, 1, 8), backend});
    return backend.runs;
  };
  CHECK(runs(12) - runs(8) == runs(8) - runs(4));
}

TEST_CASE("runs that are merged give nearly the sensitivities of runs that are not") {
  const ModelData model = deep_llama(8);
  const CountingBackend backend;
  const Calibration probe{random_text(4, 1), backend};
  const Trials trials = possible_trials(model);
  const Sensitivities merged = measure_sensitivities(model, trials, probe);
  const int64_t merged_runs = backend.runs;
  const Sensitivities apart = measure_sensitivities(model, trials, probe, {.most_runs = 99});
  CHECK(backend.runs - merged_runs > 3 * merged_runs / 2);
  double squares = 0;
  for (const auto& entry : trials)
    squares += std::pow(std::log(merged.at(entry.first)[0] / apart.at(entry.first)[0]), 2);
  // Half the mean square is the share of divergence that a budget then wastes.
  CHECK(squares / static_cast<double>(trials.size()) / 2 < 0.03);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
