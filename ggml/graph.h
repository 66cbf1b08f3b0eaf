// A static graph. Every node yields fp32 rows, one for each token of a batch, and nodes run in the
// order in which they were added. The last is the result.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "ggml/ops.h"

namespace tileq {

using NodeId = int;

// The matrix, stack or table that an op reads. Null if there is none.
const Tensor* weights_of(const Op& op);

// What a fused step does to an input as it reads it. It takes columns first.
struct Prelude {
  NodeId origin = -1;                    // The node that it stands for. Equal preludes agree on it.
  int64_t width = 0;                     // Of that node.
  std::optional<op::Columns> columns{};  // Its pieces may end before the input's row does.
  std::optional<op::Norm> norm{};
  std::optional<op::Rope> rope{};  // Its angles are the step's last input.
  bool turns_first = false;        // RoPE comes before the norm.
};

struct Node : Shape {
  Op op;
  std::vector<NodeId> inputs;
  // Only fuse() sets these: see Fusions.
  std::optional<op::Matmul> second{};
  std::optional<op::Map> finish{};
  int addends = 0;
  std::vector<Node> siblings{};
  std::map<int, Prelude> preludes{};  // By the input's place.
};

// Each function adds a node, refusing shapes that disagree. Tensors must stay alive until the
// graph has been compiled.
class Graph {
 public:
  NodeId input(int64_t width) { return append(op::Input{width}, {}); }
  NodeId embed(op::Embed embed);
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
  // Attention from other queries, with the keys, the values and the settings of an earlier one. In
  // one program, the two have one cache.
  NodeId attention_over(NodeId earlier, NodeId queries);

  NodeId convolution(const op::Convolution& convolution, NodeId x) {
    return append(convolution, {x});
  }
  NodeId delta_rule(const op::DeltaRule& rule, NodeId x, NodeId forgetting, NodeId writing) {
    return append(rule, {x, forgetting, writing});
  }
  NodeId gate_rows(const op::GateRows& gate, NodeId x, NodeId y) { return append(gate, {x, y}); }

  NodeId columns(op::Columns columns, NodeId x);
  NodeId concat(NodeId left, NodeId right) { return append(op::Concat{}, {left, right}); }
  NodeId gather(std::vector<int32_t> sources, NodeId x);
  NodeId output_rows(NodeId x) { return append(op::OutputRows{}, {x}); }
  void watch(op::Watch watch, NodeId x, std::optional<NodeId> route = {});

  // Keeps a tensor that no model file has, such as a constant, alive for the ops that name it.
  const Tensor* hold(Tensor tensor);

  // Notes that a layer starts here. It takes nothing from earlier ones but the residual `x`,
  // angles, and nodes that are carried.
  void begin_layer(NodeId x) { layer_cuts_.push_back(cut_after(x)); }
  void end_layers(NodeId x) { head_cut_ = cut_after(x); }
  int64_t layers() const { return std::ssize(layer_cuts_); }
  // Lets later layers read `x`.
  void carry(NodeId x);

  // Two parts of the graph. The result of the first is the input of the second: the residual, and
  // beside it the carried nodes that the second reads.
  std::pair<Graph, Graph> split_before(int64_t layer) const { return split(layer_cuts_.at(layer)); }
  // These need end_layers. The stages are the embeddings, each layer, and the head, which is the
  // output matrix and whatever follows it.
  std::pair<Graph, Graph> split_before_head() const { return split(head_cut_); }
  int64_t stages() const { return layers() + 2; }
  // The first node of a stage. For stages() itself, it is the number of nodes.
  NodeId stage_start(int64_t stage) const { return cut_before(stage).next; }
  // The residual that a stage after the first takes.
  NodeId stage_input(int64_t stage) const { return cut_before(stage).residual; }

  // For copying nodes from another graph, whose matrices are in the kernels' form already.
  NodeId append(Op op, std::vector<NodeId> inputs);
  // Makes these nodes the result, side by side.
  void end_with(std::span<const NodeId> results);

  // Every use of one matrix or table becomes a use of another. That has its shape, though a table
  // may have other rows. Neither may be grouped.
  void replace(const Tensor& old, const Tensor& replacement);

  const std::vector<Node>& nodes() const { return nodes_; }
  const Node& node(NodeId id) const;
  int64_t width(NodeId id) const { return node(id).width; }
  int64_t experts_used(NodeId route) const { return node(route).experts_used(); }

 private:
  struct Cut {
    NodeId residual = -1;
    NodeId next = 0;  // The first node after it.
  };

  Shape shape_of(const Op& op, const std::vector<NodeId>& inputs) const;

  // These are in graph_parts.cpp.
  Cut cut_after(NodeId residual) const;
  Cut final_cut() const;
  Cut cut_before(int64_t stage) const;
  std::vector<NodeId> carried_across(Cut cut, NodeId made_from, NodeId read_before) const;
  NodeId join(std::span<const NodeId> parts);
  void end_with(NodeId residual, std::vector<NodeId> carried);
  Graph before(Cut cut) const;
  Graph between(Cut from, Cut to) const;
  std::pair<Graph, Graph> split(Cut cut) const;

  // Puts a matrix, and `x`, which is one or more of its inputs, in the form that kernels take.
  void to_kernel_form(const Tensor*& matrix, NodeId& x, std::optional<NodeId> route = {});
  NodeId shared_gather(op::Gather gather, std::vector<NodeId> inputs);

  std::vector<Node> nodes_;
  std::vector<Cut> layer_cuts_;
  Cut head_cut_;
  std::set<NodeId> carried_;
  std::vector<std::shared_ptr<const Tensor>> held_;
};

}  // namespace tileq
