#include "pipeline/quantize/trials.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/cancel.h"
#include "base/parallel.h"
#include "models/architecture.h"
#include "models/context.h"
#include "models/model_graph.h"
#include "models/sampler.h"
#include "pipeline/calibrate/layerwise.h"
#include "pipeline/evaluate/baseline.h"
#include "pipeline/evaluate/statistics.h"
#include "pipeline/quantize/perturbed_runs.h"
#include "pipeline/quantize/quantize.h"

namespace tileq {
namespace {

constexpr int64_t kProbeChunks = 4;
constexpr int64_t kProbeContext = 256;
// Enough for feedback that errs as the final one will.
constexpr int64_t kTrialCalibrationTokens = 16384;

std::vector<const Tensor*> matrices_in(const Graph& stage) {
  std::vector<const Tensor*> tensors;
  for (const Node& node : stage.nodes()) {
    if (const Tensor* tensor = weights_of(node.op)) tensors.push_back(tensor);
  }
  return tensors;
}

// One use of one tensor. Tied embeddings have two.
class Trial {
 public:
  // `tensor` is as the graph views the one that is `stored`, which may be as a stack.
  Trial(const Tensor& tensor, const Tensor& stored, const Guidance& guidance) : tensor_(tensor) {
    const RowSample sample(stored);
    for (const int64_t matrix : sample.matrices()) {
      const Encoder weigher(*format_, tensor.columns(),
                            guidance.applied({}, matrix, tensor.columns()));
      // Beyond this, an importance comes from a few huge tokens. Errors in its column would set the
      // price of all the others, though they cost next to nothing.
      constexpr float kMostMedians = 256;
      const float most = kMostMedians * positive_median(weigher.importance());
      for (const float each : weigher.importance()) importance_.push_back(std::min(each, most));
    }
    error_ = sample.cost(*format_, importance_, options_);
    // Weights that once were of the first type come through it unharmed, which would tell nothing.
    const Format& other = format_named("IQ4_NL");
    if (const double error = sample.cost(other, importance_, options_); error_ < error / 4) {
      format_ = &other;
      error_ = error;
    }
  }

  // Rows are encoded as they are read, so the guidance must outlive it.
  Tensor quantized(const Guidance& guidance) const {
    return {tensor_.name, format_, tensor_.shape,
            [this, &guidance](int64_t first, int64_t count, uint8_t* out) {
              encode_rows(tensor_, first, tensor_.decode(first, count), *format_, guidance,
                          options_, out);
            }};
  }

  void add_prices(double divergence, Sensitivities& sensitivities) const {
    std::vector<float>& prices = sensitivities[tensor_.name];
    prices.resize(importance_.size());
    for (size_t j = 0; j < prices.size() && error_ > 0; ++j)
      prices[j] += static_cast<float>(std::min(importance_[j] * divergence / error_, 1e30));
  }

 private:
  const Tensor& tensor_;
  // Coarse enough for its effect to stand out of the arithmetic's own, and quick to fit.
  const Format* format_ = &format_named("Q4_0");
  EncodeOptions options_{.effort = 0};
  std::vector<float> importance_;
  double error_ = 0;
};

// A head, and the rows that it is given.
struct Ending {
  Program& head;
  const std::vector<float>& rows;
  double divergence = 0;
};

// Sums over the second half of each chunk, where a token has some context.
void add_divergences(const Calibration& probe, const Ending& base, std::vector<Ending>& endings) {
  const int64_t count = probe.text.context / 2;
  const size_t width = base.rows.size() / probe.text.tokens.size();
  for (int64_t chunk = 1; chunk <= probe.text.count(); ++chunk) {
    const auto logits_of = [&](const Ending& ending) {
      const size_t first = (chunk * probe.text.context - count) * width;
      return ending.head.run(
          {.count = count, .rows = std::span(ending.rows).subspan(first, count * width)});
    };
    const auto base_logits = logits_of(base);
    const size_t vocabulary = base_logits.size() / count;
    std::vector<std::vector<float>> expected(count);
    parallel_for(probe.threads, count, [&](int64_t t) {
      expected[t] = log_softmax(base_logits.subspan(t * vocabulary, vocabulary));
    });
    for (Ending& ending : endings) {
      const auto logits = logits_of(ending);
      std::vector<double> each(count);
      parallel_for(probe.threads, count, [&](int64_t t) {
        each[t] = small_divergence(expected[t], logits.subspan(t * vocabulary, vocabulary));
      });
      for (const double divergence : each) ending.divergence += divergence;
      if (!std::isfinite(ending.divergence)) fail("the model's logits are not finite");
    }
  }
  for (Ending& ending : endings)
    ending.divergence /= static_cast<double>(count * probe.text.count());
}

class Measurement {
 public:
  Measurement(const ModelData& model, const Trials& wanted, const Calibration& probe,
              const TrialOptions& options)
      : wanted_(wanted), probe_(probe), options_(options), runs_(probe.text, options.most_runs) {
    plain_.metadata = model.metadata;
    for (const Tensor& tensor : model.tensors())
      plain_.add(tensor.format->is_grouped() ? as_floats(tensor) : tensor);
    if (options.calibration == nullptr) return;
    Chunks& text = shorter_.emplace(*options.calibration).text;
    text.tokens.resize(std::min(text.count(), ceil_div(kTrialCalibrationTokens, text.context)) *
                       text.context);
    std::set<std::string> names;
    for (const auto& entry : wanted) names.insert(entry.first);
    layerwise_.emplace(plain_, *shorter_, names);
  }

