// What a graph's nodes can compute. Each op's `shape` gives the shape of its result from those of
// its inputs, and refuses any that disagree. docs/extending/op.md says how to add one.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "ggml/delta_heads.h"
#include "ggml/function.h"
#include "ggml/routing.h"
#include "ggml/temperature.h"
#include "ggml/tensor.h"

namespace tileq {

inline constexpr int64_t kMaxContext = 1 << 24;
inline constexpr int64_t kMaxHeadSize = 512;
inline constexpr int kMaxNodeInputs = 6;
inline constexpr int64_t kMaxExperts = 4096;
inline constexpr int64_t kMaxExpertsUsed = 256;

// A node yields a row of fp32 values for each token.
struct Shape {
  int64_t width = 0;
  // Unless 0, the row is a route among this many experts: the indices of those that the token uses,
  // and then as many routing weights.
  int64_t experts = 0;
  bool outputs_only = false;  // Only the batch's outputs have rows: see op::OutputRows.

  // Refuses a row that is no route.
  int64_t experts_used() const;
};

using Shapes = std::span<const Shape>;

namespace op {

// Rows of floats that come with the batch.
struct Input {
  int64_t width;

  Shape shape(Shapes in) const;
};

// The row of `table` for each token's id, or for its position.
struct Embed {
  const Tensor* table;
  bool by_position = false;

  Shape shape(Shapes in) const;
};

// Scales each piece of a row, as long as `gain`, to a mean square of 1, then applies gain and bias.
struct Norm {
  const Tensor* gain;
  const Tensor* bias = nullptr;
  float epsilon = 0;
  bool centered = false;  // Subtracts the mean first: a layer norm.

  Shape shape(Shapes in) const;
};

// out[r] = dot(row r of matrix, x) + bias[r]. In a node, x is in the order of the stored columns.
struct Matmul {
  const Tensor* matrix;
  const Tensor* bias = nullptr;
  // Its errors reach the result undamped, so its weights are never rounded further for speed.
  bool sensitive = false;

  Shape shape(Shapes in) const;
};

// Applies a function to each value of one input, or to each pair of values of two.
struct Map {
  Function function;
  float parameter = 0;

  Shape shape(Shapes in) const;
};

// The route to the `used` most probable experts, by a token's scores, best first. A tie goes to the
// first. By default the routing weights are the softmax of their scores.
struct Route {
  int64_t used;
  RoutingRule rule{};
  const Tensor* bias = nullptr;    // Added to the probabilities, but only for choosing.
  const Tensor* scales = nullptr;  // A further factor of each expert's routing weight.

  Shape shape(Shapes in) const;
};

// The route whose indices are the first input, and whose routing weights are the second. An index
// that names no expert becomes 0, with a routing weight of 0.
struct GivenRoute {
  int64_t experts;

  Shape shape(Shapes in) const;
};

// For each expert in the second input, a route, the product with its matrix of the stack. The first
// input is one row for all of them, or a row for each, side by side as the products are.
struct Experts {
  const Tensor* stack;
  const Tensor* bias = nullptr;  // A row for each expert.

  Shape shape(Shapes in) const;
};

// The sum of the experts' rows, each times its routing weight in the second input, a route.
struct Blend {
  static Shape shape(Shapes in);
};

// The cosines of position * frequency, then the sines, all times `magnitude`.
struct Angles {
  std::vector<float> frequencies;
  float magnitude = 1;

  Shape shape(Shapes in) const;
};

// Rotates each head of the first input by the Angles in the second. With n angles, a head's pairs
// are (2i, 2i + 1) or (i, i + n), and its values from 2n on stay as they are.
struct Rope {
  bool adjacent_pairs = false;
  int64_t head_size = 0;  // Graph::rope makes 0 into 2n.

