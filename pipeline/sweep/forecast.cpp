#include "pipeline/sweep/forecast.h"

#include <fmt/format.h>

#include "pipeline/monitor.h"

namespace tileq {

void Forecast::plan(const Work& work) {
  Kind& kind = kinds_[work.kind];
  if (!kind.sample) kind.sample = work.sample;
  kind.planned += work.units;
}

void Forecast::done(const Work& work, double fraction) {
  Kind& kind = kinds_[work.kind];
  kind.done += work.units * fraction;
  kind.seconds += since_done_.seconds();
  resume();
}

double Forecast::seconds_left() {
  const Stopwatch sampling;
  double seconds = 0;
  for (auto& [name, kind] : kinds_) {
    if (kind.done >= kind.planned) continue;
    // A kind's first few steps may be unlike the rest.
    const bool is_known = kind.done > kind.planned / 50 || kind.seconds > 10;
    if (!is_known && !kind.sampled && kind.sample) kind.sampled = kind.sample();
    seconds += (kind.planned - kind.done) *
               (is_known && kind.done > 0 ? kind.seconds / kind.done : kind.sampled.value_or(0));
  }
  since_done_.leave_out(sampling);
  return seconds;
}

std::optional<double> Forecast::seconds_to_show() {
  return kinds_.empty() || age_.seconds() < 1 ? std::nullopt : std::optional(seconds_left());
}

std::string estimate_text(const Estimate& estimate) {
  return fmt::format("needs {} of memory and {} of disk, and about {}{}",
                     size_text(estimate.memory_bytes), size_text(estimate.disk_bytes),
                     duration_text(estimate.seconds),
                     estimate.is_layerwise ? ", layer by layer" : "");
}

}  // namespace tileq
