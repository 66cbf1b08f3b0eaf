#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "quants/decode.h"
#include "quants/encode.h"
#include "quants/search/codewords/book.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("encode");

constexpr int64_t kColumns = 768;

std::vector<uint8_t> encode(const Format& format, std::span<const float> weights,
                            const EncodeOptions& options = {}) {
  std::vector<uint8_t> bytes(weights.size() / kColumns * format.row_bytes(kColumns));
  Encoder(format, kColumns, options).encode(weights, bytes.data());
  return bytes;
}

std::vector<float> round_trip(const Format& format, std::span<const float> weights,
                              const EncodeOptions& options = {}) {
  const int64_t rows = std::ssize(weights) / kColumns;
  return tensor_in_memory("t", format, {kColumns, rows}, encode(format, weights, options))
      .decode(0, rows);
}

std::vector<float> heavy_tailed(int64_t rows, uint32_t seed) {
  std::mt19937 engine(seed);
  std::student_t_distribution<float> student(4);
  std::vector<float> weights(rows * kColumns);
  for (float& weight : weights) weight = 0.02F * student(engine);
  return weights;
}

// An ideal quantizer of b bits leaves 2^-b of a Gaussian. The formats spend more than b on it.
// A scale that is a power of two is up to a factor of 1.4 from the best. Ternary formats use only
// three of their codes.
double usual_error(const Format& format) {
  if (format.encoder_limits.last_code == 2) return 1.6 / 3;
  return (format.coding.has<PowerScales>() ? 1.9 : 1.6) *
         std::exp2(-format.coding.code_bits_per_weight());
}

// Those whose scales can be tuned to a few weights.
std::vector<const Format*> finely_scaled_formats() {
  std::vector<const Format*> formats = coded_formats();
  std::erase_if(formats, [](const Format* format) { return format->needs_training(); });
  return formats;
}

TEST_CASE("each format comes close to the best that its bits allow") {
  const auto weights = gaussian(16 * kColumns, 1, 0.02F);
  for (const Format* format : coded_formats()) {
    CAPTURE(std::string(format->name));
    CHECK(relative_difference(round_trip(*format, weights), weights) < usual_error(*format));
  }
}

// What a search minimizes, for each weight. The codeword search gives large weights more say.
std::vector<double> costs_of(const Format& format, std::span<const float> decoded,
                             std::span<const float> weights) {
  const double mean_square =
      std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0) /
      static_cast<double>(weights.size());
  std::vector<double> costs;
  for (size_t j = 0; j < decoded.size(); ++j) {
    const double say =
        search::needs_book(format) ? std::sqrt(1 + weights[j] * weights[j] / mean_square) : 1;
    costs.push_back(say * std::pow(decoded[j] - weights[j], 2));
  }
  return costs;
}

double sum_of(const std::vector<double>& costs) { return std::reduce(costs.begin(), costs.end()); }

TEST_CASE("more effort leaves less error") {
  const auto weights = heavy_tailed(16, 2);
  for (const Format* format : coded_formats()) {
    CAPTURE(std::string(format->name));
    const auto cost = [&](int effort) {
      return sum_of(costs_of(*format, round_trip(*format, weights, {.effort = effort}), weights));
    };
    // With codes of one bit, the best scale needs no search.
    CHECK((format->coding.code_bits() == 1 ? cost(kMaxEffort) == cost(0)
                                           : cost(kMaxEffort) < cost(0)));
  }
}

TEST_CASE("the bytes are the scalar encoder's, and a row's do not depend on the rows before it") {
  const auto weights = heavy_tailed(16, 3);
  for (const Format* format : coded_formats()) {
    CAPTURE(std::string(format->name));
    const auto bytes = encode(*format, weights, {.effort = 2});
    CHECK(bytes == encode(*format, weights, {.effort = 2, .isa = Isa::kScalar}));
    const auto last = encode(*format, std::span(weights).last(kColumns), {.effort = 2});
    CHECK(std::equal(last.rbegin(), last.rend(), bytes.rbegin()));
  }
}

