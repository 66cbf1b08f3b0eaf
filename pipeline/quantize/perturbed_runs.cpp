#include "pipeline/quantize/perturbed_runs.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tileq {
namespace {

constexpr double kTiny = 1e-30;

// Sums of squares of a perturbation. Each token's is relative to its own row, as a norm makes it.
struct Energy {
  double first = kTiny;  // Of each chunk's first token, which all the others attend to.
  double later = kTiny;
  double by_channel = kTiny;  // Of the later tokens, relative to each channel's usual size too.
};

class EnergyMeter {
 public:
  EnergyMeter(const std::vector<float>& base, const Chunks& text)
      : base_(base),
        context_(text.context),
        rows_(text.tokens.size(), kTiny),
        channels_(base.size() / rows_.size()) {
    const size_t width = channels_.size();
    for (size_t t = 0; t < rows_.size(); ++t) {
      const float* row = &base[t * width];
      for (size_t j = 0; j < width; ++j) rows_[t] += double{row[j]} * row[j];
      for (size_t j = 0; j < width && t % context_ != 0; ++j)
        channels_[j] += double{row[j]} * row[j] / rows_[t];
    }
    // A channel that is all but unused would otherwise count for everything.
    const double least = 1e-6 * static_cast<double>(rows_.size()) / static_cast<double>(width);
    for (double& channel : channels_) channel = 1 / std::max(channel, least);
  }

  Energy of(const std::vector<float>& perturbed) const {
    const size_t width = channels_.size();
    Energy energy;
    for (size_t t = 0; t < rows_.size(); ++t) {
      double plain = 0;
      double by_channel = 0;
      for (size_t j = 0; j < width; ++j) {
        const double change = perturbed[t * width + j] - base_[t * width + j];
        plain += change * change;
        by_channel += change * change * channels_[j];
      }
      const bool is_first = t % context_ == 0;
      (is_first ? energy.first : energy.later) += plain / rows_[t];
      if (!is_first) energy.by_channel += by_channel / rows_[t];
    }
    return energy;
  }

 private:
  const std::vector<float>& base_;
  size_t context_;
  std::vector<double> rows_;
  std::vector<double> channels_;
};

// Ward's distance, in three traits that tell how a perturbation will grow. Their weights were
// chosen on SmolLM2, against runs that were never merged.
double unlikeness(const PerturbedRuns::Run& a, const Energy& of_a, const PerturbedRuns::Run& b,
                  const Energy& of_b) {
  const auto apart = [](double x, double y) { return std::pow(std::log(x / y), 2); };
  const auto in_first = [](const Energy& energy) { return 1 + 10 * energy.first / energy.later; };
  const auto in_small_channels = [](const Energy& energy) {
    return energy.by_channel / energy.later;
  };
  const auto m = static_cast<double>(a.shares.size());
  const auto n = static_cast<double>(b.shares.size());
  return m * n / (m + n) *
         (0.01 + 0.1 * apart(a.age, b.age) + apart(in_first(of_a), in_first(of_b)) +
          apart(in_small_channels(of_a), in_small_channels(of_b)));
}

void add_perturbation(const TextRows& from, const TextRows& base, TextRows& to) {
  const auto add = [](const std::vector<float>& a, const std::vector<float>& b,
                      std::vector<float>& sum) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += a[i] - b[i];
  };
  add(from.residual, base.residual, to.residual);
  for (auto& [id, carried] : to.carried) {
    if (from.carried.at(id) == base.carried.at(id)) continue;
    TextRows::Carried sum = *carried;
    add(from.carried.at(id)->values, base.carried.at(id)->values, sum.values);
    carried = std::make_shared<const TextRows::Carried>(std::move(sum));
  }
}

// `fraction` is the share of `from`.
void add_shares(const PerturbedRuns::Run& from, double fraction, PerturbedRuns::Run& to) {
  for (PerturbedRuns::Share& share : to.shares) share.fraction *= 1 - fraction;
  for (const PerturbedRuns::Share& share : from.shares)
    to.shares.push_back({share.trial, share.fraction * fraction});
  to.age =
      std::lerp(to.age, from.age,
                static_cast<double>(from.shares.size()) / static_cast<double>(to.shares.size()));
}

}  // namespace

void PerturbedRuns::advance_perturbed(StageRunner& stage) {
  merge_surplus();
  for (Run& run : runs_) {
    stage.advance(run.rows);
    ++run.age;
  }
}

void PerturbedRuns::start(size_t trial, StageRunner& changed_stage) {
  changed_stage.advance(runs_.emplace_back(Run{base_, {{trial, 1}}}).rows);
}

void PerturbedRuns::advance_base(StageRunner& stage) { stage.advance(base_); }

void PerturbedRuns::merge_surplus() {
  if (runs_.size() <= most_runs_) return;
  const EnergyMeter meter(base_.residual, text_);
  std::vector<Energy> energies;
  energies.reserve(runs_.size());
  for (const Run& run : runs_) energies.push_back(meter.of(run.rows.residual));
  while (runs_.size() > most_runs_) {
    std::pair<int64_t, int64_t> pair{0, 1};
    double least = std::numeric_limits<double>::infinity();
    for (int64_t a = 0; a < std::ssize(runs_); ++a) {
      for (int64_t b = a + 1; b < std::ssize(runs_); ++b) {
        const double distance = unlikeness(runs_[a], energies[a], runs_[b], energies[b]);
        if (distance < least) std::tie(least, pair) = std::pair(distance, std::pair(a, b));
      }
    }
    const auto [to, from] = pair;
    const double size = energies[from].by_channel;
    add_shares(runs_[from], size / (size + energies[to].by_channel), runs_[to]);
    add_perturbation(runs_[from].rows, base_, runs_[to].rows);
    energies[to] = meter.of(runs_[to].rows.residual);
    runs_.erase(runs_.begin() + from);
    energies.erase(energies.begin() + from);
  }
}

}  // namespace tileq
