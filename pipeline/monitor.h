// How a job tells its caller what it is doing. The pipeline itself never prints.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "pipeline/evaluate/statistics.h"

namespace tileq {

enum class Stage {
  kMeasuring,    // A budget's trials, in layers.
  kWriting,      // In weights. Calibration goes on as the tensors are written.
  kCollecting,   // An imatrix, in chunks.
  kScoring,      // Perplexity, in chunks.
  kComparing,    // One quant of several, in chunks.
  kGenerating,   // In tokens. It may end before the total.
  kDownloading,  // A model from the hub, in bytes.
  kSweeping,     // A text through a model that is larger than memory, in layers.
};

// Such as "writing".
const char* stage_name(Stage stage);

struct Progress {
  Stage stage;
  int64_t done;
  int64_t total;
  Mean loss{};  // Of the tokens that this stage has scored so far, if any.
  // Only where the steps take unequal times, so that `done` would mislead.
  std::optional<double> seconds_left{};
};

// Its functions are called on the thread that called the job, and by default do nothing.
//
// To stop a job, throw Cancelled from one of them, or run the job in a CancelScope, which is
// noticed between these calls too. Finished work is kept for --resume either way.
class Monitor {
 public:
  virtual ~Monitor() = default;

  // Either may hold text from a model's files.
  virtual void log(const std::string& /*line*/) {}
  virtual void warn(const std::string& /*sentence*/) {}

  // Called as a stage starts, and after each of its steps.
  virtual void advance(const Progress& /*progress*/) {}
  // The stage has succeeded, and its file, if it has one, is in place.
  virtual void finish(Stage /*stage*/) {}

  // A part of the result that should not wait for the end: the next piece of a generated text, or
  // the rules that a budget has chosen.
  virtual void output(std::string_view /*text*/) {}

  // For a caller whose process may end without unwinding, as on a signal. It should first call the
  // latest of these that is not empty, from any thread, holding lock_drafts(). That saves the work
  // so far, and returns advice for going on.
  using Rescue = std::function<std::string()>;
  virtual void set_rescue(const Rescue& /*rescue*/) {}
};

// Offers a rescue for as long as it lives.
class RescueScope {
 public:
  RescueScope(Monitor& monitor, const Monitor::Rescue& rescue) : monitor_(monitor) {
    monitor.set_rescue(rescue);
  }
  ~RescueScope() { monitor_.set_rescue({}); }
  RescueScope(const RescueScope&) = delete;
  RescueScope& operator=(const RescueScope&) = delete;

 private:
  Monitor& monitor_;
};

// Such as "4.37 GiB".
std::string size_text(int64_t bytes);
// Such as "40 s", "12 min" or "3.5 h".
std::string duration_text(double seconds);

}  // namespace tileq
