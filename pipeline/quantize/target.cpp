#include "pipeline/quantize/target.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/arithmetic.h"
#include "base/cancel.h"
#include "ggml/gguf.h"
#include "models/architecture.h"
#include "models/context.h"
#include "models/model_graph.h"
#include "models/sampler.h"
#include "pipeline/quantize/interleaving.h"
#include "quants/search/codewords/book.h"

namespace tileq {
namespace {

constexpr double kLeastFraction = 0.99;
// Each tensor's trial costs half a pass over these.
constexpr int64_t kProbeChunks = 4;
constexpr int64_t kProbeContext = 256;
// Enough for feedback that errs as the final one will.
constexpr int64_t kTrialCalibrationTokens = 16384;

// A type that needs a book is slow to encode, so it is tried only from this many bits below the
// budget's level.
constexpr double kSlowTypeReach = 1.5;

double bits_of(const Offer& offer, const Tensor& source) {
  return 8 * static_cast<double>(offer.bytes) / static_cast<double>(source.weights());
}

std::vector<Offer> offers_for(const Tensor& source, const Format& base, int64_t alignment) {
  std::vector<Offer> offers;
  const auto offer = [&](const Format& format) {
    offers.push_back(
        {&format, round_up(source.rows() * format.row_bytes(source.columns()), alignment)});
  };
  for (const Format& format : all_formats()) {
    const bool is_readable = format.is_in_llama_cpp() || !base.is_in_llama_cpp();
    // Its scales are too coarse to be worth trying on weights that were not trained for them.
    const bool is_coarse = format.coding.has<PowerScales>() && &format != &base;
    // A CPU spends longer on these than on any other, which only TYPE can ask for.
    const bool is_slow_to_run = format.coding.has<Trellis>() && !base.coding.has<Trellis>();
    // Filling the target with one that is larger than what is published would only add error.
    const bool is_wasteful = !source.published_as.empty() && &format != source.format &&
                             !source.format->is_grouped() &&
                             format.row_bytes(source.columns()) >= source.row_bytes();
    if (format.fits(source.columns()) && is_readable && !is_wasteful &&
        ((format.is_coded() && !is_coarse && !is_slow_to_run) || &format == source.format)) {
      offer(format);
    }
  }
  // These exist only as interleaved types, and the job interleaves whatever is chosen.
  for (const Format& format : inner_formats()) {
    if (base.is_interleaved() && interleaved_if_possible(format, source).is_interleaved())
      offer(format);
  }
  return offers;
}

// The largest that has no more bits a weight, or else the smallest.
Offer offer_within(const std::vector<Offer>& offers, double bits, int64_t weights) {
  return std::ranges::min(offers, {}, [&](const Offer& offer) {
    const bool fits = 8 * static_cast<double>(offer.bytes) <= bits * static_cast<double>(weights);
    return std::tuple(!fits, fits ? -offer.bytes : offer.bytes, -offer.format->block_weights);
  });
}

// The bits a weight at which `bytes` are spent, if each tensor comes as near as its offers allow.
double level_of(const Trials& trials, const ModelData& model, int64_t bytes) {
  double level = 0;
  for (int halving = 0; halving < 12; ++halving) {
    const double higher = level + std::ldexp(8.0, -halving);
    double total = 0;
    for (const auto& [name, trial] : trials) {
      const auto [least, most] = std::ranges::minmax(trial.offers, {}, &Offer::bytes);
      total +=
          std::clamp<double>(higher / 8 * static_cast<double>(model.tensor(name).weights()),
                             static_cast<double>(least.bytes), static_cast<double>(most.bytes));
    }
    if (total <= static_cast<double>(bytes)) level = higher;
  }
  return level;
}

// The starts of chunks spread over the text, from its end.
Chunks probe_from(const Chunks& text) {
  Chunks probe{std::min(kProbeContext, text.context), {}};
  const int64_t count = std::min(text.count(), kProbeChunks * kProbeContext / probe.context);
  for (int64_t i = 0; i < count; ++i) {
    const auto chunk =
        text.chunk(text.count() - 1 - i * std::max<int64_t>(1, text.count() / (2 * count)))
            .first(probe.context);
    probe.tokens.insert(probe.tokens.end(), chunk.begin(), chunk.end());
  }
  return probe;
}

Chunks written_by(const ModelData& source, const Backend& backend) {
  Chunks text{std::clamp<int64_t>(Hyperparameters::read(source.metadata).context, 2, kProbeContext),
              {}};
  Context model(source, backend, {1, 1, text.context});
  const auto first =
      static_cast<int32_t>(source.metadata.integer("tokenizer.ggml.bos_token_id", 0, INT32_MAX, 0));
  Sampler sampler({.temperature = 1});
  int32_t next = 0;
  for (int64_t i = 0; i < kProbeChunks * text.context; ++i) {
    check_cancelled();
    text.tokens.push_back(i % text.context == 0 ? first : next);
    model.evaluate(
        std::span(text.tokens).last(1), i % text.context, 1,
        [&](int64_t /*first*/, std::span<const float> logits) { next = sampler.pick(logits); });
  }
  return text;
}

}  // namespace

TargetSearch::TargetSearch(const Quantization& plan, const Format& base, const Target& target)
    : options_(plan.options()) {
  const ModelData& model = plan.result();
  if (model.tensors().empty()) fail("the model has no tensors to fit to a target");
  const int64_t alignment = gguf_alignment(model.metadata);
  const auto weights = static_cast<double>(model.weights());
  const bool by_size = target.file_bytes > 0;
  const double budget = by_size ? static_cast<double>(target.file_bytes)
                                : std::min<double>(target.bits_per_weight * weights / 8, kMaxSize);
  int64_t fixed = by_size ? GgufWriter(model).place(0).offset : 0;
  int64_t smallest = 0;
  int64_t largest = 0;
  int64_t open_weights = 0;
  const std::set<std::string> in_use = matrices_in_use(model);
  for (size_t i = 0; i < model.tensors().size(); ++i) {
    const Conversion& each = plan.conversions()[i];
    // A trial would understate the cost of a matrix that only other engines multiply by in full.
    const bool is_unmeasured = !in_use.contains(each.source.name) &&
                               !is_in_prediction_layer(model.metadata, each.source.name);
    if (!each.type.is_open || is_unmeasured || each.source.columns() % kSliceWeights != 0) {
      fixed += round_up(model.tensors()[i].bytes(), alignment);
      continue;
    }
    Trial& trial = trials_[each.source.name] = {nullptr, offers_for(each.source, base, alignment),
                                                each.guidance.importance};
    // Its errors would seem to cost nothing, so it gets the mean of the whole file.
    if (is_in_prediction_layer(model.metadata, each.source.name))
      trial.offers = {offer_within(trial.offers, 8 * budget / weights, each.source.weights())};
    smallest += std::ranges::min(trial.offers, {}, &Offer::bytes).bytes;
    largest += std::ranges::max(trial.offers, {}, &Offer::bytes).bytes;
    open_weights += each.source.weights();
  }
  // The header names each tensor's type, so its length can change a little.
  int64_t slack = by_size ? round_up(3 * std::ssize(trials_), alignment) : 0;
  constexpr int64_t kShardKeyBytes = 160;
  if (by_size) slack += target.shards * (kShardKeyBytes + alignment);
  most_ = static_cast<int64_t>(budget) - fixed - slack;
  least_ = static_cast<int64_t>(std::ceil(kLeastFraction * budget)) - fixed + slack;
  if (smallest > most_ || largest < least_) {
    const auto text = [&](double bytes) {
      return by_size ? fmt::format("{:.0f} bytes", bytes)
                     : fmt::format("{:.3f} bits a weight", 8 * bytes / weights);
    };
    fail("the target is ", text(budget), ", but with these options the model takes from ",
         text(static_cast<double>(fixed + slack + smallest)), " to ",
         text(static_cast<double>(fixed + largest)));
  }

  // Near the mean, but coarse enough for its effect to stand out of the arithmetic's own.
  const double probe_bits =
      std::min(4.5, 8 * static_cast<double>(most_) /
                        static_cast<double>(std::max<int64_t>(open_weights, 1)));
  const double least_bits = level_of(trials_, model, most_) - kSlowTypeReach;
  for (const Conversion& each : plan.conversions()) {
    if (!trials_.contains(each.source.name)) continue;
    const Tensor& source = each.source;
    Trial& trial = trials_.at(source.name);
    const Offer largest_offer = std::ranges::max(trial.offers, {}, &Offer::bytes);
    std::erase_if(trial.offers, [&](const Offer& offer) {
      return search::needs_book(*offer.format) && bits_of(offer, source) < least_bits &&
             offer.format != source.format && offer.format != largest_offer.format;
    });
    // The whole tensor is encoded in the probe's type, and only a sample in the others.
    trial.probe =
        std::ranges::min(trial.offers, {}, [&](const Offer& offer) {
          return std::tuple(offer.format == source.format, search::needs_book(*offer.format),
                            std::fabs(bits_of(offer, source) - probe_bits));
        }).format;
  }
}

std::map<std::string, const Format*> TargetSearch::choose(const ModelData& source,
                                                          const Backend& backend,
                                                          const Calibration* calibration,
                                                          int threads, const OnStage& progress) {
  const Calibration probe{
      calibration != nullptr ? probe_from(calibration->text) : written_by(source, backend), backend,
      threads};
  std::optional<Calibration> shorter;
  if (calibration != nullptr) {
    Chunks text = calibration->text;
    text.tokens.resize(std::min(text.count(), ceil_div(kTrialCalibrationTokens, text.context)) *
                       text.context);
    shorter.emplace(Calibration{std::move(text), backend, threads});
  }
  measure_costs(source, probe, shorter ? &*shorter : nullptr, options_, trials_, progress);

  std::vector<std::vector<Offer>> lists;
  for (const auto& entry : trials_) lists.push_back(entry.second.offers);
  const std::vector<size_t> taken = spend(lists, least_, most_);
  std::map<std::string, const Format*> types;
  int64_t bytes = 0;
  for (const auto& [name, trial] : trials_) {
    const Offer& offer = trial.offers[taken[types.size()]];
    types[name] = offer.format;
    bytes += offer.bytes;
  }
  landed_ = bytes >= least_;
  return types;
}

}  // namespace tileq
