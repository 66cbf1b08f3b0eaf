#include "quants/encode.h"

#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "base/error.h"
#include "quants/decode.h"
#include "quants/e4m3.h"
#include "quants/grouped.h"
#include "quants/search/codewords/codeword_search.h"
#include "quants/search/feedback_search.h"

namespace tileq {
namespace {

int checked_effort(int effort) {
  if (effort < 0 || effort > kMaxEffort)
    fail("the effort is ", effort, ", but must be from 0 to ", kMaxEffort);
  return effort;
}

ErrorSums error_of(const Format& format, const uint8_t* bytes, std::span<const float> row,
                   std::span<float> decoded) {
  decode_row(format, bytes, decoded);
  double error = 0;
  double weights = 0;
#pragma omp simd reduction(+ : error, weights)
  for (size_t j = 0; j < row.size(); ++j) {
    const double weight = row[j];
    error += (decoded[j] - weight) * (decoded[j] - weight);
    weights += weight * weight;
  }
  return {error, weights};
}

// Each is raised to a millionth of the largest in its own group, which keeps every weight in the
// fit and leaves the other groups as they are.
std::vector<float> floored(std::span<const float> importance, int64_t row_weights,
                           int64_t group_weights) {
  constexpr float kFloor = 1e-6F;
  std::vector<float> result(row_weights, 1);
  if (importance.empty()) return result;
  if (std::ssize(importance) != row_weights) {
    fail("there are ", importance.size(), " importances for rows of ", row_weights);
  }
  std::vector<float> largest(ceil_div(row_weights, group_weights));
  for (int64_t j = 0; j < row_weights; ++j) {
    if (!std::isfinite(importance[j]) || importance[j] < 0) {
      fail("the importance of column ", j, " is ", importance[j]);
    }
    largest[j / group_weights] = std::max(largest[j / group_weights], importance[j]);
  }
  // A group of zeros takes the floor of the least important other one.
  float least = std::ranges::max(largest);
  if (least == 0) return result;
  for (const float each : largest) least = each > 0 ? std::min(least, each) : least;
  for (int64_t j = 0; j < row_weights; ++j) {
    result[j] = std::max({importance[j], kFloor * std::max(largest[j / group_weights], least),
                          std::numeric_limits<float>::denorm_min()});
  }
  return result;
}

std::vector<float> relative_to_largest(std::vector<float> values) {
  const float largest = std::ranges::max(values);
  for (float& value : values) value = std::max(value / largest, std::numeric_limits<float>::min());
  return values;
}

int64_t checked_length(const Format& format, int64_t row_weights) {
  if (row_weights <= 0 || !format.fits(row_weights)) {
    fail(format.name, " needs rows that are a multiple of ", format.block_weights, " long, not ",
         row_weights);
  }
  return row_weights;
}

// The largest weight that comes back finite and unclipped, of either sign.
float largest_weight(const Format& format) {
  if (format.element == Element::kFloat32) return std::numeric_limits<float>::max();
  if (format.element == Element::kBfloat16) return to_float(Bfloat{0x7F7F});
  if (format.element == Element::kFloat8) return kE4m3[kLastE4m3];
  const Coding& coding = format.coding;
  if (format.element == Element::kFloat16 || coding.has<FloatScales>()) return kMaxHalf;
  if (coding.has<E4m3Scales>())
    return kE4m3[kLastE4m3] * E4m3Scales::kUnit * static_cast<float>(coding.largest_level());
  const IntegerScales scales = coding.integer_scales();
  // A codeword has few of its largest levels.
  const int level = coding.has_codewords()  ? coding.largest_level() / 3
                    : coding.has_minimums() ? 1
                                            : coding.level(coding.last_code());
  return kMaxHalf * scales.unit * static_cast<float>(level * std::max(scales.last(), 1));
}

template <class Stored>
void store_floats(std::span<const float> row, Stored (*convert)(float), uint8_t* out) {
  for (size_t j = 0; j < row.size(); ++j) store_as(out + j * sizeof(Stored), convert(row[j]));
}

}  // namespace

Encoder::Encoder(const Format& format, int64_t row_weights, const EncodeOptions& options)
    : settings_(format.is_grouped() ? Format{} : format, checked_effort(options.effort),
                options.isa),
      format_(format),
      feedback_(options.feedback),
      importance_(
          floored(options.feedback != nullptr ? options.feedback->importance() : options.importance,
                  checked_length(format, row_weights),
                  format.is_coded() ? format.coding.group_weights() : kSliceWeights)),
      relative_importance_(relative_to_largest(importance_)),
      largest_weight_(largest_weight(format)) {}

void Encoder::check_row(std::span<const float> row, int64_t index) const {
  const auto is_bad = [&](float weight) { return !(std::fabs(weight) <= largest_weight_); };
  if (std::count_if(row.begin(), row.end(), is_bad) == 0) return;  // Vectorizes, unlike a search.
  const float weight = *std::find_if(row.begin(), row.end(), is_bad);
  if (std::isnan(weight)) fail("row ", index, " holds a NaN");
  if (std::isinf(weight)) fail("row ", index, " holds an infinite weight");
  fail("row ", index, " holds ", weight, ", but ", format_.name, " reaches only ", largest_weight_);
}

template <class Search>
ErrorSums Encoder::search_rows(Search search, int64_t at_once, std::span<const float> weights,
                               uint8_t* out) const {
  const int64_t length = std::ssize(importance_);
  for (int64_t done = 0; done < std::ssize(weights); done += at_once * length) {
    int64_t first = 0;
    for (const Terms& terms : search.fit(
             weights.subspan(done, std::min(at_once * length, std::ssize(weights) - done)))) {
      format_.write_terms(terms, first, span_weights(length, first), out);
      first += kSpanWeights;
      if (first < length) continue;
      first = 0;
      out += format_.row_bytes(length);
    }
  }
  return search.sums();
}

ErrorSums Encoder::encode(std::span<const float> weights, uint8_t* out, int64_t first_row) const {
  const int64_t length = std::ssize(importance_);
  const int64_t rows = std::ssize(weights) / length;
  for (int64_t r = 0; r < rows; ++r) check_row(weights.subspan(r * length, length), first_row + r);
  if (search::needs_book(format_)) {
    return search_rows(search::CodewordSearch(settings_, format_, feedback_, importance_),
                       search::kGroupLanes, weights, out);
  }
  if (format_.is_coded() && !format_.is_grouped()) {
    if (feedback_ == nullptr)
      return search_rows(search::RowSearch(settings_, importance_), 1, weights, out);
    return search_rows(search::FeedbackSearch(settings_, *feedback_, importance_),
                       search::kGroupLanes, weights, out);
  }
  ErrorSums sums;
  std::vector<float> decoded(length);
  for (int64_t r = 0; r < rows; ++r) {
    const auto row = weights.subspan(r * length, length);
    uint8_t* bytes = out + r * format_.row_bytes(length);
    if (format_.is_grouped()) {
      GroupedRow terms(format_, length);
      terms.round(format_, row);
      terms.write(format_, bytes);
    } else if (format_.element == Element::kFloat16) {
      store_floats(row, to_half, bytes);
    } else if (format_.element == Element::kBfloat16) {
      store_floats(row, to_bfloat, bytes);
    } else if (format_.element == Element::kFloat8) {
      store_floats(row, to_e4m3, bytes);
    } else {
      std::memcpy(bytes, row.data(), row.size_bytes());
    }
    sums += error_of(format_, bytes, row, decoded);
  }
  return sums;
}

}  // namespace tileq
