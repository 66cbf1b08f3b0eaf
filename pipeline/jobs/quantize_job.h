#pragma once

#include "pipeline/jobs/quantize_plan.h"

namespace tileq {

// What a job leaves for, and takes from, other runs.
enum class Leftovers {
  kNone,
  kResumable,  // Partial files.
  kFinished,   // Also its outputs, where those exist already.
};

// Makes one or more files from a model: from the source to plans, which statistics then guide, and
// which are fitted as they are written.
class QuantizeJob {
 public:
  // The options may differ only in their outputs, types and sizes. Refuses bad usage.
  QuantizeJob(const std::vector<QuantizeOptions>& files, Leftovers leftovers, Monitor& monitor);

  // Refuses whatever can be refused before the long work. Unless the job leaves nothing, that
  // includes damage.
  void open(ModelData model);
  // A result for each file.
  std::vector<QuantizeResult> run();

  int64_t calibration_tokens() const;

 private:
  const QuantizeOptions& options() const { return plans_[0].options(); }
  void refuse_strangers() const;
  std::optional<Donor> existing_file(const QuantizePlan& plan) const;
  std::string resume_advice(std::span<const Output> outputs) const;
  void announce(const QuantizeSource& source, std::span<const Output> outputs) const;
  void report_reuse(std::span<const Output> outputs) const;
  bool has_budget(const QuantizeSource& source) const;
  std::vector<Output> outputs_of(const QuantizeSource& source);
  WriteOptions write_options(QuantizeSource& source) const;
  Estimate needs();
  void check_disk(const Estimate& needs) const;
  std::unique_ptr<WorkFolder> open_folder(const Estimate& needs) const;
  void settle(WorkFolder& folder);
  void write_all(WorkFolder& folder);
  void write(QuantizeSource& source, std::span<Output> outputs, WorkFolder& folder);

  Leftovers leftovers_;
  Monitor& monitor_;
  Stopwatch watch_;
  std::deque<QuantizePlan> plans_;
  std::deque<QuantizeSource> sources_;  // Recipes seldom need the model in different forms.
  std::deque<Donor> donors_;
  MemoryCap cap_;
  bool measures_ = false;  // Whether a budget needs trials.
  LateChecksums checksums_;
  std::map<std::filesystem::path, Reuse> reuse_;
};

}  // namespace tileq
