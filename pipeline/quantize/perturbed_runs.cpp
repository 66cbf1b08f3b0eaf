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
  EnergyMeter(const std::vector<float>& base, const TextBatches& text)
      : base_(base),
        context_(text.chunk_tokens()),
        rows_(text.tokens().size(), kTiny),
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

PerturbedRuns::PerturbedRuns(const GraphParts& parts, const TextBatches& text, WorkFolder& folder,
                             std::string name, size_t most_runs)
    : parts_(parts),
      text_(text),
      name_(std::move(name)),
      most_runs_(most_runs),
      base_(folder, name_) {}

PerturbedRuns::Run PerturbedRuns::new_run() {
  const int64_t number = next_number_++;
  return {number, base_.variant(concat(name_, '-', number)), {}};
}

size_t PerturbedRuns::start(size_t trial) {
  runs_.emplace_back(new_run()).shares = {{trial, 1}};
  return runs_.size() - 1;
}

std::vector<float> PerturbedRuns::residual_of(const TextRows& rows, int64_t stage) const {
  std::vector<float> all;
  for (int64_t batch = 0; batch < text_.count(); ++batch)
    std::ranges::copy(rows.get(parts_.graph().stage_input(stage), batch), std::back_inserter(all));
  return all;
}

// Under a new name, since a stop in this stage goes back to the two.
PerturbedRuns::Run PerturbedRuns::merged(const Run& to, const Run& from, double fraction,
                                         int64_t stage) {
  Run run = new_run();
  run.shares = to.shares;
  run.age = to.age;
  add_shares(from, fraction, run);
  for (const NodeId id : parts_.entering(stage)) {
    if (!to.rows.own_nodes().contains(id) && !from.rows.own_nodes().contains(id)) continue;
    for (int64_t batch = 0; batch < text_.count(); ++batch) {
      std::vector<float> sum = to.rows.get(id, batch);
      const std::vector<float> other = from.rows.get(id, batch);
      const std::vector<float> base = base_.get(id, batch);
      for (size_t i = 0; i < sum.size(); ++i) sum[i] += other[i] - base[i];
      run.rows.put(id, batch, sum);
    }
  }
  retired_.insert(retired_.end(), {to.rows, from.rows});
  return run;
}

void PerturbedRuns::begin_stage(int64_t stage) {
  if (runs_.size() > most_runs_) merge_surplus(stage);
  for (Run& run : runs_) ++run.age;
}

void PerturbedRuns::end_stage(int64_t stage) {
  base_.drop_before(parts_, stage + 1);
  for (Run& run : runs_) run.rows.drop_before(parts_, stage + 1);
  for (TextRows& rows : std::exchange(retired_, {})) rows.drop_all();
}

std::string PerturbedRuns::state() const {
  std::string bytes;
  append_number(bytes, next_number_);
  for (const Run& run : runs_) {
    append_number(bytes, run.number);
    append_number(bytes, run.age);
    append_text(bytes, bytes_of<Share>(run.shares));
    const std::vector<NodeId> own(run.rows.own_nodes().begin(), run.rows.own_nodes().end());
    append_text(bytes, bytes_of<NodeId>(own));
  }
  return bytes;
}

bool PerturbedRuns::restore(std::string_view state, int64_t stage) {
  const std::vector<int64_t> batches = text_.all();
  const auto is_there = [&](const TextRows& rows) {
    return rows.has_reached(parts_, batches, stage);
  };
  ByteReader reader(state);
  const auto next_number = reader.number<int64_t>();
  std::vector<Run> runs;
  while (reader.remaining() > 0) {
    const auto number = reader.number<int64_t>();
    const auto age = reader.number<double>();
    std::vector<Share> shares;
    for (ByteReader list(reader.text()); list.remaining() > 0;)
      shares.push_back(list.number<Share>());
    std::set<NodeId> own;
    for (ByteReader list(reader.text()); list.remaining() > 0;) own.insert(list.number<NodeId>());
    runs.push_back({number, base_.variant(concat(name_, '-', number), own), shares, age});
  }
  if (!is_there(base_) || !std::ranges::all_of(runs, is_there, &Run::rows)) return false;
  next_number_ = next_number;
  runs_ = std::move(runs);
  return true;
}

void PerturbedRuns::merge_surplus(int64_t stage) {
  const std::vector<float> base = residual_of(base_, stage);
  const EnergyMeter meter(base, text_);
  std::vector<Energy> energies;
  energies.reserve(runs_.size());
  for (const Run& run : runs_) energies.push_back(meter.of(residual_of(run.rows, stage)));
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
    runs_[to] = merged(runs_[to], runs_[from], size / (size + energies[to].by_channel), stage);
    energies[to] = meter.of(residual_of(runs_[to].rows, stage));
    runs_.erase(runs_.begin() + from);
    energies.erase(energies.begin() + from);
  }
}

}  // namespace tileq
