#include "pipeline/jobs/quantize_job.h"

#include "ggml/checksums.h"
#include "pipeline/quantize/partial_file.h"

namespace tileq {

QuantizeJob::QuantizeJob(const std::vector<QuantizeOptions>& files, Leftovers leftovers,
                         Monitor& monitor)
    : leftovers_(leftovers), monitor_(monitor) {
  for (const QuantizeOptions& each : files) plans_.emplace_back(each, monitor);
}

void QuantizeJob::open(ModelData model) {
  watch_ = {};
  for (const QuantizePlan& plan : plans_) {
    for (const std::string& path : plan.options().rule_files) model.files.emplace_back(path);
  }
  for (QuantizePlan& plan : plans_) {
    ModelData prepared = plan.prepare(model);
    const auto found = std::ranges::find_if(
        sources_, [&](const QuantizeSource& source) { return source.is_from(prepared); });
    plan.start(found != sources_.end()
                   ? *found
                   : sources_.emplace_back(std::move(prepared), options(), monitor_));
  }
  refuse_strangers();
  for (const std::string& path : options().donors) {
    ModelData donor = open_and_warn(path, Need::kWholeFile, monitor_);
    concerning(path, [&] { donors_.emplace_back(std::move(donor), options().run.threads); });
  }
}

std::vector<QuantizeResult> QuantizeJob::run() {
  for (QuantizePlan& plan : plans_) {
    if (plans_.size() > 1) monitor_.log("planning " + plan.options().output);
    plan.settle();
  }
  refuse_strangers();  // A budget may have changed the names of shards.
  std::map<std::filesystem::path, Reuse> reuse;
  for (QuantizeSource& source : sources_) {
    if (options().dry_run) break;
    std::vector<Output> outputs;
    std::deque<Donor> existing;
    for (QuantizePlan& plan : plans_) {
      if (plan.source() != &source) continue;
      Output& output = outputs.emplace_back(plan.output());
      if (auto file = existing_file(plan))
        output.existing = &existing.emplace_back(std::move(*file));
    }
    for (Output& output : outputs) {
      for (const Donor& donor : donors_) output.donors.push_back(&donor);
      for (const Donor& donor : existing) output.donors.push_back(&donor);
    }
    write(source, outputs);
    for (const Output& output : outputs) reuse[output.path] = output.reuse;
  }
  std::vector<QuantizeResult> results;
  for (const QuantizePlan& plan : plans_) {
    QuantizeResult& result = results.emplace_back(plan.result());
    result.reused = reuse[plan.options().output].resumed;
    result.donated = reuse[plan.options().output].donated;
    result.seconds = watch_.seconds();
  }
  return results;
}

int64_t QuantizeJob::calibration_tokens() const {
  const Calibration* calibration = sources_[0].calibration();
  return calibration == nullptr ? 0 : std::ssize(calibration->text.tokens);
}

// A ladder's names are not typed by its user, and others' files have the same ones.
void QuantizeJob::refuse_strangers() const {
  if (leftovers_ != Leftovers::kFinished || options().dry_run) return;
  for (const QuantizePlan& plan : plans_) {
    const std::filesystem::path path = plan.first_file();
    if (!std::filesystem::exists(path)) continue;
    concerning("a file is in the way", [&] {
      const Metadata keys = read_gguf(path).metadata;
      if (plan.fits_any() ? recipe_of(keys).empty() : keys.find(kChecksumsKey) == nullptr)
        fail(path.string(), " does not say that tileq made it; move it, or give another --name");
    });
  }
}

std::optional<Donor> QuantizeJob::existing_file(const QuantizePlan& plan) const {
  const std::filesystem::path first = plan.first_file();
  if (leftovers_ != Leftovers::kFinished || !plan.fits_any() || !std::filesystem::exists(first))
    return {};
  try {
    return Donor(read_gguf(first), options().run.threads);
  } catch (const Error& error) {
    monitor_.log(concat("replacing ", first.string(), ": ", error.what()));
    return {};
  }
}

std::string QuantizeJob::resume_advice(std::span<const Output> outputs) const {
  for (const Output& output : outputs) {
    if (leftovers_ == Leftovers::kNone || !has_earlier_work(output.path)) continue;
    return leftovers_ == Leftovers::kFinished
               ? "the same command goes on from here"
               : "--resume goes on from " + partial_path(output.path).string();
  }
  return "";
}

void QuantizeJob::announce(const QuantizeSource& source, std::span<const Output> outputs) const {
  if (!options().resume && !resume_advice(outputs).empty()) {
    monitor_.warn("starting afresh; --resume would have reused " +
                  partial_path(outputs[0].path).string());
  }
  monitor_.log(concat("writing ", outputs.size() > 1 ? concat(outputs.size(), " files of ") : "",
                      source.model().tensors().size(), " tensors with ", options().run.threads,
                      " threads and ", isa_name(default_isa()), " kernels"));
  if (const Calibration* calibration = source.calibration()) {
    monitor_.log(concat("calibrating on ", calibration->text.count(), " chunks of ",
                        calibration->text.context, " tokens"));
  }
}

void QuantizeJob::report_reuse(std::span<const Output> outputs) const {
  Reuse sum;
  size_t tensors = 0;
  for (const Output& output : outputs) {
    sum.resumed += output.reuse.resumed;
    sum.donated += output.reuse.donated;
    tensors += output.quantization.conversions().size();
  }
  if (options().resume) monitor_.log(concat("reused ", sum.resumed, " of ", tensors, " tensors"));
  if (donors_.empty() && sum.donated == 0) return;
  monitor_.log(concat("took over ", sum.donated, " of ", tensors, " tensors"));
  if (sum.donated + sum.resumed == 0) {
    monitor_.warn(
        "no donor has a tensor of the same source, type, effort, imatrix and calibration");
  }
}

void QuantizeJob::write(QuantizeSource& source, std::span<Output> outputs) {
  announce(source, outputs);
  const RescueScope rescue(monitor_, [&] { return resume_advice(outputs); });
  Progress progress{Stage::kWriting, 0, source.model().weights() * std::ssize(outputs)};
  monitor_.advance(progress);
  const auto on_weights = [&](int64_t weights) {
    progress.done += weights;
    monitor_.advance(progress);
  };
  Coverage coverage;
  try {
    write_quantized(source.model(), outputs,
                    {.threads = options().run.threads,
                     .calibration = source.calibration(),
                     .implied = source.implied(),
                     .resumable = leftovers_ != Leftovers::kNone,
                     .resume = options().resume,
                     .circumstances = source.circumstances(),
                     .hashes = &source.hashes(),
                     .progress = on_weights,
                     .on_reused = [&] { report_reuse(outputs); },
                     .on_calibrated = [&](const Coverage& seen) { coverage = seen; }});
  } catch (const std::exception&) {
    const std::string advice = resume_advice(outputs);
    if (progress.done > 0 && !advice.empty()) monitor_.log(advice);
    throw;
  }
  monitor_.finish(Stage::kWriting);
  for (const Output& output : outputs) {
    if (output.reuse.shared == 0) continue;
    monitor_.log(concat(output.path.string(), " has ", output.reuse.shared,
                        " tensors that were fitted for another file"));
  }
  report_coverage(coverage, monitor_);
}

}  // namespace tileq
