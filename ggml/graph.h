// A static graph. Every node yields fp32 rows, one for each token of a batch, and nodes run in the
// order in which they were added. The last is the result.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "ggml/tensor.h"

namespace tileq {

using NodeId = int;

inline constexpr int64_t kMaxContext = 1 << 24;
inline constexpr int64_t kMaxHeadSize = 512;
inline constexpr int64_t kMaxExperts = 4096;
inline constexpr int64_t kMaxExpertsUsed = 256;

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

// Picks the `used` largest of a token's scores, one for each expert. A tie goes to the first. Its
// row is their indices, best first, and then their routing weights, which are the softmax of those
// scores.
struct Route {
  int64_t used;
};

// For each expert in the second input, a Route, the product with its matrix of the stack. The first
// input is one row for all of them, or a row for each, side by side as the products are.
struct Experts {
  const Tensor* stack;
};

// The sum of the experts' rows, each times its routing weight in the second input, a Route.
struct Blend {};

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

// Stores the second and third inputs as keys and values at their positions, with the precision of
// fp16 and the range of fp32. It attends from the first to all positions up to its own. Query heads
// share key heads evenly.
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

// Shows the host the rows that a matrix multiplies, and yields nothing. With a Route as its second
// input, they are those of a stack of experts. `see` must not throw.
struct Watch {
  std::function<void(int64_t expert, std::span<const float> row)> see;
  int64_t columns = 0;  // Of those rows. Graph::watch makes 0 into its input's width.

  // Calls `see` in the order of the tokens. `routes` is empty without a Route.
  void show(int64_t tokens, std::span<const float> rows, std::span<const float> routes) const;
};

}  // namespace op

using Op = std::variant<op::Input, op::Embed, op::Norm, op::Matmul, op::Add, op::Gelu, op::Swiglu,
                        op::Angles, op::Rope, op::Attention, op::Columns, op::OutputRows,
                        op::Gather, op::Watch, op::Route, op::Experts, op::Blend>;

// The matrix, stack or table that an op reads. Null if there is none.
const Tensor* weights_of(const Op& op);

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
  NodeId route(const op::Route& route, NodeId scores);
  NodeId experts(const op::Experts& experts, NodeId x, NodeId route);
  NodeId blend(NodeId x, NodeId route);
  NodeId add(NodeId a, NodeId b);
  NodeId gelu(NodeId x);
  NodeId swiglu(NodeId gate, NodeId up);
  NodeId angles(std::vector<float> frequencies, float magnitude = 1);
  NodeId rope(op::Rope rope, NodeId x, NodeId angles);
  NodeId attention(const op::Attention& attention, NodeId queries, NodeId keys, NodeId values);
  NodeId columns(const op::Columns& columns, NodeId x);
  NodeId output_rows(NodeId x);
  void watch(op::Watch watch, NodeId x, std::optional<NodeId> route = {});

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
  const Node& node(NodeId id) const;
  int64_t width(NodeId id) const { return node(id).width; }
  // Refuses a node that is no Route.
  int64_t experts_used(NodeId route) const;

 private:
  NodeId append(Op op, std::vector<NodeId> inputs, int64_t width);
  std::pair<Graph, Graph> split_after(NodeId last) const;
  Graph between(NodeId input, NodeId last) const;
  NodeId gather(std::vector<int32_t> sources, NodeId x);
  // The matrix and the input, as kernels take them. `x` is one or more of the matrix's inputs.
  std::pair<const Tensor*, NodeId> in_kernel_form(const Tensor& matrix, NodeId x);
  int64_t common_width(std::string_view name, NodeId a, NodeId b) const;

  std::vector<Node> nodes_;
  std::vector<NodeId> layer_inputs_;
  NodeId head_input_ = -1;
  std::vector<std::shared_ptr<const Tensor>> stand_ins_;  // See KernelForm.
};

}  // namespace tileq