  Shape shape(Shapes in) const;
};

// Stores the second and third inputs in a KV cache, and attends from the first to the positions of
// the token's sequence, up to its own. Query heads share key heads evenly.
struct Attention {
  int64_t head_size;
  int64_t window = 0;  // Unless 0, a token sees only this many positions, its own included.
  float scale = 0;     // Of the scores. 0 stands for 1 / sqrt(head_size).
  float soft_cap = 0;  // Unless 0, a scaled score s becomes soft_cap * tanh(s / soft_cap).
  // Unless null, a logit for each query head, which joins its softmax but has no value.
  const Tensor* sinks = nullptr;
  bool chunked = false;  // The window does not slide: it starts at the latest multiple of its size.
  Temperature temperature{};
  // Unless 0, the nodes that agree on it have one cache. Only Graph::attention_over sets it.
  int64_t cache_name = 0;

  Shape shape(Shapes in) const;
};

// Mixes each channel with its own values at the positions just before, in the token's sequence, and
// applies SiLU. Before position 0 they are zero.
struct Convolution {
  const Tensor* weights;  // A row for each channel, whose last tap is for the token itself.

  Shape shape(Shapes in) const;
  // The weights, as a row for each tap.
  std::vector<float> by_tap() const;
};

// The gated delta rule. The first input has all queries, all keys, and all values. The second and
// the third, f and w, have a number for each value head. Keys are scaled to a length of 1, and
// queries to 1 / sqrt(key_size). Each token then changes its sequence's matrix S of each head:
//
//   S *= exp(rate * softplus(f + bias));  S += k' (v - k S) * sigmoid(w);  out = q S
struct DeltaRule {
  DeltaHeads heads;
  const Tensor* rates;  // Negative.
  const Tensor* bias;

  Shape shape(Shapes in) const;
};

// The second input, times the sigmoid of the first input's dot product with a vector.
struct GateRows {
  const Tensor* vector;

  Shape shape(Shapes in) const;
};

// Attention in which all heads share one latent for each position, as both key and value. The
// inputs are the heads' queries of the latent, their queries of the turned key, the latent, and
// that key. The last two go to a latent cache. A score is the sum of the two products, times
// `scale`.
struct LatentAttention {
  float scale;
  // Only fuse() sets these: see Fusions.
  const Tensor* keys = nullptr;
  const Tensor* values = nullptr;

  Shape shape(Shapes in) const;
};

// The route to all the experts in order, with routing weights of 1. With it, op::Experts gives each
// head a matrix of its own.
struct EveryExpert {
  int64_t experts;

  Shape shape(Shapes in) const;
  std::vector<float> route() const;
};

// Some columns of each piece of a row, such as a head.
struct Columns {
  int64_t first;
  int64_t count;
  int64_t piece = 0;  // Its length. Graph::columns makes 0 into the whole row.

  Shape shape(Shapes in) const;
};

// Two rows, side by side.
struct Concat {
  static Shape shape(Shapes in);
};

// Drops the rows of tokens whose results are not wanted.
struct OutputRows {
  static Shape shape(Shapes in);
};

// out[j] = x[sources[j]], or zero for -1. Graph::matmul adds it where a matrix needs it.
// With a route as the second input, `sources` has a part for each expert, and x is as for Experts.
struct Gather {
  std::vector<int32_t> sources;
  int64_t columns = 0;  // With a route, the length of an expert's row of x.

  Shape shape(Shapes in) const;
};

// Shows the host the rows that a matrix multiplies, and yields nothing. With a route as its second
// input, they are those of a stack of experts. `see` must not throw.
struct Watch {
  std::function<void(int64_t expert, std::span<const float> row)> see;
  int64_t columns = 0;  // Of those rows. Graph::watch makes 0 into its input's width.

  Shape shape(Shapes in) const;
  // Calls `see` in the order of the tokens. `routes` is empty without a route.
  void show(int64_t tokens, std::span<const float> rows, std::span<const float> routes) const;
};

}  // namespace op

using Op =
    std::variant<op::Input, op::Embed, op::Norm, op::Matmul, op::Map, op::Route, op::GivenRoute,
                 op::Experts, op::Blend, op::Angles, op::Rope, op::Attention, op::Columns,
                 op::OutputRows, op::Gather, op::Watch, op::Concat, op::Convolution, op::DeltaRule,
                 op::GateRows, op::LatentAttention, op::EveryExpert>;

}  // namespace tileq