TEST_CASE("no other code would bring a weight closer") {
  const auto weights = heavy_tailed(2, 9);
  for (const Format* format : coded_formats()) {
    if (search::needs_book(*format)) continue;
    CAPTURE(std::string(format->name));
    const auto bytes = encode(*format, weights);
    Terms terms = format->read_terms(bytes.data(), 0, kSpanWeights);
    std::vector<float> chosen(kSpanWeights);
    decode_terms(format->coding, terms, chosen);
    std::vector<float> other(kSpanWeights);
    const int last_code = std::min(format->encoder_limits.last_code, format->coding.last_code());
    CHECK(std::ranges::max(terms.codes) <= last_code);
    for (int code = format->encoder_limits.first_code; code <= last_code; ++code) {
      terms.codes.fill(code);
      decode_terms(format->coding, terms, other);
      for (int j = 0; j < kSpanWeights; ++j) {
        REQUIRE(std::fabs(chosen[j] - weights[j]) <= std::fabs(other[j] - weights[j]) + 1e-7);
      }
    }
  }
}

// An error is handed on to the next column, and to the one a slice later.
Feedback chained_feedback() {
  Feedback feedback{std::vector<int32_t>(kColumns), std::vector<float>(kColumns, 1),
                    std::vector<float>(Feedback::factor_at(0, kColumns))};
  for (int32_t j = 0; j < kColumns; ++j) {
    feedback.order[j] = kColumns - 1 - j;
    if (j >= 1) feedback.factor[Feedback::factor_at(j - 1, j)] = 0.4F;
    if (j >= 32) feedback.factor[Feedback::factor_at(j - 32, j)] = -0.4F;
  }
  return feedback;
}

// Feedback that hands nothing on keeps the scales that the codewords were chosen under.
TEST_CASE("no other codeword would bring its weights closer, or hardly so in a trellis") {
  Feedback feedback = chained_feedback();
  std::ranges::fill(feedback.factor, 0.0F);
  const auto weights = gaussian(kColumns, 9, 0.02F);
  for (const Format* format : coded_formats()) {
    const Coding& coding = format->coding;
    if (!search::needs_book(*format)) continue;
    CAPTURE(std::string(format->name));
    const auto bytes = encode(*format, weights, {.feedback = &feedback});
    const Terms chosen = format->read_terms(bytes.data(), 0, kSpanWeights);
    // Only the sum over a codeword's own weights changes with it.
    const bool in_fours = format->encoder_limits.rule == CodeRule::kEvenFours;
    const auto codeword_costs = [&](const Terms& terms) {
      std::vector<float> decoded(kSpanWeights);
      decode_terms(coding, terms, decoded);
      std::vector<double> sums(kSpanWeights);
      for (int j = 0; const double cost : costs_of(*format, decoded, weights)) {
        sums[in_fours ? j / 32 * 8 + j % 16 / 2 : j / coding.code_weights()] += cost;
        ++j;
      }
      return sums;
    };
    const std::vector<double> own = codeword_costs(chosen);
    std::vector<double> least = own;
    const bool in_halves = format->encoder_limits.rule == CodeRule::kSharedTopBit;
    const int count = in_fours ? 1 << 16 : (coding.last_code() + 1) / (in_halves ? 2 : 1);
    // A sample of the largest books shows as much.
    for (int code = 0; code<count; code += count> 2048 ? count / 2048 + 1 : 1) {
      if (in_fours && std::popcount(static_cast<unsigned>(code)) % 2 == 1) continue;
      Terms terms = chosen;
      for (int i = 0; i < kSpanWeights / coding.code_weights(); ++i) {
        if (coding.has_codewords()) {
          terms.set_wide_code(i, chosen.wide_code(i) / count * count + code);
        } else {
          terms.codes[i] = code >> (in_fours ? 4 * (i % 2) + 8 * (i / 16 % 2) : 0) & 15;
        }
      }
      std::ranges::transform(least, codeword_costs(terms), least.begin(),
                             [](double a, double b) { return std::min(a, b); });
    }
    CHECK(sum_of(own) <= (coding.has<Trellis>() ? 1.03 : 1.0001) * sum_of(least));
  }
}

