#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace tileq {

// A running mean and spread, by Welford's method.
class Mean {
 public:
  void add(double sample) {
    const double step = sample - mean_;
    mean_ += step / static_cast<double>(++count_);
    squares_ += step * (sample - mean_);
  }

  int64_t count() const { return count_; }
  double value() const { return mean_; }
  double deviation() const {
    return count_ < 2 ? 0 : std::sqrt(squares_ / static_cast<double>(count_ - 1));
  }
  double standard_error() const {
    return count_ < 2 ? 0 : deviation() / std::sqrt(static_cast<double>(count_));
  }

 private:
  int64_t count_ = 0;
  double mean_ = 0;
  double squares_ = 0;
};

// Of a mean of -ln p.
inline double perplexity_of(const Mean& loss) { return std::exp(loss.value()); }
inline double perplexity_error(const Mean& loss) {
  return perplexity_of(loss) * loss.standard_error();
}

// Interpolates between neighbours. `sorted` must not be empty.
inline double quantile(const std::vector<double>& sorted, double fraction) {
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   place - static_cast<double>(below));
}

inline double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return quantile(samples, 0.5);
}

// Of the values above zero, or 0 if there are none. Padding and dead inputs then do not count.
inline float positive_median(std::span<const float> values) {
  std::vector<float> live;
  std::ranges::copy_if(values, std::back_inserter(live), [](float value) { return value > 0; });
  if (live.empty()) return 0;
  const auto middle = live.begin() + std::ssize(live) / 2;
  std::ranges::nth_element(live, middle);
  return *middle;
}

inline double bits_per_weight(int64_t bytes, int64_t weights) {
  return weights == 0 ? 0 : 8.0 * static_cast<double>(bytes) / static_cast<double>(weights);
}

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  // As if it had stood still while the other ran.
  void leave_out(const Stopwatch& other) {
    start_ += std::chrono::steady_clock::now() - other.start_;
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace tileq
