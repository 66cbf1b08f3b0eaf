#include "pipeline/jobs/quantize.h"

#include "base/letters.h"
#include "models/random_model.h"
#include "models/text/text.h"
#include "pipeline/hub.h"
#include "pipeline/jobs/quantize_inputs.h"
#include "pipeline/jobs/quantize_report.h"
#include "pipeline/quantize/interleaving.h"
#include "pipeline/quantize/lossless.h"
#include "pipeline/quantize/overrides.h"
#include "pipeline/quantize/padding.h"
#include "pipeline/quantize/partial_file.h"
#include "pipeline/quantize/prior.h"
#include "pipeline/quantize/splitting.h"
#include "pipeline/quantize/target.h"
#include "pipeline/quantize/write.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

enum class Leftovers { kNone, kResumable };

// From the source to a plan, which statistics then guide, and which is fitted as it is written.
class QuantizeJob {
 public:
  // Refuses bad usage, so that no source need be read for that.
  QuantizeJob(const QuantizeOptions& options, Leftovers leftovers, Monitor& monitor)
      : options_(options),
        is_resumable_(leftovers == Leftovers::kResumable),
        monitor_(monitor),
        recipe_(parse_recipe(options, monitor)),
        overrides_(parse_overrides(options.run.overrides)) {
    if (options.repack) as_usage([&] { repacker_.emplace(options.type, options.repack_patterns); });
  }

  QuantizeResult run(ModelData source) {
    const Stopwatch watch;
    const SplitOptions& split = options_.split;
    const Splitting splitting(source, split.keep_split, static_cast<int64_t>(split.shard_bytes),
                              split.shard_tensors);
    prepare_source(std::move(source));
    load_statistics();
    if (options_.pad_feed_forward) pad();
    plan();
    // A budget may change the number of shards, but most of what stops a file is the same for all.
    if (!options_.dry_run) check_output(splitting.shards(quantization_->result()));
    if (options_.has_budget()) meet_budget(splitting);
    const Shards shards = splitting.shards(quantization_->result());
    report_plan(*quantization_, recipe_, source_, monitor_);
    if (imatrix_) report_gaps(*quantization_, monitor_);
    report_shards(*quantization_, shards, options_, monitor_);
    if (!options_.dry_run) write(shards);

    QuantizeResult result = summarize(*quantization_, source_, shards, options_.output);
    result.is_dry_run = options_.dry_run;
    result.rules = rules_text(recipe_.budgeted);
    result.reused = reused_;
    result.seconds = watch.seconds();
    return result;
  }

 private:
  void prepare_source(ModelData source) {
    for (const Override& each : overrides_) each.apply(source.metadata);
    if (options_.engine.empty()) recipe_.engine = default_engine(recipe_, source);
    source_ =
        repacked_for(recipe_, options_.has_budget(), with_gates_fused(std::move(source), recipe_),
                     options_.run.threads, monitor_);
    if (repacker_) recipe_.repacked = repacker_->choose(source_, monitor_);
    for (const std::string& path : options_.rule_files) source_.files.emplace_back(path);
  }

  void load_statistics() {
    if (!options_.imatrix.empty()) {
      imatrix_ = load_imatrix(options_, source_, monitor_);
      source_.files.emplace_back(options_.imatrix);
    }
    if (options_.calibration.file.empty()) return;
    if (imatrix_) monitor_.warn("--calibration takes the place of the imatrix");
    imatrix_.reset();
    calibration_.emplace(Calibration{load_calibration_text(options_, source_, monitor_), backend(),
                                     options_.run.threads});
    source_.files.emplace_back(options_.calibration.file);
  }

  void pad() {
    if (imatrix_) pad_imatrix(source_, *imatrix_);
    source_ = with_padded_feed_forward(source_, monitor_);
  }

  const Backend& backend() {
    if (!backend_) backend_ = open_backend(options_.run, source_, monitor_);
    return *backend_;
  }
  const Calibration* calibration() const { return calibration_ ? &*calibration_ : nullptr; }

