#include "ggml/graph.h"

#include <cmath>

#include "base/arithmetic.h"
#include "ggml/kernel_form.h"

namespace tileq {
namespace {

constexpr int64_t kMaxWidth = INT32_MAX;

void check_vector(const Tensor* tensor, int64_t length) {
  if (tensor != nullptr && (tensor->rows() != 1 || tensor->columns() != length)) {
    fail("tensor ", tensor->name, " is ", shape_text(tensor->shape), ", but must be a vector of ",
         length);
  }
}

// Const if `op` is.
template <class AnyOp>
auto* weights_field(AnyOp& op) {
  if (auto* matmul = std::get_if<op::Matmul>(&op)) return &matmul->matrix;
  if (auto* experts = std::get_if<op::Experts>(&op)) return &experts->stack;
  auto* embed = std::get_if<op::Embed>(&op);
  return embed == nullptr ? nullptr : &embed->table;
}

}  // namespace

const Tensor* weights_of(const Op& op) {
  const auto* field = weights_field(op);
  return field == nullptr ? nullptr : *field;
}

void op::Watch::show(int64_t tokens, std::span<const float> rows,
                     std::span<const float> routes) const {
  const int64_t used = routes.empty() ? 1 : std::ssize(routes) / tokens / 2;
  const int64_t sharing = tokens * used * columns / std::ssize(rows);
  for (int64_t i = 0; i < tokens * used; ++i) {
    see(routes.empty() ? 0 : static_cast<int64_t>(routes[i + i / used * used]),
        rows.subspan(i / sharing * columns, columns));
  }
}

const Node& Graph::node(NodeId id) const {
  if (id < 0 || id >= std::ssize(nodes_)) fail("the graph has no node ", id);
  return nodes_[id];
}

int64_t Graph::experts_used(NodeId route) const {
  const auto* found = std::get_if<op::Route>(&node(route).op);
  if (found == nullptr) fail("node ", route, " is not a route");
  return found->used;
}

NodeId Graph::append(Op op, std::vector<NodeId> inputs, int64_t width) {
  if (width > kMaxWidth) fail("a row of ", width, " is above the limit of ", kMaxWidth);
  if (width <= 0 && !std::holds_alternative<op::Watch>(op))
    fail("a node must have a positive width, not ", width);
  const bool after_selection = !inputs.empty() && node(inputs[0]).outputs_only;
  for (const NodeId id : inputs) {
    if (node(id).outputs_only != after_selection) {
      fail("a node cannot mix all rows with output rows");
    }
  }
  const bool selects = std::holds_alternative<op::OutputRows>(op);
  if (after_selection && (selects || std::holds_alternative<op::Attention>(op))) {
    fail("attention and output_rows need the rows of all tokens");
  }
  nodes_.push_back({std::move(op), std::move(inputs), width, after_selection || selects});
  return static_cast<NodeId>(nodes_.size()) - 1;
}

int64_t Graph::common_width(std::string_view name, NodeId a, NodeId b) const {
  if (width(a) != width(b)) fail(name, ": the widths ", width(a), " and ", width(b), " differ");
  return width(a);
}

NodeId Graph::input(int64_t width) { return append(op::Input{}, {}, width); }

NodeId Graph::embed(const op::Embed& embed) {
  check_matrix(*embed.table);
  if (embed.table->format->is_grouped()) {
    fail("tensor ", embed.table->name, ": embeddings cannot be ", embed.table->format->name,
         "; use a checkpoint that leaves them unquantized");
  }
  return append(embed, {}, embed.table->columns());
}

NodeId Graph::norm(const op::Norm& norm, NodeId x) {
  if (!std::isfinite(norm.epsilon) || norm.epsilon < 0)
    fail("norm: epsilon is ", norm.epsilon, ", but must be finite and not negative");
  const int64_t piece = norm.gain->columns();
  check_vector(norm.gain, width(x) % piece == 0 ? piece : width(x));
  check_vector(norm.bias, piece);
  return append(norm, {x}, width(x));
}

NodeId Graph::matmul(const op::Matmul& matmul, NodeId x) {
  const Tensor& matrix = *matmul.matrix;
  if (matrix.columns() != width(x)) {
    fail("matmul: tensor ", matrix.name, " has rows of ", matrix.columns(), ", but its input has ",
         width(x));
  }
  check_matrix(matrix);
  check_vector(matmul.bias, matrix.rows());
  const auto [usable, input] = in_kernel_form(matrix, x);
  return append(op::Matmul{usable, matmul.bias, matmul.sensitive}, {input}, matrix.rows());
}

NodeId Graph::route(const op::Route& route, NodeId scores) {
  if (width(scores) > kMaxExperts) {
    fail("route: ", width(scores), " experts are above the limit of ", kMaxExperts);
  }
  if (const int64_t most = std::min(width(scores), kMaxExpertsUsed);
      route.used < 1 || route.used > most) {
    fail("route: a token can use from 1 to ", most, " experts, not ", route.used);
  }
  return append(route, {scores}, 2 * route.used);
}

NodeId Graph::experts(const op::Experts& experts, NodeId x, NodeId route) {
  const Tensor& stack = *experts.stack;
  stack.check_decodable();
  const int64_t used = experts_used(route);
  if (const int64_t count = width(node(route).inputs[0]); stack.matrices() != count) {
    fail("experts: tensor ", stack.name, " is ", shape_text(stack.shape), ", but the route has ",
         count, " experts");
  }
  if (width(x) != stack.columns() && width(x) != used * stack.columns()) {
    fail("experts: tensor ", stack.name, " has rows of ", stack.columns(), ", but its input has ",
         width(x), " for ", used, " experts");
  }
  const auto [usable, input] = in_kernel_form(stack, x);
  return append(op::Experts{usable}, {input, route}, checked_product(used, stack.matrix_rows()));
}

NodeId Graph::blend(NodeId x, NodeId route) {
  const int64_t used = experts_used(route);
  if (width(x) % used != 0) fail("blend: a row of ", width(x), " is not ", used, " equal parts");
  return append(op::Blend{}, {x, route}, width(x) / used);
}

std::pair<const Tensor*, NodeId> Graph::in_kernel_form(const Tensor& matrix, NodeId x) {
  KernelForm form = kernel_form(matrix);
  const Tensor* usable =
      form.matrix ? stand_ins_.emplace_back(std::make_shared<Tensor>(std::move(*form.matrix))).get()
                  : &matrix;
  if (form.sources.empty()) return {usable, x};
  std::vector<int32_t> sources;
  for (int64_t first = 0; first < width(x); first += matrix.columns()) {
    for (const int32_t source : form.sources)
      sources.push_back(source < 0 ? source : static_cast<int32_t>(first + source));
  }
  return {usable, gather(std::move(sources), x)};
}

// Matrices that agree on it share one, and so also the rounding of its result.
NodeId Graph::gather(std::vector<int32_t> sources, NodeId x) {
  for (NodeId id = x + 1; id < std::ssize(nodes_); ++id) {
    const auto* earlier = std::get_if<op::Gather>(&node(id).op);
    if (earlier != nullptr && node(id).inputs[0] == x && earlier->sources == sources) return id;
  }
  const int64_t count = std::ssize(sources);
  return append(op::Gather{std::move(sources)}, {x}, count);
}

NodeId Graph::add(NodeId a, NodeId b) {
  return append(op::Add{}, {a, b}, common_width("add", a, b));
}

NodeId Graph::gelu(NodeId x) { return append(op::Gelu{}, {x}, width(x)); }

NodeId Graph::swiglu(NodeId gate, NodeId up) {
  return append(op::Swiglu{}, {gate, up}, common_width("swiglu", gate, up));
}

NodeId Graph::angles(std::vector<float> frequencies, float magnitude) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    // Otherwise the angle of a late position would be infinite.
    if (!std::isfinite(frequencies[i] * static_cast<float>(kMaxContext)))
      fail("angles: frequency ", i, " is ", frequencies[i]);
  }
  if (!std::isfinite(magnitude)) fail("angles: the magnitude is ", magnitude);
  const int64_t rotated = 2 * std::ssize(frequencies);
  return append(op::Angles{std::move(frequencies), magnitude}, {}, rotated);
}

