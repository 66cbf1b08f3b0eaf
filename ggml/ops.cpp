#include "ggml/ops.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "ggml/kernel_form.h"

namespace tileq {
namespace {

void check_vector(const Tensor* tensor, int64_t length) {
  if (tensor != nullptr && (tensor->rows() != 1 || tensor->columns() != length)) {
    fail("tensor ", tensor->name, " is ", shape_text(tensor->shape), ", but must be a vector of ",
         length);
  }
}

int64_t common_width(const char* name, const Shape& a, const Shape& b) {
  if (a.width != b.width) fail(name, ": the widths ", a.width, " and ", b.width, " differ");
  return a.width;
}

void check_soft_cap(float cap) {
  if (!std::isnormal(cap) || cap < 0) fail("a soft cap must be positive and finite, not ", cap);
}

void check_all_rows(const Shape& input) {
  if (input.outputs_only) fail("attention and output_rows need the rows of all tokens");
}

Shape route_shape(int64_t experts, int64_t used) {
  if (experts > kMaxExperts) {
    fail("route: ", experts, " experts are above the limit of ", kMaxExperts);
  }
  if (const int64_t most = std::min(experts, kMaxExpertsUsed); used < 1 || used > most) {
    fail("route: a token can use from 1 to ", most, " experts, not ", used);
  }
  return {2 * used, experts};
}

}  // namespace

int64_t Shape::experts_used() const {
  if (experts == 0) fail("a node of width ", width, " is not a route");
  return width / 2;
}

namespace op {

Shape Input::shape(Shapes /*in*/) const { return {width}; }

Shape Embed::shape(Shapes /*in*/) const {
  check_matrix(*table);
  if (table->format->is_grouped()) {
    fail("tensor ", table->name, ": embeddings cannot be ", table->format->name,
         "; use a checkpoint that leaves them unquantized");
  }
  return {table->columns()};
}

Shape Norm::shape(Shapes in) const {
  if (!std::isfinite(epsilon) || epsilon < 0)
    fail("norm: epsilon is ", epsilon, ", but must be finite and not negative");
  const int64_t piece = gain->columns();
  check_vector(gain, in[0].width % piece == 0 ? piece : in[0].width);
  check_vector(bias, piece);
  return {in[0].width};
}

Shape Matmul::shape(Shapes in) const {
  if (matrix->columns() != in[0].width) {
    fail("matmul: tensor ", matrix->name, " has rows of ", matrix->columns(),
         ", but its input has ", in[0].width);
  }
  check_matrix(*matrix);
  check_vector(bias, matrix->rows());
  return {matrix->rows()};
}

Shape Map::shape(Shapes in) const {
  if (function == Function::kSoftCap) check_soft_cap(parameter);
  if (!std::isfinite(parameter)) fail("a factor must be finite, not ", parameter);
  const char* name = function == Function::kAdd      ? "add"
                     : function == Function::kSwiglu ? "swiglu"
                                                     : "multiply";
  return {common_width(name, in.front(), in.back())};
}

Shape Route::shape(Shapes in) const {
  const int64_t experts = in[0].width;
  const Shape route = route_shape(experts, used);
  check_vector(bias, experts);
  check_vector(scales, experts);
  if (!std::isfinite(rule.scale)) fail("route: the scale is ", rule.scale);
  if (rule.groups < 1 || experts % rule.groups != 0 || (rule.groups > 1 && rule.groups == experts))
    fail("route: ", experts, " experts do not form ", rule.groups, " groups of two or more");
  if (rule.groups_used > rule.groups || experts / rule.groups * rule.groups_used < used) {
    fail("route: a token cannot take ", used, " of ", experts, " experts from ", rule.groups_used,
         " of ", rule.groups, " groups");
  }
  return route;
}

Shape GivenRoute::shape(Shapes in) const {
  return route_shape(experts, common_width("route", in[0], in[1]));
}

Shape Experts::shape(Shapes in) const {
  stack->check_decodable();
  const int64_t used = in[1].experts_used();
  if (stack->matrices() != in[1].experts) {
    fail("experts: tensor ", stack->name, " is ", shape_text(stack->shape), ", but the route has ",
         in[1].experts, " experts");
  }
  if (in[0].width != stack->columns() && in[0].width != used * stack->columns()) {
    fail("experts: tensor ", stack->name, " has rows of ", stack->columns(), ", but its input has ",
         in[0].width, " for ", used, " experts");
  }
  if (bias != nullptr &&
      (bias->columns() != stack->matrix_rows() || bias->rows() != stack->matrices())) {
    fail("tensor ", bias->name, " is ", shape_text(bias->shape), ", but must be ",
         stack->matrix_rows(), " x ", stack->matrices());
  }
  return {checked_product(used, stack->matrix_rows())};
}

Shape Blend::shape(Shapes in) {
  const int64_t used = in[1].experts_used();
  if (in[0].width % used != 0)
    fail("blend: a row of ", in[0].width, " is not ", used, " equal parts");
  return {in[0].width / used};
}

Shape Angles::shape(Shapes /*in*/) const {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    // Otherwise the angle of a late position would be infinite.
    if (!std::isfinite(frequencies[i] * static_cast<float>(kMaxContext)))
      fail("angles: frequency ", i, " is ", frequencies[i]);
  }
  if (!std::isfinite(magnitude)) fail("angles: the magnitude is ", magnitude);
  return {2 * std::ssize(frequencies)};
}

Shape Rope::shape(Shapes in) const {
  if (in[1].width % 2 != 0 || in[1].width > head_size) {
    fail("rope: ", in[1].width, " values are not pairs within a head of ", head_size);
  }
  if (head_size % 2 != 0 || in[0].width % head_size != 0) {
    fail("rope: a row of ", in[0].width, " is not whole heads of ", head_size, " in pairs");
  }
  return {in[0].width};
}

Shape Attention::shape(Shapes in) const {
  const int64_t key_width = common_width("attention", in[1], in[2]);
  if (head_size <= 0 || key_width % head_size != 0 || in[0].width % key_width != 0) {
    fail("attention: queries of ", in[0].width, " cannot share keys of ", key_width,
         " in heads of ", head_size);
  }
  if (head_size > kMaxHeadSize) {
    fail("attention: the head size is ", head_size, ", above the limit of ", kMaxHeadSize);
  }
  if (window < 0) fail("attention: the window is ", window);
  if (!std::isfinite(scale)) fail("attention: the scale is ", scale);
  if (soft_cap != 0) check_soft_cap(soft_cap);
  if (!std::isfinite(temperature.weight) || temperature.period < 1) {
    fail("attention: the temperature grows by ", temperature.weight, " with a period of ",
         temperature.period);
  }
  check_vector(sinks, in[0].width / head_size);
  check_all_rows(in[0]);
  return {in[0].width};
}

Shape Convolution::shape(Shapes in) const {
  check_matrix(*weights);
  if (weights->rows() != in[0].width || weights->columns() < 2 ||
      weights->columns() > kMaxConvolutionTaps) {
    fail("convolution: tensor ", weights->name, " is ", shape_text(weights->shape),
         ", but must have 2 to ", kMaxConvolutionTaps, " taps for each of ", in[0].width,
         " channels");
  }
  if (in[0].outputs_only) fail("a convolution needs the rows of all tokens");
  return {in[0].width};
}

std::vector<float> Convolution::by_tap() const {
  const std::vector<float> stored = finite_vector(weights);
  const int64_t taps = weights->columns();
  const int64_t channels = weights->rows();
  std::vector<float> result(stored.size());
  for (int64_t i = 0; i < std::ssize(stored); ++i)
    result[i % taps * channels + i / taps] = stored[i];
  return result;
}

Shape DeltaRule::shape(Shapes in) const {
  if (std::min({heads.key_heads, heads.value_heads, heads.key_size, heads.value_size}) < 1 ||
      std::max(heads.key_size, heads.value_size) > kMaxDeltaHeadSize ||
      heads.value_heads > kMaxDeltaHeads || heads.value_heads % heads.key_heads != 0) {
    fail("delta rule: ", heads.value_heads, " value heads of ", heads.value_size, " cannot share ",
         heads.key_heads, " key heads of ", heads.key_size, "; the limits are ", kMaxDeltaHeads,
         " heads of ", kMaxDeltaHeadSize);
  }
  if (in[0].width != heads.width() ||
      common_width("delta rule", in[1], in[2]) != heads.value_heads) {
    fail("delta rule: its inputs have ", in[0].width, " and ", in[1].width, " values, not ",
         heads.width(), " and ", heads.value_heads);
  }
  check_vector(rates, heads.value_heads);
  check_vector(bias, heads.value_heads);
  if (in[0].outputs_only) fail("the delta rule needs the rows of all tokens");
  return {heads.value_width()};
}

Shape GateRows::shape(Shapes in) const {
  check_vector(vector, in[0].width);
  return {in[1].width};
}

Shape LatentAttention::shape(Shapes in) const {
  const int64_t heads = in[0].width / in[2].width;
  if (in[0].width != heads * in[2].width || in[1].width != heads * in[3].width) {
    fail("latent attention: queries of ", in[0].width, " and ", in[1].width,
         " are not the same heads of ", in[2].width, " and ", in[3].width);
  }
  if (const int64_t size = std::max(in[2].width, in[3].width); size > kMaxHeadSize)
    fail("latent attention: a key of ", size, " is above the limit of ", kMaxHeadSize);
  if (heads > kMaxExpertsUsed)
    fail("latent attention: ", heads, " heads are above the limit of ", kMaxExpertsUsed);
  if (!std::isfinite(scale)) fail("latent attention: the scale is ", scale);
  check_all_rows(in[0]);
  return {in[0].width};
}

Shape EveryExpert::shape(Shapes /*in*/) const {
  if (experts > kMaxExpertsUsed)
    fail(experts, " heads with matrices of their own are above the limit of ", kMaxExpertsUsed);
  return route_shape(experts, experts);
}

std::vector<float> EveryExpert::route() const {
  std::vector<float> row(2 * experts, 1);
  for (int64_t i = 0; i < experts; ++i) row[i] = static_cast<float>(i);
  return row;
}

Shape Columns::shape(Shapes in) const {
  if (piece < 1 || in[0].width % piece != 0)
    fail("columns: a row of ", in[0].width, " is not whole pieces of ", piece);
  if (first < 0 || count < 0 || count > piece - first) {
    fail("columns: ", count, " from ", first, " do not lie in a row of ", piece);
  }
  return {in[0].width / piece * count};
}

Shape Concat::shape(Shapes in) { return {in[0].width + in[1].width}; }

Shape OutputRows::shape(Shapes in) {
  check_all_rows(in[0]);
  return {in[0].width, in[0].experts, true};
}

Shape Gather::shape(Shapes in) const {
  if (in.size() == 1) return {std::ssize(sources)};
  return {in[1].experts_used() * (std::ssize(sources) / in[1].experts)};
}

Shape Watch::shape(Shapes in) const {
  const int64_t used = in.size() > 1 ? in[1].experts_used() : 1;
  if (in[0].width != columns && in[0].width != used * columns) {
    fail("watch: rows of ", columns, " are not what a node of ", in[0].width, " holds");
  }
  return {};
}

void Watch::show(int64_t tokens, std::span<const float> rows, std::span<const float> routes) const {
  const int64_t used = routes.empty() ? 1 : std::ssize(routes) / tokens / 2;
  const int64_t sharing = tokens * used * columns / std::ssize(rows);
  for (int64_t i = 0; i < tokens * used; ++i) {
    see(routes.empty() ? 0 : static_cast<int64_t>(routes[i + i / used * used]),
        rows.subspan(i / sharing * columns, columns));
  }
}

}  // namespace op
}  // namespace tileq
