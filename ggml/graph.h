// A static graph. Every node yields fp32 rows, one for each token of a batch, and nodes run in the
// order in which they were added. The last is the result.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "ggml/tensor.h"

namespace tileq {

using NodeId = int;

namespace op {

// The batch's own rows of floats.
struct Input {};

// The row of `table` for each token's id, or for its position.
struct Embed {
  const Tensor* table;
  bool by_position = false;
};

// Scales each piece of a row, as long as `gain`, to a mean square of 1, then applies gain and bias.
struct Norm {
  const Tensor* gain;
  const Tensor* bias = nullptr;
  float epsilon = 0;
  bool centered = false;  // Subtracts the mean first: a layer norm.
};

// out[r] = dot(row r of matrix, x) + bias[r]. In a node, x is in the order of the stored columns.
struct Matmul {
  const Tensor* matrix;
  const Tensor* bias = nullptr;
  // Its errors reach the result undamped, so its weights are never rounded further for speed.
  bool sensitive = false;
};

struct Add {};
struct Gelu {};    // The tanh form.
struct Swiglu {};  // silu(first) * second.

// The cosines of position * frequency, then the sines, all times `magnitude`.
struct Angles {
  std::vector<float> frequencies;
  float magnitude = 1;
};

// Rotates each head of the first input by the Angles in the second. With n angles, a head's pairs
// are (2i, 2i + 1) or (i, i + n), and its values from 2n on stay as they are.
struct Rope {
  bool adjacent_pairs = false;
  int64_t head_size = 0;  // Graph::rope makes 0 into 2n.
};

// Stores the second and third inputs as fp16 keys and values at their positions, and attends from
// the first to all positions up to its own. Query heads share key heads evenly.
struct Attention {
  int64_t head_size;
  int64_t window = 0;  // Unless 0, a token sees only this many positions, its own included.
};

struct Columns {
  int64_t first;
  int64_t count;
};

// Drops the rows of tokens whose results are not wanted.
struct OutputRows {};

// out[j] = x[sources[j]], or zero for -1. Graph::matmul adds it where a matrix needs it.
struct Gather {
  std::vector<int32_t> sources;
};

// Shows its input's rows to the host, and yields nothing. `see` must not throw.
struct Watch {
  std::function<void(std::span<const float> rows)> see;
};

}  // namespace op

using Op = std::variant<op::Input, op::Embed, op::Norm, op::Matmul, op::Add, op::Gelu, op::Swiglu,
                        op::Angles, op::Rope, op::Attention, op::Columns, op::OutputRows,
                        op::Gather, op::Watch>;

struct Node {
  Op op;
  std::vector<NodeId> inputs;
  int64_t width = 0;
  bool outputs_only = false;  // It comes after an OutputRows.
};

// Each function adds a node, refusing shapes that disagree. Tensors must stay alive until the
// graph has been compiled.
class Graph {
 public:
  NodeId input(int64_t width);
  NodeId embed(const op::Embed& embed);
  NodeId norm(const op::Norm& norm, NodeId x);
  NodeId matmul(const op::Matmul& matmul, NodeId x);
  NodeId add(NodeId a, NodeId b);
  NodeId gelu(NodeId x);
  NodeId swiglu(NodeId gate, NodeId up);
  NodeId angles(std::vector<float> frequencies, float magnitude = 1);
  NodeId rope(op::Rope rope, NodeId x, NodeId angles);
  NodeId attention(const op::Attention& attention, NodeId queries, NodeId keys, NodeId values);
  NodeId columns(const op::Columns& columns, NodeId x);
  NodeId output_rows(NodeId x);
  void watch(op::Watch watch, NodeId x);

  // Notes that a layer starts here, and takes nothing from earlier ones but `x`.
  void begin_layer(NodeId x) { layer_inputs_.push_back(x); }
  void end_layers(NodeId x) { head_input_ = x; }
  int64_t layers() const { return std::ssize(layer_inputs_); }

  // Parts of the graph. One that does not start it takes the rows of the part before as its input.
  std::pair<Graph, Graph> split_before(int64_t layer) const;
  // These need end_layers. The stages are the embeddings, each layer, and the head, which is the
  // output matrix.
  std::pair<Graph, Graph> split_before_head() const { return split_after(head_input_); }
  int64_t stages() const { return layers() + 2; }
  Graph stage(int64_t index) const;

  // Every use of one matrix or table becomes a use of another of its shape. Neither may be grouped.
  void replace(const Tensor& old, const Tensor& replacement);

  const std::vector<Node>& nodes() const { return nodes_; }
  const Node& node(NodeId id) const { return nodes_.at(id); }
  int64_t width(NodeId id) const { return node(id).width; }

 private:
  NodeId append(Op op, std::vector<NodeId> inputs, int64_t width);
  std::pair<Graph, Graph> split_after(NodeId last) const;
  Graph between(NodeId input, NodeId last) const;
  NodeId gather(std::vector<int32_t> sources, NodeId x);
  int64_t common_width(std::string_view name, NodeId a, NodeId b) const;

  std::vector<Node> nodes_;
  std::vector<NodeId> layer_inputs_;
  NodeId head_input_ = -1;
  std::vector<std::shared_ptr<const Tensor>> stand_ins_;  // See KernelForm.
};

}  // namespace tileq
