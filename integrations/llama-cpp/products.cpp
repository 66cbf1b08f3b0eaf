#include "products.h"

#include <ggml-cpp.h>
#include <ggml-impl.h>

#include <algorithm>
#include <span>

#include "weights.h"

namespace tileq::plugin {
namespace {

// A copy of its input, and the two steps. The copy has two tensors besides.
constexpr size_t kProductTensors = 5;

bool is_product(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID;
}

bool is_dense(const ggml_tensor& x) { return x.type == GGML_TYPE_F32 && ggml_is_contiguous(&x); }

template <class T>
void grow(std::vector<T>& memory, size_t size) {
  if (memory.size() < size) memory = std::vector<T>(size);
}

// Without the nodes that it came from, which have been computed.
ggml_tensor* copy_to(ggml_context* context, const ggml_tensor& x, float* out) {
  ggml_tensor* from = ggml_new_tensor(context, x.type, GGML_MAX_DIMS, x.ne);
  std::ranges::copy(x.nb, from->nb);
  from->data = x.data;
  ggml_tensor* to = ggml_new_tensor(context, GGML_TYPE_F32, GGML_MAX_DIMS, x.ne);
  to->data = out;
  return ggml_cpy(context, from, to);
}

}  // namespace

bool supports(const ggml_tensor& node) {
  if (ggml_op_is_empty(node.op)) return is_in_panels(node);
  if (!is_product(node) || !can_multiply(*node.src[0])) return false;
  const ggml_tensor& x = *node.src[1];
  if (node.type != GGML_TYPE_F32 || is_in_panels(x) ||
      (x.type != GGML_TYPE_F32 && x.type != GGML_TYPE_F16 && x.type != GGML_TYPE_BF16)) {
    return false;
  }
  const bool is_stack = node.src[0]->ne[2] > 1;
  if (node.op == GGML_OP_MUL_MAT) return !is_stack;
  const ggml_tensor& experts = *node.src[2];
  return is_stack && experts.nb[0] == sizeof(int32_t) &&
         experts.nb[1] >= ggml_row_size(experts.type, experts.ne[0]) &&
         (x.ne[1] == 1 || x.ne[1] == experts.ne[0]);
}

template <auto kPlain, auto kRouted>
void Products::step(ggml_tensor* /*unused*/, int thread, int threads, void* product) {
  const auto& [node, given, choices, failed] = *static_cast<const Product*>(product);
  if (*failed) return;
  tileq_product operands = given;
  operands.threads = threads;
  const tileq_status status =
      choices.experts == nullptr ? kPlain(&operands, thread) : kRouted(&operands, &choices, thread);
  if (status != TILEQ_OK && !failed->exchange(true))
    GGML_LOG_ERROR("tileq: %s: %s\n", node->name, tileq_error());
}

bool Products::add(const ggml_tensor& node) {
  const ggml_tensor& x = *node.src[1];
  Product product{.node = &node,
                  .operands = {.matrix = matrix_of(*node.src[0]),
                               .tokens = ggml_nrows(&node),
                               .x = static_cast<const float*>(x.data),
                               .out = static_cast<float*>(node.data)},
                  .failed = &failed_};
  if (node.op == GGML_OP_MUL_MAT_ID) {
    const ggml_tensor& experts = *node.src[2];
    product.operands.tokens = experts.ne[1];
    product.choices = {.experts = static_cast<const int32_t*>(experts.data),
                       .used = experts.ne[0],
                       .stride = static_cast<int64_t>(experts.nb[1] / sizeof(int32_t)),
                       .x_for_each = x.ne[1] > 1};
  }
  if (tileq_workspace_bytes(product.operands.matrix, ggml_nrows(&node), threads_.count(),
                            &product.operands.workspace_bytes) != TILEQ_OK) {
    GGML_LOG_ERROR("tileq: %s: %s\n", node.name, tileq_error());
    return false;
  }
  grow(workspace_, product.operands.workspace_bytes);
  if (!is_dense(x)) grow(dense_, ggml_nelements(&x));
  products_.push_back(product);
  return true;
}

// Each step is a node of its own, since ggml puts a barrier between nodes.
ggml_status Products::compute(const ggml_cgraph& graph) {
  products_.clear();
  for (const ggml_tensor* node : std::span(graph.nodes, graph.n_nodes)) {
    const bool is_wanted = (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0 && !ggml_is_empty(node);
    if (is_wanted && is_product(*node) && !add(*node)) return GGML_STATUS_FAILED;
  }
  if (products_.empty()) return GGML_STATUS_SUCCESS;

  const size_t tensors = kProductTensors * products_.size();
  grow(steps_, tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false));
  const ggml_context_ptr context(ggml_init({steps_.size(), steps_.data(), true}));
  ggml_cgraph* steps = ggml_new_graph_custom(context.get(), tensors, false);
  for (Product& product : products_) {
    product.operands.workspace = workspace_.data();
    if (const ggml_tensor& x = *product.node->src[1]; !is_dense(x)) {
      ggml_build_forward_expand(steps, copy_to(context.get(), x, dense_.data()));
      product.operands.x = dense_.data();
    }
    for (const ggml_custom_op_t op : {step<tileq_step_quantize, tileq_step_quantize_experts>,
                                      step<tileq_step_multiply, tileq_step_multiply_experts>}) {
      ggml_build_forward_expand(steps, ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1,
                                                      nullptr, 0, op, GGML_N_TASKS_MAX, &product));
    }
  }
  failed_ = false;
  const ggml_status status = threads_.run(steps);
  return failed_ ? GGML_STATUS_FAILED : status;
}

}  // namespace tileq::plugin
