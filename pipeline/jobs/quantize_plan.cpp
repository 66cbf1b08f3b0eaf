#include "pipeline/jobs/quantize_plan.h"

#include "pipeline/jobs/quantize_inputs.h"
#include "pipeline/jobs/quantize_report.h"
#include "pipeline/quantize/lossless.h"

namespace tileq {

QuantizePlan::QuantizePlan(QuantizeOptions options, Monitor& monitor)
    : options_(std::move(options)),
      monitor_(monitor),
      recipe_(parse_recipe(options_, monitor)),
      overrides_(parse_overrides(options_.run.overrides)) {
  if (options_.repack)
    as_usage([&] { repacker_.emplace(options_.type, options_.repack_patterns); });
}

ModelData QuantizePlan::prepare(ModelData model) {
  const SplitOptions& split = options_.split;
  splitting_ = std::make_unique<Splitting>(
      model, split.keep_split, static_cast<int64_t>(split.shard_bytes), split.shard_tensors);
  for (const Override& each : overrides_) each.apply(model.metadata);
  if (options_.engine.empty()) recipe_.engine = default_engine(recipe_, model);
  model = repacked_for(recipe_, options_.has_budget(), with_gates_fused(std::move(model), recipe_),
                       options_.run.threads, monitor_);
  if (repacker_) recipe_.repacked = repacker_->choose(model, monitor_);
  return model;
}

void QuantizePlan::start(QuantizeSource& source) {
  source_ = &source;
  choose_types();
  // A budget may change the number of shards, but most of what stops a file is the same for all.
  if (!options_.dry_run && options_.run.ranks->is_first()) {
    const std::filesystem::path first = first_file();
    Inputs(source.model().files).refuse(first);
    OutputFile(first, options_.output, 0).discard();
  }
  if (!options_.has_budget()) return;
  Target target{options_.target_bits, static_cast<int64_t>(options_.target_bytes)};
  target.shards = splitting_->most_shards(source.model(), target.file_bytes);
  for (const Conversion& each : quantization_->conversions()) {
    if (each.type.is_open) check_requantizing(recipe_, each.source);
  }
  search_.emplace(*quantization_, *base_type(recipe_), target);
  if (!options_.sensitivities.empty() &&
      std::filesystem::weakly_canonical(options_.sensitivities) ==
          std::filesystem::weakly_canonical(options_.output)) {
    throw UsageError("--sensitivities names the output");
  }
  source.check_sensitivities();
}

void QuantizePlan::settle() {
  const ModelData& model = source_->model();
  if (search_) {
    recipe_.budgeted = search_->choose(source_->type_costs());
    if (base_type(recipe_)->is_interleaved()) {
      for (auto& [name, format] : recipe_.budgeted)
        format = &interleaved_if_possible(*format, model.tensor(name));
    }
    if (!search_->landed())
      monitor_.warn("no choice of types for these few tensors comes within 1% of the target");
    monitor_.output(rules_text(recipe_.budgeted));
    choose_types();
  }
  report_plan(*quantization_, recipe_, model, monitor_);
  if (source_->imatrix() != nullptr) report_gaps(*quantization_, monitor_);
  report_shards(*quantization_, shards_, options_, monitor_);
}

int64_t QuantizePlan::file_bytes() const {
  if (!search_ || !recipe_.budgeted.empty())
    return GgufWriter(quantization_->result(), shards_).total_bytes();
  return static_cast<int64_t>(options_.target_bytes +
                              options_.target_bits / 8 *
                                  static_cast<double>(source_->model().weights()));
}

bool QuantizePlan::fits_any() const {
  return std::ranges::any_of(quantization_->conversions(), &Conversion::is_fitted);
}

std::string QuantizePlan::method() const {
  const bool has_imatrix = source_->imatrix() != nullptr;
  if (has_imatrix && options_.hide_imatrix) return "";
  const char* fit = source_->calibration() != nullptr ? "calibration"
                    : has_imatrix                     ? "imatrix"
                                                      : "plain";
  return concat(fit, options_.has_budget() ? ", budget" : "");
}

void QuantizePlan::choose_types() {
  quantization_ = std::make_unique<Quantization>(source_->model(), recipe_,
                                                 EncodeOptions{.effort = options_.effort});
  if (options_.hide_imatrix || recipe_.guided) {
    for (const char* key : {"file", "dataset", "entries_count", "chunks_count"})
      quantization_->metadata().erase(concat("quantize.imatrix.", key));
  }
  source_->guide(*quantization_);
  const Calibration* calibration = source_->calibration();
  record_provenance({method(), options_.effort, recipe_words(recipe_, options_),
                     calibration != nullptr ? &calibration->text : nullptr},
                    *quantization_);
  for (const Override& each : overrides_) each.apply(quantization_->metadata());
  shards_ = splitting_->shards(quantization_->result());
}

QuantizeResult QuantizePlan::result() const {
  QuantizeResult result = summarize(*quantization_, source_->model(), shards_, options_.output);
  result.is_dry_run = options_.dry_run;
  result.rules = rules_text(recipe_.budgeted);
  result.recipe = recipe_words(recipe_, options_);
  return result;
}

}  // namespace tileq
