#include "models/blocks/latent_attention.h"

#include <cstring>

#include "base/error.h"
#include "ggml/bundles.h"
#include "models/checkpoint/modules.h"

namespace tileq {
namespace {

// Of a query or a key: the values that RoPE leaves alone.
int64_t plain_size(const Layer& layer) { return layer.rope.value_or(Rope{}).unrotated; }

int64_t head_rows(const Tensor& both, const Layer& layer) {
  if (both.rows() % layer.heads != 0 || both.rows() / layer.heads <= plain_size(layer)) {
    fail("its ", both.rows(), " rows are not ", layer.heads, " heads with keys of ",
         plain_size(layer), " and values");
  }
  return both.rows() / layer.heads;
}

// Those rows of each head, as a stack.
Tensor of_each_head(const Tensor& both, const Layer& layer, int64_t first, int64_t count) {
  Tensor stack = with_rows(deinterleaved(both), layer.heads * count,
                           [=, all = head_rows(both, layer)](int64_t row) {
                             return row / count * all + first + row % count;
                           });
  stack.shape = {both.columns(), count, layer.heads};
  return stack;
}

// Codes share scales along their rows, so they can only be transposed as floats.
Tensor transposed(const Tensor& source) {
  const Tensor stack = source.format->is_coded() ? as_floats(source) : source;
  const int64_t rows = stack.columns();
  const int64_t columns = stack.matrix_rows();
  const auto read = [=](int64_t first, int64_t count, uint8_t* out) {
    const int64_t size = stack.format->block_bytes;
    std::vector<uint8_t> matrix;
    for (int64_t row = first; row < first + count; ++row) {
      if (row == first || row % rows == 0) matrix = stack.read(row / rows * columns, columns);
      for (int64_t j = 0; j < columns; ++j, out += size)
        std::memcpy(out, &matrix[(j * rows + row % rows) * size], size);
    }
  };
  return {stack.name, stack.format, {columns, rows, stack.matrices()}, read};
}

NodeId inner_norm(Builder& net, const LatentSizes& sizes, std::string_view name, NodeId x) {
  return net.graph.norm({net.tensor(name, {net.graph.width(x)}), nullptr, sizes.epsilon}, x);
}

NodeId project_queries(Builder& net, const LatentSizes& sizes, NodeId x) {
  const int64_t width = net.layer.heads * net.layer.head_size;
  if (sizes.query_rank == 0) return net.linear("attn_q", x, width);
  const NodeId narrow = net.linear("attn_q_a", x, sizes.query_rank);
  return net.linear("attn_q_b", inner_norm(net, sizes, "attn_q_a_norm.weight", narrow), width);
}

// The products of each head's row with its own matrix, from whichever tensors the file has.
class HeadMatrices {
 public:
  HeadMatrices(Builder& net, const LatentSizes& sizes, NodeId latents)
      : net_(net), sizes_(sizes), route_(net.graph.every_expert(net.layer.heads)) {
    constexpr std::string_view kBoth = "attn_kv_b.weight";
    if (!net.has(kBoth)) return;
    const int64_t rows = net.layer.heads * (plain_size(net.layer) + sizes.value);
    const Tensor* both = net.tensor(kBoth, {sizes.latent, rows});
    // These are its inputs in the engines that multiply by it.
    net.watch(*both, latents);
    if (!net.has("attn_k_b.weight")) only_ = both;
  }

  NodeId absorb(NodeId queries) const {
    if (only_ == nullptr)
      return product("attn_k_b.weight", plain_size(net_.layer), sizes_.latent, queries);
    Tensor stack = key_stack(*only_, net_.layer);
    stack.name += " (keys)";
    return net_.graph.experts({net_.graph.hold(std::move(stack))}, queries, route_);
  }

  NodeId to_values(NodeId latents) const {
    if (only_ == nullptr) return product("attn_v_b.weight", sizes_.latent, sizes_.value, latents);
    return net_.graph.experts({net_.graph.hold(value_stack(*only_, net_.layer))}, latents, route_);
  }

 private:
  NodeId product(std::string_view name, int64_t columns, int64_t rows, NodeId x) const {
    const int64_t heads = net_.layer.heads;
    if (sizes_.is_stacked)
      return net_.experts({net_.tensor(name, {columns, rows, heads})}, x, route_);
    const Tensor* flat = net_.tensor(name, {columns, heads * rows});
    net_.watch(*flat, x, route_);
    Tensor stack = deinterleaved(*flat);
    stack.shape = {columns, rows, heads};
    return net_.graph.experts({net_.graph.hold(std::move(stack))}, x, route_);
  }

  Builder& net_;
  const LatentSizes& sizes_;
  NodeId route_;
  const Tensor* only_ = nullptr;
};

}  // namespace

NodeId latent_attention(Builder& net, const LatentSizes& sizes, NodeId x) {
  Graph& graph = net.graph;
  const int64_t head = net.layer.head_size;
  const int64_t plain = plain_size(net.layer);
  const int64_t turned = head - plain;
  const auto turn = [&](NodeId part) {
    return graph.rope({sizes.pairs == Pairs::kAdjacent, turned}, part, net.angles());
  };

  const NodeId both = net.linear("attn_kv_a_mqa", x, sizes.latent + turned);
  const NodeId queries = project_queries(net, sizes, x);
  const NodeId turned_queries = turn(graph.columns({plain, turned, head}, queries));
  const NodeId turned_keys = turn(graph.columns({sizes.latent, turned}, both));
  const NodeId latents =
      inner_norm(net, sizes, "attn_kv_a_norm.weight", graph.columns({0, sizes.latent}, both));

  const HeadMatrices matrices(net, sizes, latents);
  const NodeId absorbed = matrices.absorb(graph.columns({0, plain, head}, queries));
  const NodeId attended = graph.latent_attention(net.layer.attention_scale, absorbed,
                                                 turned_queries, latents, turned_keys);
  return net.linear("attn_output", needed_rows(net, matrices.to_values(attended)), net.shape.width);
}

Tensor key_stack(const Tensor& both, const Layer& layer) {
  const Tensor keys = of_each_head(both, layer, 0, plain_size(layer));
  return both.columns() == 1 ? keys : transposed(keys);  // A bias has nothing to transpose.
}

Tensor value_stack(const Tensor& both, const Layer& layer) {
  return of_each_head(both, layer, plain_size(layer), head_rows(both, layer) - plain_size(layer));
}

}  // namespace tileq
