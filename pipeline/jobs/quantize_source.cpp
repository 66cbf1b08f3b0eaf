#include "pipeline/jobs/quantize_source.h"

#include "base/output_file.h"
#include "ggml/checksums.h"
#include "pipeline/jobs/quantize_inputs.h"
#include "pipeline/quantize/padding.h"
#include "pipeline/quantize/prior.h"
#include "pipeline/quantize/probe.h"
#include "pipeline/quantize/provenance.h"

namespace tileq {

QuantizeSource::QuantizeSource(ModelData model, const QuantizeOptions& options, Monitor& monitor)
    : options_(options), monitor_(monitor), layout_(layout_of(model)), model_(std::move(model)) {
  if (!options.imatrix.empty()) {
    imatrix_ = load_imatrix(options, model_, monitor);
    model_.files.emplace_back(options.imatrix);
  }
  if (!options.calibration.file.empty()) {
    if (imatrix_) monitor.warn("--calibration takes the place of the imatrix");
    imatrix_.reset();
    Chunks text = load_calibration_text(options, model_, monitor);
    backend_ = open_backend(options.run, model_, monitor);
    calibration_.emplace(Calibration{std::move(text), *backend_, options.run.threads,
                                     cpu_options(options.run).precision});
    model_.files.emplace_back(options.calibration.file);
  }
  if (options.pad_feed_forward) {
    if (imatrix_) pad_imatrix(model_, *imatrix_);
    model_ = with_padded_feed_forward(model_, monitor);
  }
  hashes_ = std::make_unique<ModelHashes>(model_, options.run.threads,
                                          !options.run.ignore_checksums && !options.dry_run);
  if (imatrix_) implied_.emplace(model_, importances(), options.effort);
}

std::string QuantizeSource::layout_of(const ModelData& model) {
  std::string layout;
  for (const Tensor& tensor : model.tensors())
    layout += concat(tensor.name, ' ', tensor.format->name, ' ', shape_text(tensor.shape), '\n');
  return layout;
}

void QuantizeSource::guide(Quantization& quantization) const {
  if (imatrix_) apply_imatrix(*imatrix_, options_, quantization);
  if (!calibration_) guess_output_importance(model_, quantization);
}

ImpliedCovariance::Importances QuantizeSource::importances() const {
  Quantization guided(model_, {.preset = preset_named("COPY")}, {});
  guide(guided);
  ImpliedCovariance::Importances all;
  for (Conversion& each : guided.conversions())
    all[each.source.name] = std::move(each.guidance.importance);
  return all;
}

// Only running the model depends on how it is computed.
std::string QuantizeSource::circumstances() const {
  if (!calibration_) return TILEQ_VERSION;
  return concat(TILEQ_VERSION, ' ', options_.run.backend, ' ', options_.run.precision, ' ',
                isa_name(default_isa()));
}

void QuantizeSource::check_sensitivities() const {
  const std::filesystem::path path = options_.sensitivities;
  if (!path.empty() && !std::filesystem::exists(path) && options_.run.ranks->is_first())
    check_writable(path, model_.files);
}

Trials QuantizeSource::trials() const {
  Trials trials = possible_trials(model_);
  ImpliedCovariance::Importances known = importances();
  for (auto& [name, importance] : trials) importance = std::move(known[name]);
  return trials;
}

uint64_t QuantizeSource::trial_inputs(const Trials& trials) {
  hashes_->share(*options_.run.ranks);
  Hasher inputs;
  for (const auto& entry : trials) inputs.add(entry.second);
  inputs.add(concat(TILEQ_VERSION, ' ', hashes_->whole(), ' ', options_.run.backend, ' ',
                    model_.metadata.integer("tokenizer.ggml.bos_token_id", 0, INT32_MAX, 0)));
  if (const std::optional<Chunks> probe = given_probe()) inputs.add(probe->tokens);
  if (calibration_) {
    inputs.add(concat(hash_of(calibration_->text), ' ', calibration_->text.context, ' ',
                      options_.run.precision));
  }
  return inputs.hash();
}

std::filesystem::path QuantizeSource::sensitivities_path(uint64_t inputs) const {
  const std::filesystem::path path = options_.sensitivities;
  return std::filesystem::is_directory(path) ? path / (hash_text(inputs) + ".sensitivities") : path;
}

// Rounded activations would drown what one tensor changes.
std::unique_ptr<Backend> QuantizeSource::trial_backend(Monitor& monitor) const {
  RunOptions run = options_.run;
  run.precision = "exact";
  return open_backend(run, model_, monitor);
}

std::optional<Chunks> QuantizeSource::given_probe() const {
  return calibration_ ? probe_from(calibration_->text) : built_in_probe(model_);
}

std::optional<Estimate> QuantizeSource::trial_needs(const MemoryCap& cap, bool with_time) {
  const Trials wanted = trials();
  if (!options_.sensitivities.empty()) {
    const bool is_kept = std::filesystem::exists(sensitivities_path(trial_inputs(wanted)));
    if (options_.run.ranks->holds_for_first(is_kept)) return {};
  }
  Monitor quiet;
  const std::unique_ptr<Backend> backend = trial_backend(quiet);
  const std::optional<Chunks> text = given_probe();
  const Calibration probe{text.value_or(blank_probe(model_)), *backend, options_.run.threads};
  Estimate needs =
      estimate_trials(model_, wanted, probe, {.calibration = calibration(), .cap = cap}, with_time);
  if (!text) needs.memory_bytes = std::max(needs.memory_bytes, cap.total(model_.bytes()));
  return needs;
}

// Only the first rank measures, since each layer's trials need all of the layer before.
void QuantizeSource::find_costs(TrialOptions options) {
  Ranks& ranks = *options_.run.ranks;
  WorkFolder& folder = *options.folder;
  const Trials wanted = trials();
  const uint64_t inputs = trial_inputs(wanted);
  const std::filesystem::path path = sensitivities_path(inputs);
  options.name = "trials-" + hash_text(inputs);
  const std::string result_name = "sensitivities-" + hash_text(inputs);

  std::string packed;
  if (ranks.is_first() && std::filesystem::exists(path)) {
    packed = pack_sensitivities(read_sensitivities(path, inputs));
    monitor_.log("taking the sensitivities from " + path.string());
  } else if (ranks.is_first()) {
    if (options.resume) packed = folder.find<std::string>(result_name).value_or("");
    if (!packed.empty()) monitor_.log("reused the sensitivities");
    if (packed.empty()) {
      packed = pack_sensitivities(measure(wanted, options));
      folder.put(result_name, packed);
    }
    folder.flush();
    for (const std::string& name : folder.names(options.name)) folder.remove(name);
    if (!path.empty()) write_sensitivities(unpack_sensitivities(packed), inputs, path);
    monitor_.finish(Stage::kMeasuring);
  }
  type_costs_ =
      std::make_unique<TypeCosts>(model_, unpack_sensitivities(ranks.from_first(packed)),
                                  EncodeOptions{.effort = options_.effort}, options_.run.threads);
}

Sensitivities QuantizeSource::measure(const Trials& trials, TrialOptions options) {
  const std::unique_ptr<Backend> backend = trial_backend(monitor_);
  const std::optional<Chunks> text = given_probe();
  monitor_.log("measuring each tensor's sensitivity, on " +
               (calibration_ ? options_.calibration.file
                : text       ? "a built-in text"
                             : "a text that the model writes"));
  const Calibration probe{text ? *text : probe_written_by(model_, *backend), *backend,
                          options_.run.threads};
  options.calibration = calibration();
  options.progress = [&](const Progress& progress) { monitor_.advance(progress); };
  options.on_reused_layers = [&](int64_t layers) {
    monitor_.log(concat("reused the trials of ", layers, " layers"));
  };
  Sensitivities result = measure_sensitivities(model_, trials, probe, options);
  refuse_changes(model_);
  return result;
}

}  // namespace tileq
