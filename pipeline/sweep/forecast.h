// How long a job will take. Its work is of a few kinds, such as loading bytes or fitting weights to
// one type. Each kind is timed on a small sample at first, and then by the job itself.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "pipeline/evaluate/statistics.h"

namespace tileq {

struct Work {
  std::string kind;
  double units = 0;
  std::function<double()> sample{};  // The seconds that a unit takes.
};

class Forecast {
 public:
  void plan(const Work& work);
  // The time since the last of these calls, or since resume(), went into this work.
  void done(const Work& work, double fraction = 1);
  // The time since then went into nothing that was planned.
  void resume() { since_done_ = {}; }

  double seconds_left();
  // For a progress bar. A job's first moments get none, since samples would slow a short one.
  std::optional<double> seconds_to_show();

 private:
  struct Kind {
    std::function<double()> sample;
    std::optional<double> sampled;
    double planned = 0;
    double done = 0;
    double seconds = 0;
  };

  std::map<std::string, Kind> kinds_;
  Stopwatch since_done_;
  Stopwatch age_;
};

// What --dry-run tells of a job.
struct Estimate {
  int64_t memory_bytes = 0;  // Of each process, at its peak.
  int64_t disk_bytes = 0;    // The outputs, and the work folder at its fullest.
  double seconds = 0;
  bool is_layerwise = false;
};

// Such as "needs 1.62 GiB of memory and 3.10 GiB of disk, and about 4 min, layer by layer".
std::string estimate_text(const Estimate& estimate);

}  // namespace tileq
