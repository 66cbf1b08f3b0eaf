#include "pipeline/quantize/calibrated_fit.h"

namespace tileq {
namespace {

std::map<std::string, size_t> places_in(const ModelData& model) {
  std::map<std::string, size_t> places;
  for (const Tensor& tensor : model.tensors()) places.emplace(tensor.name, places.size());
  return places;
}

}  // namespace

CalibratedFit::CalibratedFit(const ModelData& source, Fitter& fitter, const WriteOptions& options,
                             Forecast& forecast)
    : source_(source),
      fitter_(fitter),
      options_(options),
      forecast_(forecast),
      places_(places_in(source)),
      calibration_(source, *options.calibration, wanted_tensors()),
      parts_(calibration_.graph(),
             [&](const GraphPart& part) { return options.cap.fits(part, bytes(part)); }) {
  for (const GraphPart& part : parts_.all()) {
    for (const RowRange& range : ranges_of(part)) served_.insert(range.index);
  }
}

std::set<std::string> CalibratedFit::wanted_tensors() const {
  std::set<std::string> names;
  for (const auto& [name, index] : places_) {
    if (fitter_.is_wanted(index, true)) names.insert(name);
  }
  return names;
}

std::vector<RowRange> CalibratedFit::ranges_of(const GraphPart& part) const {
  std::vector<RowRange> ranges;
  for (const Tensor* tensor : calibration_.served(part)) {
    RowRange& range = ranges.emplace_back(RowRange{places_.at(tensor->name), 0, tensor->rows()});
    if (part.kind != GraphPart::Kind::kExperts) continue;
    range.first = part.first_expert * tensor->matrix_rows();
    range.end = range.first + part.experts() * tensor->matrix_rows();
  }
  return ranges;
}

// The head comes last, when the other ranks would be idle. So several each find its feedback, and
// fit a share of its rows.
std::vector<RowRange> CalibratedFit::share_of_head() const {
  constexpr int64_t kMostSharers = 16;  // Each reads all the text's rows.
  const Ranks& ranks = *options_.ranks;
  std::vector<RowRange> shares;
  const int64_t sharers = std::min<int64_t>(ranks.count(), kMostSharers);
  for (const RowRange& all : ranges_of(parts_.head())) {
    const int64_t rows = round_up(ceil_div(all.end, sharers), kRowsTogether);
    const int64_t first = ranks.index() * rows;
    if (first < all.end) shares.push_back({all.index, first, std::min(all.end, first + rows)});
  }
  return shares;
}

Estimate CalibratedFit::needs() const {
  int64_t memory = 0;
  for (const GraphPart& part : parts_.all()) memory = std::max(memory, bytes(part));
  const int ranks = options_.ranks->count();
  const int64_t layers = parts_.graph().layers();
  // Each rank may be in a layer of its own, and the first may be late to collect.
  const int64_t in_flight = std::min<int64_t>(ranks > 1 ? ranks + 1 : 1, layers);
  const int64_t rows = parts_.most_values() * std::ssize(calibration_.text().tokens()) * 4;
  const bool is_cut = std::ssize(parts_.all()) > parts_.graph().stages();
  const int64_t fitted = ranks > 1 || is_cut ? fitter_.output_bytes() / layers : 0;
  int64_t head = 0;
  for (const RowRange& range : ranges_of(parts_.head())) head += fitter_.output_bytes(range.index);
  return {.memory_bytes = options_.cap.total(memory),
          .disk_bytes = in_flight * (rows + fitted) + (ranks > 1 ? head : 0),
          .is_layerwise = true};
}

void CalibratedFit::plan(const TextRows* reused) {
  int64_t first = INT64_MAX;
  int64_t last = -1;
  for (const GraphPart& part : parts_.all()) {
    if (ranges_of(part).empty()) continue;
    first = std::min(first, part.stage);
    last = part.stage;
  }
  if (last < 0) return;
  Ranks& ranks = *options_.ranks;
  const std::vector<int64_t> batches = calibration_.text().all();
  if (ranks.is_first())
    first = reused != nullptr ? reused->stage_reached(parts_, batches, first) : 0;
  first_stage_ = ranks.from_first(first);
  // It may be empty, since the head is not relayed.
  relayed_ = {parts_.of_stage(first_stage_).data(),
              &parts_.of_stage(std::min(last, parts_.head().stage - 1)).back() + 1};

  const auto cost_of = [&](const GraphPart& part) {
    Relay::Cost cost = calibration_.cost(part);
    for (const RowRange& range : ranges_of(part)) cost.afterwards += fitter_.cost(range);
    return cost;
  };
  relay_ = std::make_unique<Relay>(relayed_, cost_of, ranks);
  const auto take = [&](const GraphPart& part, const std::vector<RowRange>& ranges) {
    calibration_.plan(part, forecast_);
    for (const RowRange& range : ranges) fitter_.plan(range, true);
  };
  for (const GraphPart& part : relayed_) {
    if (relay_->is_own(part)) take(part, ranges_of(part));
  }
  head_share_ = share_of_head();
  if (!head_share_.empty()) take(parts_.head(), head_share_);
}

void CalibratedFit::fit(const GraphPart& part, const std::vector<RowRange>& ranges, TextRows& rows,
                        const BatchCalls& calls) {
  options_.checksums->check(part);
  const auto after = [&] {
    calls.after();
    if (options_.on_step) options_.on_step();
  };
  auto feedbacks = calibration_.run(part, rows, forecast_, {calls.before, after});
  for (const RowRange& range : ranges) {
    const std::string& name = source_.tensors()[range.index].name;
    if (part.kind != GraphPart::Kind::kExperts) options_.checksums->check(name);
    fitter_.fit(range, feedbacks.at(name), true);
  }
  fitter_.collect();
}

void CalibratedFit::run(TextRows& rows) {
  if (!relay_) return;
  int64_t dropped = first_stage_;
  if (dropped > 1 && options_.on_reused_layers) options_.on_reused_layers(dropped - 1);
  for (const GraphPart& part : relayed_) {
    if (!relay_->is_own(part)) continue;
    fit(part, ranges_of(part), rows,
        {[&] { relay_->await_batch(part); }, [&] { relay_->pass_batch(part); }});
    relay_->finish(part);
    if (relay_->open_stage() == dropped) continue;
    dropped = relay_->open_stage();
    rows.drop_before(parts_, dropped);
  }
  relay_->await_all();
  if (!head_share_.empty()) fit(parts_.head(), head_share_, rows, {});
  const Coverage coverage = gather_coverage();
  if (options_.on_calibrated) options_.on_calibrated(coverage);
}

Coverage CalibratedFit::gather_coverage() const {
  Coverage all = calibration_.coverage();
  for (const GraphPart& part : relayed_) {
    for (const Tensor* tensor : calibration_.served(part)) {
      if (tensor->matrices() > 1) all[tensor->name].resize(tensor->matrices());
    }
  }
  for (auto& [name, counts] : all) options_.ranks->reduce(counts);
  return all;
}

}  // namespace tileq