TEST_CASE(
    "feedback lowers the cost that it describes, to the same bytes however rows are batched") {
  const Feedback feedback = chained_feedback();
  const auto weights = heavy_tailed(19, 10);
  const auto cost = [&](const std::vector<float>& decoded) {
    double sum = 0;
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      const auto error = [&](int64_t later) {
        return i % kColumns + later < kColumns ? decoded[i + later] - weights[i + later] : 0;
      };
      sum += std::pow(error(0) + 0.4 * error(1) - 0.4 * error(32), 2);
    }
    return sum;
  };
  for (const Format* format : coded_formats()) {
    CAPTURE(std::string(format->name));
    const EncodeOptions options{.effort = 0, .feedback = &feedback};
    CHECK(cost(round_trip(*format, weights, options)) <
          0.95 * cost(round_trip(*format, weights, {.effort = 0})));
    const auto bytes = encode(*format, weights, options);
    const auto last = encode(*format, std::span(weights).last(4 * kColumns),
                             {.effort = 0, .isa = Isa::kScalar, .feedback = &feedback});
    CHECK(std::equal(last.rbegin(), last.rend(), bytes.rbegin()));
    const std::vector<float> zeros(kColumns, 0);
    CHECK(round_trip(*format, zeros, options) == zeros);
  }
}

TEST_CASE("important columns are fitted more closely") {
  const auto weights = gaussian(16 * kColumns, 4);
  std::vector<float> importance(kColumns, 1);
  for (int64_t j = 0; j < kColumns; j += 8) importance[j] = 1000;
  const auto important_error = [&](const std::vector<float>& decoded) {
    double sum = 0;
    for (size_t j = 0; j < weights.size(); j += 8) sum += std::pow(decoded[j] - weights[j], 2);
    return sum;
  };
  for (const Format* format : finely_scaled_formats()) {
    CAPTURE(std::string(format->name));
    CHECK(important_error(round_trip(*format, weights, {.importance = importance})) <
          0.7 * important_error(round_trip(*format, weights)));
  }
}

// The weighted squared error from column 256 on, where `importance` is the true one.
double later_cost(std::span<const float> decoded, std::span<const float> weights,
                  std::span<const float> importance) {
  double sum = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (i % kColumns >= kSpanWeights)
      sum += importance[i % kColumns] * std::pow(decoded[i] - weights[i], 2);
  }
  return sum;
}

TEST_CASE("one huge importance leaves the other blocks their own, with feedback too") {
  const auto weights = gaussian(16 * kColumns, 4);
  std::vector<float> importance = gaussian(kColumns, 5);
  for (float& each : importance) each = std::exp(2 * each) / 100;
  Feedback feedback = chained_feedback();
  std::ranges::fill(feedback.factor, 0.0F);
  for (const Format* format : coded_formats()) {
    for (const bool feeds_back : {false, true}) {
      CAPTURE(concat(format->name, feeds_back ? " with feedback" : ""));
      const auto cost = [&](float huge) {
        std::vector<float> given = importance;
        given[5] = huge;
        for (int64_t j = 0; j < kColumns; ++j) feedback.costs[j] = given[feedback.order[j]];
        const EncodeOptions options{.importance = given,
                                    .feedback = feeds_back ? &feedback : nullptr};
        return later_cost(round_trip(*format, weights, options), weights, importance);
      };
      const double usual = cost(importance[5]);
      // A scale for the whole row has to serve that column too.
      const double slack = format->coding.has<RowScales>() ? 0.05 * usual : 0;
      for (const float huge : {1e8F, 1e30F}) CHECK(std::fabs(cost(huge) - usual) <= slack);
    }
  }
}

TEST_CASE("weights of zero importance are not erased") {
  const auto weights = gaussian(8 * kColumns, 5);
  std::vector<float> importance(kColumns, 0);
  for (const Format* format : coded_formats()) {
    CHECK(encode(*format, weights, {.importance = importance}) == encode(*format, weights));
  }
  std::fill(importance.begin() + 320, importance.end(), 5);
  for (const Format* format : coded_formats()) {
    CHECK(relative_difference(round_trip(*format, weights, {.importance = importance}), weights) <
          usual_error(*format));
  }
}

