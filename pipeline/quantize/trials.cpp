#include "pipeline/quantize/trials.h"

#include "models/model_graph.h"
#include "pipeline/quantize/fit_work.h"
#include "pipeline/quantize/perturbed_runs.h"
#include "pipeline/quantize/trial.h"
#include "pipeline/quantize/trial_endings.h"
#include "pipeline/sweep/part_work.h"

namespace tileq {
namespace {

ModelData without_grouped_tensors(const ModelData& model) {
  ModelData plain;
  plain.metadata = model.metadata;
  for (const Tensor& tensor : model.tensors())
    plain.add(tensor.format->is_grouped() ? as_floats(tensor) : tensor);
  return plain;
}

// The feedback of trials. Its parts are cut as the probe's are.
struct TrialFeedback {
  static Calibration shortened(Calibration whole) {
    constexpr int64_t kTokens = 16384;  // Enough for feedback that errs as the final one will.
    Chunks& text = whole.text;
    text.tokens.resize(std::min(text.count(), ceil_div(kTokens, text.context)) * text.context);
    return whole;
  }
  static std::set<std::string> names_of(const Trials& trials) {
    std::set<std::string> names;
    for (const auto& entry : trials) names.insert(entry.first);
    return names;
  }

  TrialFeedback(const ModelData& model, const Trials& trials, const Calibration& whole)
      : shorter(shortened(whole)), layerwise(model, shorter, names_of(trials)) {}

  Calibration shorter;
  LayerwiseCalibration layerwise;
};

class Measurement {
 public:
  Measurement(const ModelData& model, const Trials& wanted, const Calibration& probe,
              const TrialOptions& options)
      : wanted_(wanted),
        probe_(probe),
        options_(options),
        folder_(options.folder != nullptr ? *options.folder : own_folder_),
        plain_(without_grouped_tensors(model)),
        text_(TextBatches::whole(probe.text)),
        feedback_(options.calibration == nullptr
                      ? nullptr
                      : std::make_unique<TrialFeedback>(plain_, wanted, *options.calibration)),
        feedback_parts_(cut_for_feedback()),
        feedback_rows_(folder_, options.name + "-feedback"),
        graph_(build_model_graph(plain_, probe.text.context)),
        // Always, since the order of the runs would otherwise depend on the cap.
        parts_(
            graph_, [&](const GraphPart& part) { return fits(part); },
            GraphParts::Mixtures::kAlwaysCut),
        runs_(parts_, text_, folder_, options.name, options.most_runs) {}

  Estimate estimate(bool with_time) {
    int64_t memory = 0;
    size_t most_trials = 0;
    for (int64_t stage = 0; stage < graph_.stages(); ++stage) {
      size_t trials = 0;
      for (const GraphPart& part : parts_.of_stage(stage)) {
        memory = std::max(memory, feedback_ ? bytes_with_feedback(twin_of(part)) : bytes(part));
        trials += part.first_expert == 0 ? tried_in(part).size() : 0;
      }
      most_trials = std::max(most_trials, trials);
    }
    const auto runs = static_cast<int64_t>(options_.most_runs + most_trials + 1);
    int64_t values = runs * parts_.most_values() * std::ssize(text_.tokens());
    if (feedback_)
      values += feedback_parts_->most_values() * std::ssize(feedback_->shorter.text.tokens);
    plan(0);
    return {options_.cap.total(memory), 4 * values, with_time ? forecast_.seconds_left() : 0, true};
  }

  Sensitivities run() {
    const int64_t start = options_.resume ? restore() : 0;
    if (start > 1 && options_.on_reused_layers) options_.on_reused_layers(start - 1);
    plan(start);
    forecast_.resume();
    for (stage_ = start; stage_ + 1 < graph_.stages(); ++stage_) {
      report();
      runs_.begin_stage(stage_);
      for (const GraphPart& part : parts_.of_stage(stage_)) sweep(part);
      save(stage_ + 1);
      runs_.end_stage(stage_);
      if (feedback_) feedback_rows_.drop_before(*feedback_parts_, stage_ + 1);
    }
    const Sensitivities result = finish();
    ++stage_;
    report();
    return result;
  }

 private:
  // A tensor is held quantized twice: as it is fitted, and in panels.
  int64_t bytes(const GraphPart& part) const {
    const int64_t runner = runner_bytes(part, text_.limits(), std::ssize(text_.tokens()));
    const Tensor* largest = largest_matrix(part);
    return runner + (largest == nullptr ? 0 : largest->weights() * 5 / 4);
  }
  // The covariances give way to feedback of half their size.
  int64_t bytes_with_feedback(const GraphPart& part) const {
    const int64_t calibrating = feedback_->layerwise.bytes(part, probe_.threads);
    return std::max(calibrating, calibrating / 2 + bytes(part));
  }

