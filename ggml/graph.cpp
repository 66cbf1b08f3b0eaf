#include "ggml/graph.h"

#include "base/error.h"
#include "ggml/bundles.h"
#include "ggml/kernel_form.h"

namespace tileq {
namespace {

constexpr int64_t kMaxWidth = INT32_MAX;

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

const Node& Graph::node(NodeId id) const {
  if (id < 0 || id >= std::ssize(nodes_)) fail("the graph has no node ", id);
  return nodes_[id];
}

Shape Graph::shape_of(const Op& op, const std::vector<NodeId>& inputs) const {
  std::vector<Shape> in;
  for (const NodeId id : inputs) {
    in.push_back(node(id));
    if (in.back().outputs_only != in.front().outputs_only) {
      fail("a node cannot mix all rows with output rows");
    }
  }
  Shape shape = std::visit([&](const auto& each) { return each.shape(in); }, op);
  if (shape.width > kMaxWidth) fail("a row of ", shape.width, " is above the limit of ", kMaxWidth);
  if (shape.width <= 0 && !std::holds_alternative<op::Watch>(op))
    fail("a node must have a positive width, not ", shape.width);
  shape.outputs_only |= !in.empty() && in.front().outputs_only;
  return shape;
}

NodeId Graph::append(Op op, std::vector<NodeId> inputs) {
  const Shape shape = shape_of(op, inputs);
  nodes_.push_back({shape, std::move(op), std::move(inputs)});
  return static_cast<NodeId>(nodes_.size()) - 1;
}

NodeId Graph::embed(op::Embed embed) {
  if (embed.table->format->is_interleaved()) embed.table = hold(deinterleaved(*embed.table));
  return append(embed, {});
}

NodeId Graph::matmul(op::Matmul matmul, NodeId x) {
  shape_of(matmul, {x});
  to_kernel_form(matmul.matrix, x);
  return append(matmul, {x});
}

NodeId Graph::experts(op::Experts experts, NodeId x, NodeId route) {
  shape_of(experts, {x, route});
  to_kernel_form(experts.stack, x, route);
  return append(experts, {x, route});
}

void Graph::to_kernel_form(const Tensor*& matrix, NodeId& x, std::optional<NodeId> route) {
  KernelForm form = kernel_form(*matrix);
  if (route && matrix->column_orders() > 1 && !form.sources.empty()) {
    x = shared_gather({std::move(form.sources), matrix->columns()}, {x, *route});
  } else if (!form.sources.empty()) {
    std::vector<int32_t> sources;
    for (int64_t first = 0; first < width(x); first += matrix->columns()) {
      for (const int32_t source : form.sources)
        sources.push_back(source < 0 ? source : static_cast<int32_t>(first + source));
    }
    x = gather(std::move(sources), x);
  }
  if (form.matrix) matrix = hold(std::move(*form.matrix));
}

const Tensor* Graph::hold(Tensor tensor) {
  return held_.emplace_back(std::make_shared<Tensor>(std::move(tensor))).get();
}

NodeId Graph::columns(op::Columns columns, NodeId x) {
  if (columns.piece == 0) columns.piece = width(x);
  return append(columns, {x});
}

NodeId Graph::gather(std::vector<int32_t> sources, NodeId x) {
  return shared_gather({std::move(sources)}, {x});
}

// Matrices that agree on it share one, and so also the rounding of its result.
NodeId Graph::shared_gather(op::Gather gather, std::vector<NodeId> inputs) {
  for (NodeId id = inputs[0] + 1; id < std::ssize(nodes_); ++id) {
    const auto* earlier = std::get_if<op::Gather>(&node(id).op);
    if (earlier != nullptr && node(id).inputs == inputs && earlier->columns == gather.columns &&
        earlier->sources == gather.sources) {
      return id;
    }
  }
  return append(std::move(gather), std::move(inputs));
}

NodeId Graph::rope(op::Rope rope, NodeId x, NodeId angles) {
  if (rope.head_size == 0) rope.head_size = width(angles);
  return append(rope, {x, angles});
}

void Graph::watch(op::Watch watch, NodeId x, std::optional<NodeId> route) {
  if (watch.columns == 0) watch.columns = width(x);
  append(std::move(watch), route ? std::vector{x, *route} : std::vector{x});
}

NodeId Graph::attention_over(NodeId earlier, NodeId queries) {
  if (!std::holds_alternative<op::Attention>(node(earlier).op))
    fail("node ", earlier, " is not attention");
  auto& attention = std::get<op::Attention>(nodes_[earlier].op);
  if (attention.cache_name == 0) attention.cache_name = earlier + 1;
  const NodeId keys = node(earlier).inputs[1];
  const NodeId values = node(earlier).inputs[2];
  // A part of the graph that lacks the earlier node fills a cache of its own from these.
  carry(keys);
  carry(values);
  return append(attention, {queries, keys, values});
}

void Graph::replace(const Tensor& old, const Tensor& replacement) {
  for (Node& each : nodes_) {
    if (weights_of(each.op) == &old) *weights_field(each.op) = &replacement;
  }
}

}  // namespace tileq