  Sensitivities run() {
    const Graph graph = build_model_graph(plain_, probe_.text.context);
    for (int64_t index = 0; index + 1 < graph.stages(); ++index) {
      if (options_.progress) options_.progress(index, graph.stages());
      const GraphStage stage = graph.stage(index);
      StageRunner runner(stage, probe_);
      runs_.advance_perturbed(runner);
      // Of the embeddings, the text reads only a few rows.
      try_each(stage, index > 0, [&](const GraphStage& changed) {
        StageRunner own(changed, probe_);
        runs_.start(trials_.size() - 1, own);
      });
      runs_.advance_base(runner);
    }
    const Sensitivities result = finish(graph.stage(graph.stages() - 1));
    if (options_.progress) options_.progress(graph.stages(), graph.stages());
    return result;
  }

 private:
  template <class Run>
  void try_each(const GraphStage& stage, bool reads_all_rows, const Run& run) {
    auto feedbacks = layerwise_ && !layerwise_->is_done() ? layerwise_->advance()
                                                          : LayerwiseCalibration::Feedbacks();
    for (const Tensor* tensor : matrices_in(stage)) {
      if (!wanted_.contains(tensor->name)) continue;
      const Guidance guidance{wanted_.at(tensor->name), feedbacks[tensor->name]};
      Tensor tried =
          trials_.emplace_back(*tensor, plain_.tensor(tensor->name), guidance).quantized(guidance);
      if (reads_all_rows) {
        tried = tensor_in_memory(tried.name, *tried.format, tried.shape,
                                 tried.read(0, tried.rows(), probe_.threads));
      }
      GraphStage changed = stage;
      changed.replace(*tensor, tried);
      run(changed);
    }
  }

  Sensitivities finish(const GraphStage& head) {
    const int64_t count = probe_.text.context / 2;
    std::vector<std::unique_ptr<Program>> heads;
    const auto compile = [&](const GraphStage& stage) -> Program& {
      return *heads.emplace_back(probe_.backend.compile(stage, {count, 1, count}));
    };
    const Ending base{compile(head), runs_.base().residual};
    std::vector<Ending> endings;
    std::vector<std::vector<PerturbedRuns::Share>> shares;
    for (const PerturbedRuns::Run& each : runs_.perturbed()) {
      endings.push_back({base.head, each.rows.residual});
      shares.push_back(each.shares);
    }
    try_each(head, true, [&](const GraphStage& changed) {
      endings.push_back({compile(changed), base.rows});
      shares.push_back({{trials_.size() - 1, 1}});
    });
    add_divergences(probe_, base, endings);
    Sensitivities result;
    for (size_t i = 0; i < endings.size(); ++i) {
      for (const auto& [trial, fraction] : shares[i]) {
        trials_[trial].add_prices(fraction * endings[i].divergence, result);
      }
    }
    return result;
  }

  const Trials& wanted_;
  const Calibration& probe_;
  const TrialOptions& options_;
  ModelData plain_;
  std::optional<Calibration> shorter_;
  std::optional<LayerwiseCalibration> layerwise_;
  std::deque<Trial> trials_;
  PerturbedRuns runs_;
};

}  // namespace

Trials possible_trials(const ModelData& model) {
  const Recipe recipe{.preset = preset_named("F32"), .pure = true};
  Trials trials;
  // A trial would understate the cost of a matrix that only other engines multiply by in full.
  for (const std::string& name : matrices_in_use(model)) {
    const Tensor* tensor = model.find(name);
    if (tensor != nullptr && tensor->columns() % kSliceWeights == 0 &&
        choose_type(recipe, model, *tensor).is_open) {
      trials[name] = {};
    }
  }
  return trials;
}

Chunks probe_from(const Chunks& text) {
  Chunks probe{std::min(kProbeContext, text.context), {}};
  const int64_t count = std::min(text.count(), kProbeChunks * kProbeContext / probe.context);
  for (int64_t i = 0; i < count; ++i) {
    const auto chunk =
        text.chunk(text.count() - 1 - i * std::max<int64_t>(1, text.count() / (2 * count)))
            .first(probe.context);
    probe.tokens.insert(probe.tokens.end(), chunk.begin(), chunk.end());
  }
  return probe;
}

Chunks probe_written_by(const ModelData& model, const Backend& backend) {
  Chunks text{std::clamp<int64_t>(Hyperparameters::read(model.metadata).context, 2, kProbeContext),
              {}};
  Context writer(model, backend, {1, 1, text.context});
  const auto first =
      static_cast<int32_t>(model.metadata.integer("tokenizer.ggml.bos_token_id", 0, INT32_MAX, 0));
  Sampler sampler({.temperature = 1});
  int32_t next = 0;
  for (int64_t i = 0; i < kProbeChunks * text.context; ++i) {
    check_cancelled();
    text.tokens.push_back(i % text.context == 0 ? first : next);
    writer.evaluate(
        std::span(text.tokens).last(1), i % text.context, 1,
        [&](int64_t /*first*/, std::span<const float> logits) { next = sampler.pick(logits); });
  }
  return text;
}

Sensitivities measure_sensitivities(const ModelData& model, const Trials& trials,
                                    const Calibration& probe, const TrialOptions& options) {
  return Measurement(model, trials, probe, options).run();
}

}  // namespace tileq
