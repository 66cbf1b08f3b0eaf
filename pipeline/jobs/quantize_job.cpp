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
  const RunOptions& run = options().run;
  // Damage would otherwise come out with fresh checksums. Ranks that each read a part of a tensor
  // could not check it as they go.
  if (leftovers_ != Leftovers::kNone && !options().dry_run) {
    checksums_ = check_now_or_later(model, options().input, run,
                                    run.ranks->count() == 1 ? memory_cap(run) : MemoryCap());
  }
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
    if (!run.ranks->is_first()) break;
    ModelData donor = open_and_warn(path, Need::kWholeFile, monitor_);
    concerning(path, [&] { donors_.emplace_back(std::move(donor), options().run.threads); });
  }
}

std::vector<QuantizeResult> QuantizeJob::run() {
  cap_ = memory_cap(options().run);
  Estimate estimate = needs();
  if (estimate.is_layerwise) {
    if (const auto shortage = cap_.shortage(estimate.memory_bytes - cap_.total(0)))
      monitor_.warn(*shortage);
  }
  if (!options().dry_run) check_disk(estimate);
  const std::unique_ptr<WorkFolder> folder = open_folder(estimate);
  for (const QuantizePlan& plan : plans_) estimate.disk_bytes += plan.file_bytes();
  // A budget's types come only after its trials.
  if (options().dry_run && measures_) monitor_.log("the job " + estimate_text(estimate));
  work_in(*folder, options().resume, monitor_, [&] {
    settle(*folder);
    if (!options().dry_run) write_all(*folder);
  });

  std::vector<QuantizeResult> results;
  for (const QuantizePlan& plan : plans_) {
    QuantizeResult& result = results.emplace_back(plan.result());
    result.reused = reuse_[plan.options().output].resumed;
    result.donated = reuse_[plan.options().output].donated;
    result.seconds = watch_.seconds();
    if (options().dry_run) result.estimate = estimate;
  }
  return results;
}

bool QuantizeJob::has_budget(const QuantizeSource& source) const {
  return std::ranges::any_of(plans_, [&](const QuantizePlan& plan) {
    return plan.source() == &source && plan.options().has_budget();
  });
}

std::vector<Output> QuantizeJob::outputs_of(const QuantizeSource& source) {
  std::vector<Output> outputs;
  for (QuantizePlan& plan : plans_) {
    if (plan.source() == &source) outputs.push_back(plan.output());
  }
  return outputs;
}

WriteOptions QuantizeJob::write_options(QuantizeSource& source) const {
  return {.threads = options().run.threads,
          .calibration = source.calibration(),
          .implied = source.implied(),
          .resumable = leftovers_ != Leftovers::kNone,
          .resume = options().resume,
          .circumstances = source.circumstances(),
          .hashes = &source.hashes(),
          .cap = cap_,
          .ranks = options().run.ranks};
}

// Without the outputs' room. A budget's tensors count as of the type that it starts from.
Estimate QuantizeJob::needs() {
  Estimate all;
  const auto add = [&](const Estimate& step) {
    all = {std::max(all.memory_bytes, step.memory_bytes), std::max(all.disk_bytes, step.disk_bytes),
           all.seconds + step.seconds, all.is_layerwise || step.is_layerwise};
  };
  for (QuantizeSource& source : sources_) {
    std::vector<Output> outputs = outputs_of(source);
    add(estimate_writing(source.model(), outputs, write_options(source), options().dry_run));
    if (!has_budget(source)) continue;
    if (const auto trials = source.trial_needs(cap_, options().dry_run)) {
      add(*trials);
      measures_ = true;
    }
  }
  return all;
}

// Otherwise an output claims its room only after a budget's trials, and then the rows need theirs.
void QuantizeJob::check_disk(const Estimate& needs) const {
  if (needs.disk_bytes == 0 || !options().run.ranks->is_first()) return;
  int64_t bytes = options().run.work_dir.empty() && !options().resume ? needs.disk_bytes : 0;
  for (const QuantizePlan& plan : plans_) {
    if (leftovers_ != Leftovers::kFinished || !std::filesystem::exists(plan.first_file()))
      bytes += plan.file_bytes();
  }
  check_room(options().output, bytes);
}

std::unique_ptr<WorkFolder> QuantizeJob::open_folder(const Estimate& needs) const {
  const RunOptions& run = options().run;
  if (options().dry_run && measures_) {
    return work_folder_named(
        "trials-" + run.ranks->from_first(hash_text(quick_hash(sources_[0].model()))), run,
        {.disk_bytes = needs.disk_bytes,
         .is_layerwise = !cap_.fits(needs.disk_bytes + needs.memory_bytes)},
        monitor_);
  }
  // Ranks may have left one, even if this run needs none.
  const bool is_needed = needs.is_layerwise || run.ranks->count() > 1 ||
                         std::filesystem::exists(work_path_of(options().output, run));
  return is_needed && !options().dry_run ? work_folder_of(options().output, run, needs.disk_bytes)
                                         : std::make_unique<WorkFolder>();
}

void QuantizeJob::settle(WorkFolder& folder) {
  for (QuantizeSource& source : sources_) {
    if (!has_budget(source)) continue;
    source.find_costs(
        {.cap = cap_, .checksums = &checksums_, .folder = &folder, .resume = options().resume});
  }
  for (QuantizePlan& plan : plans_) {
    if (plans_.size() > 1) monitor_.log("planning " + plan.options().output);
    plan.settle();
  }
  refuse_strangers();  // A budget may have changed the names of shards.
}

void QuantizeJob::write_all(WorkFolder& folder) {
  for (QuantizeSource& source : sources_) {
    std::vector<Output> outputs = outputs_of(source);
    std::deque<Donor> existing;
    auto output = outputs.begin();
    for (const QuantizePlan& plan : plans_) {
      if (plan.source() != &source) continue;
      if (auto file = existing_file(plan))
        output->existing = &existing.emplace_back(std::move(*file));
      ++output;
    }
    for (Output& each : outputs) {
      for (const Donor& donor : donors_) each.donors.push_back(&donor);
      for (const Donor& donor : existing) each.donors.push_back(&donor);
    }
    write(source, outputs, folder);
    for (const Output& each : outputs) reuse_[each.path] = each.reuse;
  }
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

void QuantizeJob::write(QuantizeSource& source, std::span<Output> outputs, WorkFolder& folder) {
  announce(source, outputs);
  const RescueScope rescue(monitor_, [&] { return resume_advice(outputs); });
  Progress progress{Stage::kWriting, 0, source.model().weights() * std::ssize(outputs)};
  monitor_.advance(progress);
  Coverage coverage;
  Forecast forecast;
  WriteOptions settings = write_options(source);
  settings.folder = &folder;
  settings.checksums = &checksums_;
  settings.forecast = &forecast;
  settings.on_step = [&] {
    progress.seconds_left = forecast.seconds_to_show();
    monitor_.advance(progress);
  };
  settings.progress = [&](int64_t weights) {
    progress.done += weights;
    settings.on_step();
  };
  settings.on_reused_layers = [&](int64_t layers) {
    monitor_.log(concat("reused the calibration of ", layers, " layers"));
  };
  settings.on_reused = [&] { report_reuse(outputs); };
  settings.on_calibrated = [&](const Coverage& seen) { coverage = seen; };
  try {
    write_quantized(source.model(), outputs, settings);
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
