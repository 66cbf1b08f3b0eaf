// The work of fitting weights, for a Forecast.
#pragma once

#include "pipeline/sweep/forecast.h"
#include "quants/format.h"

namespace tileq {

struct Fit {
  const Format* format;
  int64_t columns;
  int effort;
  bool has_feedback;
};

Work fitting_work(const Fit& fit, int64_t weights, int threads);

// In multiply-adds of the int8 kernels for each weight. It is a guess, but the same on all ranks.
double fitting_cost(const Fit& fit);

}  // namespace tileq