NodeId Graph::rope(op::Rope rope, NodeId x, NodeId angles) {
  if (rope.head_size == 0) rope.head_size = width(angles);
  if (width(angles) % 2 != 0 || width(angles) > rope.head_size) {
    fail("rope: ", width(angles), " values are not pairs within a head of ", rope.head_size);
  }
  if (rope.head_size % 2 != 0 || width(x) % rope.head_size != 0) {
    fail("rope: a row of ", width(x), " is not whole heads of ", rope.head_size, " in pairs");
  }
  return append(rope, {x, angles}, width(x));
}

NodeId Graph::attention(const op::Attention& attention, NodeId queries, NodeId keys,
                        NodeId values) {
  const int64_t key_width = common_width("attention", keys, values);
  if (attention.head_size <= 0 || key_width % attention.head_size != 0 ||
      width(queries) % key_width != 0) {
    fail("attention: queries of ", width(queries), " cannot share keys of ", key_width,
         " in heads of ", attention.head_size);
  }
  if (attention.head_size > kMaxHeadSize) {
    fail("attention: the head size is ", attention.head_size, ", above the limit of ",
         kMaxHeadSize);
  }
  if (attention.window < 0) fail("attention: the window is ", attention.window);
  return append(attention, {queries, keys, values}, width(queries));
}

