#include <algorithm>
#include <map>

#include "api/boundary.h"
#include "api/graphs.h"

using namespace tileq;
using namespace tileq::api;

struct tileq_graph {  // NOLINT(readability-identifier-naming)
  Graph graph;
  std::multimap<const void*, Tensor> tensors;
  std::exception_ptr failure;

  // Views of the same weights give one tensor, so that tied embeddings are loaded once.
  const Tensor* tensor(const tileq_tensor* view) {
    Tensor fresh = tensor_of(view);
    for (auto [each, end] = tensors.equal_range(view->data); each != end; ++each) {
      const Tensor& known = each->second;
      if (known.format == fresh.format && known.shape == fresh.shape &&
          known.column_order == fresh.column_order) {
        return &known;
      }
    }
    return &tensors.emplace(view->data, std::move(fresh))->second;
  }
  const Tensor* optional(const tileq_tensor* view) {
    return view == nullptr ? nullptr : tensor(view);
  }
};

const Graph& api::graph_of(const tileq_graph* graph) {
  if (given(graph, "graph")->failure) std::rethrow_exception(graph->failure);
  return graph->graph;
}

namespace {

template <class Add>
tileq_node added(tileq_graph* handle, const Add& add) noexcept {
  tileq_node node = -1;
  guarded([&] {
    if (given(handle, "graph")->failure) return;
    try {
      node = add(handle->graph);
    } catch (...) {
      handle->failure = std::current_exception();
      throw;
    }
  });
  return node;
}

}  // namespace

tileq_status tileq_graph_create(tileq_graph** graph) {
  return created(graph, [] { return std::make_unique<tileq_graph>(); });
}

void tileq_graph_free(tileq_graph* graph) { delete graph; }

tileq_node tileq_input(tileq_graph* graph, int64_t width) {
  return added(graph, [&](Graph& g) { return g.input(width); });
}

tileq_node tileq_embed(tileq_graph* graph, const tileq_tensor* table, int32_t by_position) {
  return added(graph, [&](Graph& g) { return g.embed({graph->tensor(table), by_position != 0}); });
}

tileq_node tileq_norm(tileq_graph* graph, tileq_node x, const tileq_tensor* gain,
                      const tileq_tensor* bias, float epsilon, int32_t centered) {
  return added(graph, [&](Graph& g) {
    return g.norm({graph->tensor(gain), graph->optional(bias), epsilon, centered != 0}, x);
  });
}

tileq_node tileq_matmul(tileq_graph* graph, tileq_node x, const tileq_tensor* matrix,
                        const tileq_tensor* bias) {
  return added(graph, [&](Graph& g) {
    return g.matmul({graph->tensor(matrix), graph->optional(bias)}, x);
  });
}

tileq_node tileq_sensitive_matmul(tileq_graph* graph, tileq_node x, const tileq_tensor* matrix,
                                  const tileq_tensor* bias) {
  return added(graph, [&](Graph& g) {
    return g.matmul({graph->tensor(matrix), graph->optional(bias), true}, x);
  });
}

tileq_node tileq_scale(tileq_graph* graph, tileq_node x, float factor) {
  return added(graph, [&](Graph& g) { return g.scale(factor, x); });
}

tileq_node tileq_soft_cap(tileq_graph* graph, tileq_node x, float cap) {
  return added(graph, [&](Graph& g) { return g.soft_cap(cap, x); });
}

tileq_node tileq_mul(tileq_graph* graph, tileq_node a, tileq_node b) {
  return added(graph, [&](Graph& g) { return g.multiply(a, b); });
}

tileq_node tileq_add(tileq_graph* graph, tileq_node a, tileq_node b) {
  return added(graph, [&](Graph& g) { return g.add(a, b); });
}

tileq_node tileq_gelu(tileq_graph* graph, tileq_node x) {
  return added(graph, [&](Graph& g) { return g.gelu(x); });
}

tileq_node tileq_swiglu(tileq_graph* graph, tileq_node gate, tileq_node up) {
  return added(graph, [&](Graph& g) { return g.swiglu(gate, up); });
}

tileq_node tileq_columns(tileq_graph* graph, tileq_node x, int64_t first, int64_t count) {
  return added(graph, [&](Graph& g) { return g.columns({first, count}, x); });
}

tileq_node tileq_angles(tileq_graph* graph, const float* frequencies, int64_t pairs) {
  return tileq_scaled_angles(graph, frequencies, pairs, 1);
}

tileq_node tileq_scaled_angles(tileq_graph* graph, const float* frequencies, int64_t pairs,
                               float magnitude) {
  return added(graph, [&](Graph& g) {
    if (pairs < 1 || 2 * std::min(pairs, kMaxHeadSize) > kMaxHeadSize) {
      fail("angles: there must be from 1 to ", kMaxHeadSize / 2, " pairs, not ", pairs);
    }
    return g.angles({given(frequencies, "frequencies"), frequencies + pairs}, magnitude);
  });
}

tileq_node tileq_rope(tileq_graph* graph, tileq_node x, tileq_node angles, int64_t head_size,
                      int32_t adjacent) {
  return added(graph, [&](Graph& g) { return g.rope({adjacent != 0, head_size}, x, angles); });
}

tileq_node tileq_attention(tileq_graph* graph, tileq_node queries, tileq_node keys,
                           tileq_node values, int64_t head_size, int64_t window) {
  return tileq_attention_with(graph, queries, keys, values, head_size, window, 0, 0, nullptr);
}

tileq_node tileq_attention_with(tileq_graph* graph, tileq_node queries, tileq_node keys,
                                tileq_node values, int64_t head_size, int64_t window, float scale,
                                float soft_cap, const tileq_tensor* sinks) {
  return added(graph, [&](Graph& g) {
    return g.attention({head_size, window, scale, soft_cap, graph->optional(sinks)}, queries, keys,
                       values);
  });
}

tileq_node tileq_route(tileq_graph* graph, tileq_node scores, int64_t used) {
  return added(graph, [&](Graph& g) { return g.route({used}, scores); });
}

tileq_node tileq_experts(tileq_graph* graph, tileq_node x, tileq_node route,
                         const tileq_tensor* stack) {
  return added(graph, [&](Graph& g) { return g.experts({graph->tensor(stack)}, x, route); });
}

tileq_node tileq_blend(tileq_graph* graph, tileq_node x, tileq_node route) {
  return added(graph, [&](Graph& g) { return g.blend(x, route); });
}

tileq_node tileq_given_route(tileq_graph* graph, tileq_node indices, tileq_node weights,
                             int64_t experts) {
  return added(graph, [&](Graph& g) { return g.given_route({experts}, indices, weights); });
}

tileq_node tileq_output_rows(tileq_graph* graph, tileq_node x) {
  return added(graph, [&](Graph& g) { return g.output_rows(x); });
}
