#include "pipeline/quantize/fit_work.h"

#include <numeric>

#include "base/error.h"
#include "base/parallel.h"
#include "models/random_weights.h"
#include "quants/encode.h"
#include "quants/feedback.h"
#include "quants/interleaved.h"
#include "quants/search/codewords/book.h"

namespace tileq {
namespace {

// Wider feedback would take memory that the job may need.
constexpr int64_t kMostSampleColumns = 2048;

Feedback neutral_feedback(int64_t columns) {
  Feedback feedback{std::vector<int32_t>(columns), std::vector<float>(columns, 1),
                    std::vector<float>(Feedback::factor_at(0, columns))};
  std::iota(feedback.order.begin(), feedback.order.end(), 0);
  return feedback;
}

// The seconds for each weight of noise, with all threads busy.
double encoding_rate(const Format& format, int64_t columns, const EncodeOptions& options,
                     int threads) {
  const int64_t rows = search::needs_book(format) ? 16 : 128;
  std::vector<float> weights(rows * columns);
  fill_gaussian(weights, 1, 0.02F);
  double least = INFINITY;
  for (int round = 0; round < 3; ++round) {  // The first may build a book.
    const Stopwatch watch;
    parallel_for(threads, threads, [&](int64_t /*thread*/) {
      std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
      Encoder(format, columns, options).encode(weights, bytes.data());
    });
    least = std::min(least, watch.seconds());
  }
  return least / static_cast<double>(threads * weights.size());
}

double fitting_rate(const Fit& fit, int threads) {
  // Decoding the source, and hashing and writing the result.
  constexpr double kHandling = 1.5e-9;
  const Format& format = plain_rows(*fit.format);
  const int64_t columns =
      format.fits(kMostSampleColumns) ? std::min(fit.columns, kMostSampleColumns) : fit.columns;
  const double plain = encoding_rate(format, columns, {.effort = fit.effort}, threads);
  if (!fit.has_feedback || columns % kSliceWeights != 0) return plain + kHandling / threads;
  const auto rate_at = [&](int64_t width) {
    const Feedback feedback = neutral_feedback(width);
    return encoding_rate(format, width, {.effort = fit.effort, .feedback = &feedback}, threads);
  };
  const double rate = rate_at(columns) + kHandling / threads;
  if (columns == fit.columns) return rate;
  // It grows in step with the width.
  const double slope =
      std::max(0.0, rate - rate_at(columns / 4)) / (0.75 * static_cast<double>(columns));
  return rate + slope * static_cast<double>(fit.columns - columns);
}

}  // namespace

Work fitting_work(const Fit& fit, int64_t weights, int threads) {
  return {concat("fitting ", fit.format->name, ' ', fit.effort, ' ',
                 fit.has_feedback ? fit.columns : 0),
          static_cast<double>(weights), [=] { return fitting_rate(fit, threads); }};
}

double fitting_cost(const Fit& fit) {
  const double search = search::needs_book(plain_rows(*fit.format)) ? 50000 : 2000;
  return search * (1 + fit.effort) + (fit.has_feedback ? static_cast<double>(fit.columns) : 0);
}

}  // namespace tileq