  std::unique_ptr<GraphParts> cut_for_feedback() const {
    if (!feedback_) return nullptr;
    return std::make_unique<GraphParts>(
        feedback_->layerwise.graph(),
        [&](const GraphPart& part) { return options_.cap.fits(part, bytes_with_feedback(part)); },
        GraphParts::Mixtures::kAlwaysCut);
  }
  bool fits(const GraphPart& group) const {
    if (!feedback_) return options_.cap.fits(group, bytes(group));
    return group.experts() <= feedback_parts_->of_stage(group.stage).back().groups.size;
  }
  const GraphPart& twin_of(const GraphPart& part) const {
    return feedback_parts_->all()[parts_.index_of(part)];
  }

  std::vector<GraphPart::Weights> tried_in(const GraphPart& part) const {
    std::vector<GraphPart::Weights> tried = part.weights;
    std::erase_if(tried, [&](const auto& each) { return !wanted_.contains(each.whole->name); });
    return tried;
  }

  Work running(const GraphPart& part) const {
    return running_work(part, text_, probe_.backend, text_.chunks());
  }
  Work fitting(const GraphPart& part, const GraphPart::Weights& weights) const {
    return fitting_work(
        {&usual_trial_format(), weights.own->columns(), kTrialEffort, feedback_ != nullptr},
        part.stage == 0 ? 0 : weights.own->weights(), probe_.threads);
  }

  void plan(int64_t start) {
    size_t runs = runs_.perturbed().size();
    for (int64_t stage = start; stage < graph_.stages(); ++stage) {
      if (stage + 1 < graph_.stages()) runs = std::min(runs, options_.most_runs);
      for (const GraphPart& part : parts_.of_stage(stage)) {
        if (feedback_) feedback_->layerwise.plan(twin_of(part), forecast_);
        forecast_.plan(loading_work(part, probe_.backend));
        for (const GraphPart::Weights& weights : tried_in(part)) {
          runs += weights.first_matrix == 0 ? 1 : 0;
          forecast_.plan(fitting(part, weights));
          forecast_.plan(loading_work(part, probe_.backend));
        }
        Work work = running(part);
        // The head takes half of the tokens, and their softmaxes take a little longer.
        work.units *= static_cast<double>(runs + 1) * (&part == &parts_.head() ? 0.6 : 1);
        forecast_.plan(work);
      }
    }
  }

  void report() {
    if (options_.progress)
      options_.progress(
          {Stage::kMeasuring, stage_, graph_.stages(), {}, forecast_.seconds_to_show()});
  }

  LayerwiseCalibration::Feedbacks prepare(const GraphPart& part) {
    if (options_.checksums != nullptr) options_.checksums->check(part);
    if (!feedback_) return {};
    return feedback_->layerwise.run(twin_of(part), feedback_rows_, forecast_,
                                    {.after = [&] { report(); }});
  }

  // Calls `use` with the part's graph, in which that tensor is quantized.
  void with_trial(const GraphPart& part, const GraphPart::Weights& weights, Trial& trial,
                  LayerwiseCalibration::Feedbacks& feedbacks,
                  const std::function<void(const Graph& changed)>& use) {
    const Guidance guidance{wanted_.at(trial.name), feedbacks[trial.name]};
    Tensor tried = trial.quantized(weights, plain_.tensor(trial.name), guidance);
    // Of the embeddings, the text reads only a few rows.
    if (part.stage > 0) {
      tried = tensor_in_memory(tried.name, *tried.format, tried.shape,
                               tried.read(0, tried.rows(), probe_.threads));
    }
    forecast_.done(fitting(part, weights));
    Graph changed = part.graph;
    changed.replace(*weights.own, tried);
    use(changed);
  }

  void advance(const GraphPart& part, const Graph& graph, const std::vector<TextRows*>& runs) {
    PartRunner runner(part, graph, text_, probe_.backend);
    forecast_.done(loading_work(part, probe_.backend));
    for (TextRows* rows : runs) {
      for (int64_t batch = 0; batch < text_.count(); ++batch) runner.advance(batch, *rows);
      forecast_.done(running(part));
      report();
    }
  }

