#include "pipeline/jobs/quantize_source.h"

#include "base/output_file.h"
#include "ggml/checksums.h"
#include "pipeline/jobs/quantize_inputs.h"
#include "pipeline/quantize/padding.h"
#include "pipeline/quantize/prior.h"
#include "pipeline/quantize/provenance.h"

namespace tileq {

QuantizeSource::QuantizeSource(ModelData model, const QuantizeOptions& options, Monitor& monitor)
    : options_(options),
      monitor_(monitor),
      layout_(layout_of(model)),
      model_(std::move(model)),
      hashes_(model_, options.run.threads) {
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
  if (!path.empty() && !std::filesystem::exists(path)) check_writable(path, model_.files);
}

TypeCosts& QuantizeSource::type_costs() {
  if (type_costs_) return *type_costs_;
  Trials trials = possible_trials(model_);
  ImpliedCovariance::Importances known = importances();
  Hasher inputs;
  for (auto& [name, importance] : trials) inputs.add(importance = std::move(known[name]));
  std::filesystem::path path = options_.sensitivities;
  if (!path.empty()) {
    inputs.add(concat(TILEQ_VERSION, ' ', hashes_.whole(), ' ', options_.run.backend, ' ',
                      calibration_ ? options_.run.precision : "", ' ',
                      model_.metadata.integer("tokenizer.ggml.bos_token_id", 0, INT32_MAX, 0)));
  }
  if (calibration_)
    inputs.add(concat(hash_of(calibration_->text), ' ', calibration_->text.context));
  if (std::filesystem::is_directory(path)) path /= hash_text(inputs.hash()) + ".sensitivities";

  Sensitivities sensitivities;
  if (std::filesystem::exists(path)) {
    sensitivities = read_sensitivities(path, inputs.hash());
    monitor_.log("taking the sensitivities from " + path.string());
  } else {
    sensitivities = measure(trials);
    if (!path.empty()) write_sensitivities(sensitivities, inputs.hash(), path);
    monitor_.finish(Stage::kMeasuring);
  }
  return type_costs_.emplace(model_, std::move(sensitivities),
                             EncodeOptions{.effort = options_.effort}, options_.run.threads);
}

Sensitivities QuantizeSource::measure(const Trials& trials) {
  // Rounded activations would drown what one tensor changes.
  RunOptions run = options_.run;
  run.precision = "exact";
  const std::unique_ptr<Backend> backend = open_backend(run, model_, monitor_);
  monitor_.log("measuring each tensor's sensitivity, on " +
               (calibration_ ? options_.calibration.file : "a text that the model writes"));
  const Calibration probe{
      calibration_ ? probe_from(calibration_->text) : probe_written_by(model_, *backend), *backend,
      run.threads};
  const auto progress = [&](int64_t done, int64_t total) {
    monitor_.advance({Stage::kMeasuring, done, total});
  };
  return measure_sensitivities(model_, trials, probe,
                               {.calibration = calibration(), .progress = progress});
}

}  // namespace tileq
