#include "pipeline/quantize/target.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "ggml/gguf.h"
#include "models/architecture.h"
#include "models/model_graph.h"
#include "pipeline/quantize/interleaving.h"
#include "quants/search/codewords/book.h"

namespace tileq {
namespace {

constexpr double kLeastFraction = 0.99;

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
    const bool is_coarse = format.needs_training() && &format != &base;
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
double level_of(const std::map<std::string, std::vector<Offer>>& all, const ModelData& model,
                int64_t bytes) {
  double level = 0;
  for (int halving = 0; halving < 12; ++halving) {
    const double higher = level + std::ldexp(8.0, -halving);
    double total = 0;
    for (const auto& [name, offers] : all) {
      const auto [least, most] = std::ranges::minmax(offers, {}, &Offer::bytes);
      total +=
          std::clamp<double>(higher / 8 * static_cast<double>(model.tensor(name).weights()),
                             static_cast<double>(least.bytes), static_cast<double>(most.bytes));
    }
    if (total <= static_cast<double>(bytes)) level = higher;
  }
  return level;
}

}  // namespace

void TypeCosts::fill_in(const std::string& tensor, std::vector<Offer>& offers) {
  const auto prices = sensitivities_.find(tensor);
  if (prices == sensitivities_.end()) return;
  std::map<const Format*, double>& known = known_[tensor];
  const RowSample sample(model_.tensor(tensor));
  parallel_for(threads_, std::ssize(offers), [&](int64_t i) {
    const auto found = known.find(offers[i].format);
    offers[i].cost = found != known.end()
                         ? found->second
                         : sample.cost(*offers[i].format, prices->second, options_);
  });
  for (const Offer& offer : offers) known[offer.format] = offer.cost;
}

TargetSearch::TargetSearch(const Quantization& plan, const Format& base, const Target& target) {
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
    std::vector<Offer>& offers = offers_[each.source.name] =
        offers_for(each.source, base, alignment);
    // Its errors would seem to cost nothing, so it gets the mean of the whole file.
    if (is_in_prediction_layer(model.metadata, each.source.name))
      offers = {offer_within(offers, 8 * budget / weights, each.source.weights())};
    smallest += std::ranges::min(offers, {}, &Offer::bytes).bytes;
    largest += std::ranges::max(offers, {}, &Offer::bytes).bytes;
  }
  // The header names each tensor's type, so its length can change a little.
  int64_t slack = by_size ? round_up(3 * std::ssize(offers_), alignment) : 0;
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
  drop_slow_offers(plan);
}

void TargetSearch::drop_slow_offers(const Quantization& plan) {
  const double least_bits = level_of(offers_, plan.result(), most_) - kSlowTypeReach;
  for (const Conversion& each : plan.conversions()) {
    const Tensor& source = each.source;
    if (!offers_.contains(source.name)) continue;
    std::vector<Offer>& offers = offers_.at(source.name);
    const Offer largest = std::ranges::max(offers, {}, &Offer::bytes);
    std::erase_if(offers, [&](const Offer& offer) {
      return search::needs_book(*offer.format) && bits_of(offer, source) < least_bits &&
             offer.format != source.format && offer.format != largest.format;
    });
  }
}

std::map<std::string, const Format*> TargetSearch::choose(TypeCosts& costs) {
  std::vector<std::vector<Offer>> lists;
  for (auto& [name, offers] : offers_) {
    costs.fill_in(name, offers);
    lists.push_back(offers);
  }
  const std::vector<size_t> taken = spend(lists, least_, most_);
  std::map<std::string, const Format*> types;
  int64_t bytes = 0;
  for (const auto& [name, offers] : offers_) {
    const Offer& offer = offers[taken[types.size()]];
    types[name] = offer.format;
    bytes += offer.bytes;
  }
  landed_ = bytes >= least_;
  return types;
}

}  // namespace tileq
