#include "pipeline/quantize/lossless.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <set>

#include "base/arithmetic.h"
#include "base/cancel.h"
#include "base/letters.h"
#include "base/parallel.h"
#include "models/text/text.h"

namespace tileq {
namespace {

using Names = std::vector<std::string>;

const Format& plain_int4() { return format_named("Q4_0"); }

// With its rows interleaved or not.
bool is_plain_int4(const Format* format) {
  return format != nullptr && hold_same_numbers(*format, plain_int4());
}

bool has_plain_codes(const Tensor& tensor) {
  const Format& format = *tensor.format;
  const Coding& coding = format.coding;
  return format.is_grouped() && coding.code_bits() == 4 && !coding.has_table() &&
         !coding.has<ZeroPoints>() && format.has_whole_slices(tensor.columns()) &&
         tensor.column_order.empty();
}

// body(row, first column, its weights, its terms), with rows counted from `first_row`.
template <class Body>
void for_each_span(const Tensor& tensor, int64_t first_row, int64_t rows, const Body& body) {
  const std::vector<uint8_t> bytes = tensor.read(first_row, rows);
  const int64_t stride = tensor.row_bytes();
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t first = 0; first < tensor.columns(); first += kSpanWeights) {
      const int count = span_weights(tensor.columns(), first);
      body(r, first, count, tensor.format->read_terms(&bytes[r * stride], first, count));
    }
  }
}

bool scales_fit_halves(const Tensor& tensor, int threads) {
  const auto fits = [](float scale) { return to_float(to_half(scale)) == scale; };
  if (tensor.format->coding.get<FloatScales>().type == Element::kFloat16) return true;
  std::atomic<bool> all_fit = true;
  const int64_t piece = tensor.rows_per_piece();
  parallel_for(threads, ceil_div(tensor.rows(), piece), [&](int64_t i) {
    if (!all_fit) return;
    check_cancelled();
    for_each_span(tensor, i * piece, std::min(piece, tensor.rows() - i * piece),
                  [&](int64_t /*row*/, int64_t /*first*/, int /*count*/, const Terms& terms) {
                    if (!std::ranges::all_of(terms.float_scales, fits)) all_fit = false;
                  });
  });
  return all_fit;
}

Tensor as_plain_int4(const Tensor& tensor) {
  Tensor plain = tensor;
  plain.format = &plain_int4();
  plain.read_rows = [tensor, format = plain.format, stride = plain.row_bytes()](
                        int64_t first_row, int64_t rows, uint8_t* out) {
    for_each_span(tensor, first_row, rows,
                  [&](int64_t row, int64_t first, int count, const Terms& terms) {
                    format->write_terms(terms, first, count, out + row * stride);
                  });
  };
  return plain;
}

struct Repacking {
  std::function<bool(const Tensor& tensor)> is_wanted;
  bool widens;  // Whether one whose scales do not fit becomes F32, or stays.
};

ModelData repacked(ModelData source, const Repacking& how, int threads, Monitor& monitor) {
  const auto is_candidate = [&](const Tensor& tensor) {
    return has_plain_codes(tensor) && how.is_wanted(tensor);
  };
  if (std::ranges::none_of(source.tensors(), is_candidate)) return source;
  ModelData result;
  result.metadata = source.metadata;
  result.files = source.files;
  result.shards = source.shards;
  Names exact;
  Names unfit;
  for (const Tensor& tensor : source.tensors()) {
    if (!is_candidate(tensor)) {
      result.add(tensor);
    } else if (scales_fit_halves(tensor, threads)) {
      exact.push_back(tensor.name);
      result.add(as_plain_int4(tensor));
    } else {
      unfit.push_back(tensor.name);
      result.add(how.widens ? as_floats(tensor) : tensor);
    }
  }
  if (!exact.empty())
    monitor.log(concat(first_and_more(exact),
                       ": the scales fit fp16, so Q4_0 takes the codes as they are"));
  if (!unfit.empty()) {
    monitor.warn(concat(first_and_more(unfit), ": not every scale fits fp16, so Q4_0 ",
                        how.widens ? "would round the weights, and F32 is used; 'tileq quantize' "
                                     "makes a smaller file"
                                   : "has to round the weights"));
  }
  return result;
}

}  // namespace

ModelData repacked_for(const Recipe& recipe, bool has_budget, ModelData source, int threads,
                       Monitor& monitor) {
  Recipe lenient = recipe;
  lenient.allow_requantize = true;
  std::set<std::string> wanted;
  for (const Tensor& tensor : source.tensors()) {
    if (!has_plain_codes(tensor)) continue;
    const TypeChoice choice = choose_type(lenient, source, tensor);
    // Once it is Q4_0, a mix leaves it so, and a budget may.
    const bool may_stay =
        choice.is_open && !tensor.published_as.empty() &&
        (has_budget || (is_plain_int4(recipe.preset.format) && !recipe.allow_requantize));
    if (is_plain_int4(choice.format) || may_stay) wanted.insert(tensor.name);
  }
  const auto is_wanted = [&](const Tensor& tensor) { return wanted.contains(tensor.name); };
  return repacked(std::move(source), {is_wanted, false}, threads, monitor);
}

ModelData repacked_for_engines(ModelData source, int threads, Monitor& monitor) {
  const auto is_published = [](const Tensor& tensor) { return !tensor.published_as.empty(); };
  const auto is_grouped = [](const Tensor& tensor) { return tensor.format->is_grouped(); };
  const bool had_grouped = std::ranges::any_of(source.tensors(), is_grouped);
  ModelData result = repacked(std::move(source), {is_published, true}, threads, monitor);
  if (had_grouped && std::ranges::none_of(result.tensors(), is_grouped))
    result.metadata.set("general.file_type", Value::u32(plain_int4().file_type));
  return result;
}

void report_published(const Quantization& quantization, Monitor& monitor) {
  struct Group {
    Names names;
    std::set<std::string> roles;  // Of those that a rule could keep exact.
    std::string_view exact_type;
  };
  std::map<std::string, Group> groups;  // By what is said of them.
  for (const Conversion& each : quantization.conversions()) {
    const Tensor& source = each.source;
    const Format& chosen = *each.type.format;
    if (source.published_as.empty()) continue;
    const bool is_kept = each.is_lossless() || chosen.element == Element::kFloat32;
    const bool is_unchecked = has_plain_codes(source);
    const Format& exact = is_unchecked ? plain_int4() : *source.format;
    if (!is_kept && (exact.is_grouped() || hold_same_numbers(exact, chosen))) continue;
    Group& group =
        groups[concat(source.published_as, is_kept ? ", and kept exactly, as " : ", which ",
                      is_kept ? chosen.name : exact.name, is_kept ? "" : " holds exactly",
                      !is_kept && is_unchecked ? " if the scales fit fp16" : "")];
    group.names.push_back(source.name);
    group.exact_type = exact.name;
    if (!is_kept) group.roles.insert(tensor_role(source.name));
  }
  for (const auto& [fate, group] : groups) {
    const std::string offer = fmt::format("; --custom-q '\\b({})\\b={}' chooses that",
                                          fmt::join(group.roles, "|"), to_lower(group.exact_type));
    monitor.log(concat(first_and_more(group.names), ": published in ", fate,
                       group.roles.empty() ? "" : offer));
  }
}

}  // namespace tileq
