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
  return {.memory_bytes = options_.cap.total(memory),
          .disk_bytes = in_flight * (rows + fitted),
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
  open_parts_ = {parts_.of_stage(ranks.from_first(first)).data(),
                 &parts_.of_stage(last).back() + 1};

  const auto cost_of = [&](const GraphPart& part) {
    Relay::Cost cost = calibration_.cost(part);
    for (const RowRange& range : ranges_of(part)) cost.afterwards += fitter_.cost(range);
    return cost;
  };
  relay_ = std::make_unique<Relay>(open_parts_, cost_of, ranks);
  for (const GraphPart& part : open_parts_) {
    if (!relay_->is_own(part)) continue;
    calibration_.plan(part, forecast_);
    for (const RowRange& range : ranges_of(part)) fitter_.plan(range, true);
  }
}

void CalibratedFit::run(TextRows& rows) {
  if (!relay_) return;
  int64_t dropped = open_parts_[0].stage;
  if (dropped > 1 && options_.on_reused_layers) options_.on_reused_layers(dropped - 1);
  for (const GraphPart& part : open_parts_) {
    if (!relay_->is_own(part)) continue;
    options_.checksums->check(part);
    const BatchCalls calls{[&] { relay_->await_batch(part); },
                           [&] {
                             relay_->pass_batch(part);
                             if (options_.on_step) options_.on_step();
                           }};
    auto feedbacks = calibration_.run(part, rows, forecast_, calls);
    for (const RowRange& range : ranges_of(part)) {
      const std::string& name = source_.tensors()[range.index].name;
      if (part.kind != GraphPart::Kind::kExperts) options_.checksums->check(name);
      fitter_.fit(range, feedbacks.at(name), true);
    }
    fitter_.collect();
    relay_->finish(part);
    if (relay_->open_stage() == dropped) continue;
    dropped = relay_->open_stage();
    rows.drop_before(parts_, dropped);
  }
  relay_->await_all();
  const Coverage coverage = gather_coverage();
  if (options_.on_calibrated) options_.on_calibrated(coverage);
}

Coverage CalibratedFit::gather_coverage() const {
  Coverage all = calibration_.coverage();
  for (const GraphPart& part : open_parts_) {
    for (const Tensor* tensor : calibration_.served(part)) {
      if (tensor->matrices() > 1) all[tensor->name].resize(tensor->matrices());
    }
  }
  for (auto& [name, counts] : all) options_.ranks->reduce(counts);
  return all;
}

}  // namespace tileq
