// A static graph. Every node yields fp32 rows, one for each token of a batch, and nodes run in the
// order in which they were added. The last is the result.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ggml/ops.h"

namespace tileq {

using NodeId = int;

// The matrix, stack or table that an op reads. Null if there is none.
const Tensor* weights_of(const Op& op);

struct Node : Shape {
  Op op;
  std::vector<NodeId> inputs;
  // Only fuse() sets these: see Fusions.
  std::optional<op::Matmul> second{};
  std::optional<op::Map> finish{};
};

// Each function adds a node, refusing shapes that disagree. Tensors must stay alive until the
// graph has been compiled.
class Graph {
 public:
  NodeId input(int64_t width) { return append(op::Input{width}, {}); }
  NodeId embed(const op::Embed& embed) { return append(embed, {}); }
  NodeId norm(const op::Norm& norm, NodeId x) { return append(norm, {x}); }
  NodeId matmul(op::Matmul matmul, NodeId x);

  NodeId map(const op::Map& map, NodeId a, NodeId b) { return append(map, {a, b}); }
  NodeId scale(float factor, NodeId x) { return append(op::Map{Function::kScale, factor}, {x}); }
  NodeId soft_cap(float cap, NodeId x) { return append(op::Map{Function::kSoftCap, cap}, {x}); }
  NodeId gelu(NodeId x) { return append(op::Map{Function::kGelu}, {x}); }
  NodeId add(NodeId a, NodeId b) { return append(op::Map{Function::kAdd}, {a, b}); }
  NodeId multiply(NodeId a, NodeId b) { return append(op::Map{Function::kMultiply}, {a, b}); }
  NodeId swiglu(NodeId gate, NodeId up) { return append(op::Map{Function::kSwiglu}, {gate, up}); }

  NodeId route(const op::Route& route, NodeId scores) { return append(route, {scores}); }
  NodeId given_route(const op::GivenRoute& route, NodeId indices, NodeId routing_weights) {
    return append(route, {indices, routing_weights});
  }
  NodeId every_expert(int64_t experts) { return append(op::EveryExpert{experts}, {}); }
  NodeId experts(op::Experts experts, NodeId x, NodeId route);
  NodeId blend(NodeId x, NodeId route) { return append(op::Blend{}, {x, route}); }

  NodeId angles(std::vector<float> frequencies, float magnitude = 1) {
    return append(op::Angles{std::move(frequencies), magnitude}, {});
  }
  NodeId rope(op::Rope rope, NodeId x, NodeId angles);
  NodeId latent_attention(float scale, NodeId queries, NodeId turned_queries, NodeId latents,
                          NodeId turned_keys) {
    return append(op::LatentAttention{scale}, {queries, turned_queries, latents, turned_keys});
  }
  NodeId attention(const op::Attention& attention, NodeId queries, NodeId keys, NodeId values) {
    return append(attention, {queries, keys, values});
  }

  NodeId columns(op::Columns columns, NodeId x);
  NodeId concat(NodeId left, NodeId right) { return append(op::Concat{}, {left, right}); }
  NodeId gather(std::vector<int32_t> sources, NodeId x);
  NodeId output_rows(NodeId x) { return append(op::OutputRows{}, {x}); }
  void watch(op::Watch watch, NodeId x, std::optional<NodeId> route = {});

  // Keeps a tensor that no model file has, such as a constant, alive for the ops that name it.
  const Tensor* hold(Tensor tensor);

  // Notes that a layer starts here, and takes nothing from earlier ones but `x`.
  void begin_layer(NodeId x) { layer_inputs_.push_back(x); }
  void end_layers(NodeId x) { head_input_ = x; }
  int64_t layers() const { return std::ssize(layer_inputs_); }

  // Parts of the graph. One that does not start it takes the rows of the part before as its input.
  std::pair<Graph, Graph> split_before(int64_t layer) const;
  // These need end_layers. The stages are the embeddings, each layer, and the head, which is the
  // output matrix and whatever follows it.
  std::pair<Graph, Graph> split_before_head() const { return split_after(head_input_); }
  int64_t stages() const { return layers() + 2; }
  Graph stage(int64_t index) const;

  // Every use of one matrix or table becomes a use of another of its shape. Neither may be grouped.
  void replace(const Tensor& old, const Tensor& replacement);

  const std::vector<Node>& nodes() const { return nodes_; }
  const Node& node(NodeId id) const;
  int64_t width(NodeId id) const { return node(id).width; }
  int64_t experts_used(NodeId route) const { return node(route).experts_used(); }

 private:
  Shape shape_of(const Op& op, const std::vector<NodeId>& inputs) const;
  NodeId append(Op op, std::vector<NodeId> inputs);
  std::pair<Graph, Graph> split_after(NodeId last) const;
  Graph between(NodeId input, NodeId last) const;
  // Puts a matrix, and `x`, which is one or more of its inputs, in the form that kernels take.
  void to_kernel_form(const Tensor*& matrix, NodeId& x);

  std::vector<Node> nodes_;
  std::vector<NodeId> layer_inputs_;
  NodeId head_input_ = -1;
  std::vector<std::shared_ptr<const Tensor>> held_;
};

}  // namespace tileq