NodeId Graph::columns(const op::Columns& columns, NodeId x) {
  if (columns.first < 0 || columns.count > width(x) - columns.first) {
    fail("columns: ", columns.count, " from ", columns.first, " do not lie in a row of ", width(x));
  }
  return append(columns, {x}, columns.count);
}

NodeId Graph::output_rows(NodeId x) { return append(op::OutputRows{}, {x}, width(x)); }

void Graph::watch(op::Watch watch, NodeId x, std::optional<NodeId> route) {
  if (watch.columns == 0) watch.columns = width(x);
  if (width(x) != watch.columns && !(route && width(x) == experts_used(*route) * watch.columns)) {
    fail("watch: rows of ", watch.columns, " are not what a node of ", width(x), " holds");
  }
  append(std::move(watch), route ? std::vector{x, *route} : std::vector{x}, 0);
}

std::pair<Graph, Graph> Graph::split_before(int64_t layer) const {
  return split_after(layer_inputs_.at(layer));
}

std::pair<Graph, Graph> Graph::split_after(NodeId last) const {
  Graph first = *this;
  first.nodes_.resize(last + 1);
  std::erase_if(first.layer_inputs_, [&](NodeId input) { return input >= last; });
  return {std::move(first), between(last, static_cast<NodeId>(nodes_.size()) - 1)};
}

Graph Graph::stage(int64_t index) const {
  std::vector<NodeId> ends = layer_inputs_;
  ends.insert(ends.end(), {head_input_, static_cast<NodeId>(nodes_.size()) - 1});
  return index == 0 ? split_after(ends[0]).first : between(ends.at(index - 1), ends.at(index));
}

Graph Graph::between(NodeId input, NodeId last) const {
  Graph part;
  part.stand_ins_ = stand_ins_;
  std::vector<NodeId> renamed(nodes_.size(), -1);
  renamed.at(input) = part.input(width(input));
  for (NodeId id = 0; id <= last; ++id) {
    // Angles depend on the position alone, so each part computes its own.
    if (id <= input && !std::holds_alternative<op::Angles>(node(id).op)) continue;
    Node copy = node(id);
    for (NodeId& source : copy.inputs) {
      if (renamed[source] < 0) fail("a layer reads more than its input from earlier ones");
      source = renamed[source];
    }
    renamed[id] = part.append(std::move(copy.op), std::move(copy.inputs), copy.width);
  }
  return part;
}

void Graph::replace(const Tensor& old, const Tensor& replacement) {
  for (Node& each : nodes_) {
    if (weights_of(each.op) == &old) *weights_field(each.op) = &replacement;
  }
}

}  // namespace tileq