  void plan() {
    quantization_ =
        std::make_unique<Quantization>(source_, recipe_, EncodeOptions{.effort = options_.effort});
    if (options_.hide_imatrix || recipe_.guided) {
      for (const char* key : {"file", "dataset", "entries_count", "chunks_count"})
        quantization_->metadata().erase(concat("quantize.imatrix.", key));
    }
    if (imatrix_) apply_imatrix(*imatrix_, options_, *quantization_);
    if (!calibration_) guess_output_importance(source_, *quantization_);
    for (const Override& each : overrides_) each.apply(quantization_->metadata());
  }

  void check_output(const Shards& shards) const {
    const fs::path first = shard_paths(options_.output, shards)[0];
    Inputs(source_.files).refuse(first);
    OutputFile(first, options_.output, 0).discard();
  }

  void meet_budget(const Splitting& splitting) {
    Target target{options_.target_bits, static_cast<int64_t>(options_.target_bytes)};
    target.shards = splitting.most_shards(source_, target.file_bytes);
    for (const Conversion& each : quantization_->conversions()) {
      if (each.type.is_open) check_requantizing(recipe_, each.source);
    }
    TargetSearch search(*quantization_, *base_type(recipe_), target);
    const Backend& device = backend();
    monitor_.log("measuring each tensor's sensitivity, on " +
                 (calibration_ ? options_.calibration.file : "a text that the model writes"));
    recipe_.budgeted = search.choose(source_, device, calibration(), options_.run.threads,
                                     [&](int64_t done, int64_t total) {
                                       monitor_.advance({Stage::kMeasuring, done, total});
                                     });
    monitor_.finish(Stage::kMeasuring);
    if (base_type(recipe_)->is_interleaved()) {
      for (auto& [name, format] : recipe_.budgeted)
        format = &interleaved_if_possible(*format, source_.tensor(name));
    }
    if (!search.landed())
      monitor_.warn("no choice of types for these few tensors comes within 1% of the target");
    monitor_.output(rules_text(recipe_.budgeted));
    plan();
  }

  bool can_resume() const { return is_resumable_ && has_earlier_work(options_.output); }
  std::string partial_name() const { return partial_path(options_.output); }
  std::string resume_advice() const { return "--resume goes on from " + partial_name(); }
  std::string_view isa() const { return isa_name(quantization_->options().isa); }

  // Only running the model depends on how it is computed.
  std::string circumstances() const {
    if (!calibration_) return TILEQ_VERSION;
    return concat(TILEQ_VERSION, ' ', options_.run.backend, ' ', options_.run.precision, ' ',
                  isa());
  }

  void announce_writing() const {
    if (!options_.resume && can_resume())
      monitor_.warn("starting afresh; --resume would have reused " + partial_name());
    monitor_.log(concat("writing ", source_.tensors().size(), " tensors with ",
                        options_.run.threads, " threads and ", isa(), " kernels"));
    if (calibration_) {
      monitor_.log(concat("calibrating on ", calibration_->text.count(), " chunks of ",
                          calibration_->text.context, " tokens"));
    }
  }

  void write(const Shards& shards) {
    announce_writing();
    const RescueScope rescue(monitor_, [&] { return can_resume() ? resume_advice() : ""; });
    Progress progress{Stage::kWriting, 0, source_.weights()};
    monitor_.advance(progress);
    const auto on_weights = [&](int64_t weights) {
      progress.done += weights;
      monitor_.advance(progress);
    };
    const auto on_reused = [&](int64_t tensors) {
      reused_ = tensors;
      monitor_.log(concat("reused ", tensors, " of ", source_.tensors().size(), " tensors"));
    };
    Coverage coverage;
    try {
      write_quantized(source_, *quantization_, options_.output,
                      {.threads = options_.run.threads,
                       .calibration = calibration(),
                       .resumable = is_resumable_,
                       .resume = options_.resume,
                       .circumstances = circumstances(),
                       .shards = shards,
                       .progress = on_weights,
                       .on_reused = on_reused,
                       .on_calibrated = [&](const Coverage& seen) { coverage = seen; }});
    } catch (const std::exception&) {
      if (progress.done > 0 && can_resume()) monitor_.log(resume_advice());
      throw;
    }
    monitor_.finish(Stage::kWriting);
    report_coverage(coverage, monitor_);
  }