TEST_CASE("tiny weights come back no worse than as zeros") {
  for (const Format* format : coded_formats()) {
    CAPTURE(std::string(format->name));
    const std::vector<float> zeros(kColumns, 0);
    CHECK(round_trip(*format, zeros) == zeros);
    for (const float size : {1e-4F, 1e-6F, 1e-8F, 1e-10F, 1e-12F, 1e-20F, 1e-30F, 1e-42F}) {
      CAPTURE(size);
      auto weights = gaussian(kColumns, 6, size);
      CHECK(relative_difference(round_trip(*format, weights), weights) <= 1);
      std::copy_n(gaussian(256, 7).begin(), 256, weights.begin() + 128);
      CHECK(relative_difference(round_trip(*format, weights), weights) <
            usual_error(*format) * 1.2);
    }
  }
}

TEST_CASE("constant rows, lone weights and large weights are kept") {
  for (const Format* format : finely_scaled_formats()) {
    CAPTURE(std::string(format->name));
    // Much smaller values would need subnormal scales, which have fewer digits.
    for (const float value : {1.0F, -1.0F, 3.7F, 60000.0F}) {
      CAPTURE(value);
      std::vector<float> weights(kColumns, value);
      // A book need have no codeword of equal levels, nor one with a single large level.
      const bool is_coarse = search::needs_book(*format);
      CHECK(relative_difference(round_trip(*format, weights), weights) <
            (is_coarse ? usual_error(*format) : 0.002));
      std::fill(weights.begin(), weights.end() - 1, 0);
      // A table's least level is 1, so the zeros beside a weight drag its scale down.
      const Coding& coding = format->coding;
      const double drag =
          !coding.has_table() ? 0 : coding.group_weights() / std::pow(coding.largest_level(), 2);
      CHECK(round_trip(*format, weights).back() ==
            doctest::Approx(value)
                .epsilon(std::max(is_coarse ? usual_error(*format) : 0.002, drag))
                .scale(0));
    }
  }
}

// The least weighted squared error that any exponent gives a group.
double least_mxfp4_cost(std::span<const float> group, std::span<const float> importance) {
  double least = INFINITY;
  for (int exponent = -20; exponent < 0; ++exponent) {
    double cost = 0;
    for (size_t j = 0; j < group.size(); ++j) {
      double miss = INFINITY;
      for (const double level : {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0})
        miss = std::min(miss, std::fabs(std::fabs(group[j]) - std::ldexp(level, exponent)));
      cost += importance[j] * miss * miss;
    }
    least = std::min(least, cost);
  }
  return least;
}

TEST_CASE("MXFP4 finds the exponents that suit the importances, and keeps weights that it holds") {
  const Format& format = format_named("MXFP4");
  const auto weights = heavy_tailed(2, 11);
  std::vector<float> importance = gaussian(kColumns, 12);
  for (float& each : importance) each = std::exp(2 * each);
  const auto cost = [&](const EncodeOptions& options) {
    const auto decoded = round_trip(format, weights, options);
    double sum = 0;
    for (size_t i = 0; i < weights.size(); ++i)
      sum += importance[i % kColumns] * std::pow(decoded[i] - weights[i], 2);
    return sum;
  };
  double least = 0;
  for (size_t i = 0; i < weights.size(); i += 32) {
    least += least_mxfp4_cost(std::span(weights).subspan(i, 32),
                              std::span(importance).subspan(i % kColumns, 32));
  }
  CHECK(cost({.effort = kMaxEffort, .importance = importance}) < 1.001 * least);
  CHECK(cost({.importance = importance}) < 0.95 * cost({}));

  const auto held = random_bits(format, kColumns, 4, 13).decode(0, 4);
  for (const int effort : {0, kMaxEffort})
    CHECK(round_trip(format, held, {.effort = effort}) == held);
}