  void sweep(const GraphPart& part) {
    auto feedbacks = prepare(part);
    std::set<size_t> changed_runs;
    for (const GraphPart::Weights& weights : tried_in(part)) {
      if (weights.first_matrix == 0) {
        run_of_[weights.whole] = runs_.start(trials_.size());
        trials_.push_back(Trial::of(plain_.tensor(weights.whole->name)));
      }
      PerturbedRuns::Run& run = runs_.perturbed()[run_of_.at(weights.whole)];
      changed_runs.insert(run_of_.at(weights.whole));
      with_trial(part, weights, trials_[run.shares[0].trial], feedbacks,
                 [&](const Graph& changed) { advance(part, changed, {&run.rows}); });
    }
    feedbacks.clear();
    std::vector<TextRows*> others = {&runs_.base()};
    for (size_t i = 0; i < runs_.perturbed().size(); ++i) {
      if (!changed_runs.contains(i)) others.push_back(&runs_.perturbed()[i].rows);
    }
    advance(part, part.graph, others);
  }

  Sensitivities finish() {
    const GraphPart& head = parts_.head();
    auto feedbacks = prepare(head);
    std::vector<std::unique_ptr<Program>> heads;
    const auto compile = [&](const Graph& graph) -> Program& {
      return *heads.emplace_back(probe_.backend.compile(graph, ending_limits(text_)));
    };
    const Ending base{compile(head.graph), runs_.base()};
    std::vector<Ending> endings;
    std::vector<std::vector<PerturbedRuns::Share>> shares;
    for (const PerturbedRuns::Run& each : runs_.perturbed()) {
      endings.push_back({base.head, each.rows});
      shares.push_back(each.shares);
    }
    for (const GraphPart::Weights& weights : tried_in(head)) {
      shares.push_back({{trials_.size(), 1}});
      with_trial(head, weights, trials_.emplace_back(Trial::of(plain_.tensor(weights.whole->name))),
                 feedbacks, [&](const Graph& changed) {
                   endings.push_back({compile(changed), base.rows});
                 });
    }
    const std::vector<double> divergences =
        divergences_of(endings, base, head.takes[0].id, text_, probe_.threads);
    Sensitivities result;
    for (size_t i = 0; i < endings.size(); ++i) {
      for (const auto& [index, fraction] : shares[i]) {
        const Trial& trial = trials_[index];
        trial.add_prices(plain_.tensor(trial.name), fraction * divergences[i], result);
      }
    }
    return result;
  }

  // The state before that stage.
  void save(int64_t stage) {
    std::string bytes;
    append_number(bytes, stage);
    append_text(bytes, runs_.state());
    for (const Trial& trial : trials_) {
      append_text(bytes, trial.name);
      append_text(bytes, trial.format->name);
      bytes += bytes_of<float>(trial.importance);
    }
    folder_.put(options_.name + "-state", bytes);
  }

  // Returns the stage to go on from.
  int64_t restore() {
    const auto bytes = folder_.find<std::string>(options_.name + "-state");
    if (!bytes) return 0;
    ByteReader reader(*bytes);
    const auto stage = reader.number<int64_t>();
    if (feedback_ &&
        !feedback_rows_.has_reached(*feedback_parts_, feedback_->layerwise.text().all(), stage))
      return 0;
    if (!runs_.restore(reader.text(), stage)) return 0;
    while (reader.remaining() > 0) {
      const Tensor& tensor = plain_.tensor(std::string(reader.text()));
      Trial& trial = trials_.emplace_back(Trial{tensor.name, &format_named(reader.text()), {}});
      trial.importance.resize(RowSample::matrices_of(tensor).size() * tensor.columns());
      for (float& each : trial.importance) each = reader.number<float>();
    }
    return stage;
  }

  const Trials& wanted_;
  const Calibration& probe_;
  const TrialOptions& options_;
  WorkFolder own_folder_;
  WorkFolder& folder_;
  ModelData plain_;
  TextBatches text_;
  std::unique_ptr<TrialFeedback> feedback_;
  std::unique_ptr<GraphParts> feedback_parts_;
  TextRows feedback_rows_;
  Graph graph_;
  GraphParts parts_;
  PerturbedRuns runs_;
  std::deque<Trial> trials_;
  std::map<const Tensor*, size_t> run_of_;  // In this stage.
  int64_t stage_ = 0;
  Forecast forecast_;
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

Sensitivities measure_sensitivities(const ModelData& model, const Trials& trials,
                                    const Calibration& probe, const TrialOptions& options) {
  return Measurement(model, trials, probe, options).run();
}

Estimate estimate_trials(const ModelData& model, const Trials& trials, const Calibration& probe,
                         const TrialOptions& options, bool with_time) {
  return Measurement(model, trials, probe, options).estimate(with_time);
}

}  // namespace tileq