  const QuantizeOptions& options_;
  bool is_resumable_;
  Monitor& monitor_;
  Recipe recipe_;
  std::vector<Override> overrides_;
  std::optional<Repacker> repacker_;
  ModelData source_;
  std::optional<Imatrix> imatrix_;
  std::unique_ptr<Backend> backend_;
  std::optional<Calibration> calibration_;
  std::unique_ptr<Quantization> quantization_;
  int64_t reused_ = 0;
};

ModelData open_source(const QuantizeOptions& options, Monitor& monitor) {
  ModelData source = open_and_warn(options.input, Need::kWholeFile, monitor);
  // Damage would otherwise come out with fresh checksums.
  if (!options.dry_run) refuse_damage(source, options.input, options.run);
  return source;
}

// llama.cpp's converter takes a folder, or a name with a place for the type.
std::string converted_name(const ConvertOptions& options, const ModelData& source) {
  const Tensor* embeddings = source.find("token_embd.weight");
  const std::string type = to_lower(
      options.type == "auto" && embeddings != nullptr ? embeddings->format->name : options.type);
  if (const auto hub = hub_name(options.input);
      hub && (options.output.empty() || fs::is_directory(options.output))) {
    return fs::path(options.output) / concat(hub->title(), '-', type, ".gguf");
  }
  const fs::path name = options.output.empty() ? options.input : options.output;
  if (fs::is_directory(name)) return name / concat("ggml-model-", type, ".gguf");
  return replace_all(replace_all(name.string(), "{ftype}", type), "{outtype}", type);
}

// Noise with its matrices already in the types that the recipe gives them.
ModelData in_chosen_types(const ModelData& noise, Recipe recipe, int threads) {
  recipe.engine = default_engine(recipe, noise);
  ModelData model;
  model.metadata = noise.metadata;
  for (const Tensor& tensor : noise.tensors()) {
    const Format& format = *choose_type(recipe, noise, tensor).format;
    model.add(format.is_coded() ? encoded_by_sampling(tensor, format, threads) : tensor);
  }
  return model;
}

}  // namespace

std::string default_output(const std::string& input, const std::string& type) {
  const std::string_view name = as_usage([&] { return preset_named(type); }).name;
  const std::string ending = concat('-', name.empty() ? "COPY" : name, ".gguf");
  if (const auto hub = hub_name(input)) return hub->title() + ending;
  const fs::path folder = fs::is_directory(input) ? fs::path(input) : fs::path(input).parent_path();
  return folder / ("ggml-model" + ending);
}

QuantizeResult quantize_model(const QuantizeOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.type.empty() && !options.repack) throw UsageError("TYPE is required");
  QuantizeJob job(options, Leftovers::kResumable, monitor);
  return job.run(open_source(options, monitor));
}

QuantizeResult convert_model(const ConvertOptions& options, Monitor& monitor) {
  check_options(options);
  QuantizeOptions settings{.input = options.input,
                           .type = options.type == "auto" ? "COPY" : options.type,
                           .run = options.run,
                           .dry_run = options.dry_run,
                           .pure = true,
                           .split = options.split};
  ModelData source = open_source(settings, monitor);
  if (options.type == "auto")
    source = repacked_for_engines(std::move(source), options.run.threads, monitor);
  settings.output = converted_name(options, source);
  return QuantizeJob(settings, Leftovers::kNone, monitor).run(std::move(source));
}

QuantizeResult write_speed_model(const SpeedModelOptions& options, Monitor& monitor) {
  check_options(options);
  QuantizeOptions settings{.output = options.output,
                           .type = options.type,
                           .run = options.run,
                           .pure = true,
                           .rules = options.rules};
  const Format* format = parse_recipe(settings, monitor).preset.format;
  if (format != nullptr && format->is_coded() && options.rules.empty())
    settings.output_type = "Q6_K";
  if (options.experts && !options.architecture.empty())
    throw UsageError("--experts and --architecture both choose the model; give one of them");
  const std::string& usual = usual_speed_architecture(options.experts).name;
  const ModelData noise =
      speed_model_of(options.architecture.empty() ? usual : options.architecture);
  return QuantizeJob(settings, Leftovers::kNone, monitor)
      .run(in_chosen_types(noise, parse_recipe(settings, monitor), options.run.threads));
}

}  // namespace tileq
