#include "pipeline/quantize/trial.h"

#include "pipeline/evaluate/statistics.h"

namespace tileq {
namespace {

EncodeOptions trial_options() { return {.effort = kTrialEffort}; }

}  // namespace

const Format& usual_trial_format() { return format_named("Q4_0"); }

Trial Trial::of(const Tensor& stored) {
  const RowSample sample(stored);
  Trial trial{stored.name, &usual_trial_format(),
              std::vector<float>(RowSample::matrices_of(stored).size() * stored.columns(), 1)};
  // Weights that once were of the first type come through it unharmed, which would tell nothing.
  const Format& other = format_named("IQ4_NL");
  if (sample.cost(*trial.format, trial.importance, trial_options()) <
      sample.cost(other, trial.importance, trial_options()) / 4) {
    trial.format = &other;
  }
  return trial;
}

Tensor Trial::quantized(const GraphPart::Weights& weights, const Tensor& stored,
                        const Guidance& guidance) {
  const int64_t columns = stored.columns();
  const std::vector<int64_t> sampled = RowSample::matrices_of(stored);
  for (size_t i = 0; i < sampled.size(); ++i) {
    const int64_t place = sampled[i] - weights.first_matrix;
    if (place < 0 || place >= weights.own->matrices()) continue;
    const Encoder weigher(*format, columns, guidance.applied({}, sampled[i], columns));
    // Beyond this, an importance comes from a few huge tokens. Errors in its column would set the
    // price of all the others, though they cost next to nothing.
    constexpr float kMostMedians = 256;
    const float most = kMostMedians * positive_median(weigher.importance());
    std::ranges::transform(weigher.importance(), &importance[i * columns],
                           [&](float each) { return std::min(each, most); });
  }
  const auto encode = [weights, &type = *format, &guidance](int64_t first, int64_t count,
                                                            uint8_t* out) {
    encode_rows(*weights.whole, weights.first_matrix * weights.whole->matrix_rows() + first,
                weights.own->decode(first, count), type, guidance, trial_options(), out);
  };
  return {name, format, weights.own->shape, encode};
}

void Trial::add_prices(const Tensor& stored, double divergence,
                       Sensitivities& sensitivities) const {
  const double error = RowSample(stored).cost(*format, importance, trial_options());
  std::vector<float>& prices = sensitivities[name];
  prices.resize(importance.size());
  for (size_t j = 0; j < prices.size() && error > 0; ++j)
    prices[j] += static_cast<float>(std::min(importance[j] * divergence / error, 1e30));
}

}  // namespace tileq