TEST_CASE("ternary, binary and NVFP4 weights are kept exactly, whatever their importances") {
  std::mt19937 engine(14);
  std::vector<float> importance = gaussian(kColumns, 15);
  for (float& each : importance) each = std::exp(4 * each);
  const Feedback feedback = chained_feedback();
  // The second holds whatever the first does.
  for (const auto& [source, target] : {std::pair("TQ1_0", "TQ1_0"),
                                       {"TQ1_0", "TQ2_0"},
                                       {"TQ1_0", "Q2_0"},
                                       {"Q2_0", "Q2_0"},
                                       {"Q1_0", "Q1_0"},
                                       {"Q1_0", "Q2_0"},
                                       {"NVFP4", "NVFP4"}}) {
    const std::string conversion = concat(source, " as ", target);
    CAPTURE(conversion);
    const Format& format = format_named(target);
    auto held = random_bits(format_named(source), kColumns, 8, engine()).decode(0, 8);
    // A constant row, and one of zeros but for a lone weight where the format has a zero.
    std::fill_n(held.begin(), kColumns, -3.0F);
    std::fill_n(held.begin() + kColumns, kColumns, 0.0F);
    if (format.coding.code_bits() > 1) held[kColumns + 9] = 3 * 0x1p-10F;
    for (const int effort : {0, 1, kMaxEffort}) {
      if (effort == 0 && format.coding.has<E4m3Scales>()) continue;  // It tries too few scales.
      CHECK(round_trip(format, held, {.effort = effort}) == held);
      CHECK(round_trip(format, held, {.effort = effort, .importance = importance}) == held);
      CHECK(round_trip(format, held, {.effort = effort, .feedback = &feedback}) == held);
    }
  }
}

// The least weighted squared error that any of a fine series of scales, of either sign, gives.
double least_block_cost(const Format& format, std::span<const float> block,
                        std::span<const float> importance) {
  const int last_code = std::min(format.encoder_limits.last_code, format.coding.last_code());
  double least = INFINITY;
  for (int step = -1000; step <= 1000; ++step) {
    double cost = 0;
    for (size_t j = 0; j < block.size(); ++j) {
      double miss = INFINITY;
      for (int code = 0; code <= last_code; ++code)
        miss = std::min(miss, std::fabs(block[j] - 2e-4 * step * format.coding.level(code)));
      cost += importance[j] * miss * miss;
    }
    least = std::min(least, cost);
  }
  return least;
}

TEST_CASE("the scale of a long block is within 1% of the best for its importances") {
  const auto weights = heavy_tailed(1, 16);
  std::vector<float> importance = gaussian(kColumns, 17);
  for (float& each : importance) each = std::exp(2 * each);
  for (const Format* format : coded_formats()) {
    if (!format->coding.has<FloatScales>()) continue;
    CAPTURE(std::string(format->name));
    const auto decoded = round_trip(*format, weights, {.importance = importance});
    double cost = 0;
    for (size_t j = 0; j < kColumns; ++j)
      cost += importance[j] * std::pow(decoded[j] - weights[j], 2);
    double least = 0;
    for (size_t j = 0, size = format->block_weights; j < kColumns; j += size) {
      least += least_block_cost(*format, std::span(weights).subspan(j, size),
                                std::span(importance).subspan(j, size));
    }
    CHECK(cost < 1.01 * least);
  }
}

TEST_CASE("weights and settings that cannot be encoded are refused") {
  for (const Format& format : all_formats()) {
    auto weights = gaussian(3 * kColumns, 8);
    weights[2 * kColumns + 5] = NAN;
    check_refused("row 2 holds a NaN", [&] { encode(format, weights); });
    weights[kColumns] = -INFINITY;
    check_refused("row 1 holds an infinite", [&] { encode(format, weights); });
    weights[0] = 1e12F;
    if (format.is_quantized() || format.name == "F16") {
      check_refused("row 0 holds 1e+12", [&] { encode(format, weights); });
    }
  }
  const Format& format = format_named("IQ4_K");
  const std::vector<float> bad(kColumns, NAN);
  check_refused("importance of column 0", [&] { encode(format, {}, {.importance = bad}); });
  check_refused("3 importances",
                [&] { encode(format, {}, {.importance = std::span(bad).first(3)}); });
  check_refused("effort", [&] { encode(format, {}, {.effort = kMaxEffort + 1}); });
  check_refused("multiple of 256", [&] { const Encoder encoder(format, 576); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
