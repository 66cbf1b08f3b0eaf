#include "pipeline/sweep/memory.h"

#include "base/buffer.h"
#include "ggml/memory_plan.h"
#include "pipeline/sweep/part_runner.h"

namespace tileq {
namespace {

// Panels of the codebook types are wider than their files.
int64_t panel_bytes(const Tensor& tensor) {
  const int64_t bytes = tensor.bytes();
  return tensor.format->is_coded() ? bytes + bytes / 8 + tensor.weights() / 32 : bytes;
}

int64_t cache_bytes(const Graph& graph, const Node& node, const Limits& limits) {
  if (const auto* attention = std::get_if<op::Attention>(&node.op)) {
    const int64_t kept = attention->window > 0 ? attention->window + limits.batch : limits.context;
    return 3 * std::min(kept, limits.context) *
           (graph.width(node.inputs[1]) + graph.width(node.inputs[2]));
  }
  if (!std::holds_alternative<op::LatentAttention>(node.op)) return 0;
  return 4 * limits.context * (graph.width(node.inputs[2]) + graph.width(node.inputs[3]));
}

// `table_rows` bounds the rows of a table that are loaded.
int64_t bytes_with_tables(const Graph& graph, const Limits& limits, int64_t table_rows) {
  constexpr int64_t kActivationBytes = 6;  // As the kernels take them, with room for outliers.
  std::set<const Tensor*> seen;
  int64_t bytes = plan_memory(graph, limits).bytes;
  int64_t widest = 0;
  for (const Node& node : graph.nodes()) {
    bytes += cache_bytes(graph, node, limits);
    const Tensor* weights = weights_of(node.op);
    if (weights == nullptr || !seen.insert(weights).second) continue;
    if (std::holds_alternative<op::Embed>(node.op)) {
      bytes += panel_bytes(*weights) / weights->rows() * std::min(table_rows, weights->rows());
      continue;
    }
    bytes += panel_bytes(*weights);
    widest = std::max(widest, node.width / weights->matrix_rows() * weights->columns());
  }
  return bytes + limits.batch * widest * kActivationBytes;
}

}  // namespace

int64_t program_bytes(const Graph& graph, const Limits& limits) {
  return bytes_with_tables(graph, limits, INT64_MAX);
}

int64_t runner_bytes(const GraphPart& part, const Limits& limits, int64_t text_tokens) {
  const Limits own = limits_of(part, limits);
  int64_t values = 0;
  for (const GraphPart::Value& value : part.takes) values += 2 * value.width;
  for (const GraphPart::Value& value : part.yields) values += value.width;
  return bytes_with_tables(part.graph, own, text_tokens) +
         own.batch * values * int64_t{sizeof(float)};
}

int64_t weight_bytes(const GraphPart& part) {
  int64_t bytes = 0;
  for (const GraphPart::Weights& weights : part.weights) bytes += weights.own->bytes();
  return bytes;
}

MemoryCap::MemoryCap(int64_t asked, int threads, Ranks& ranks)
    : asked_(asked), threads_(static_cast<int>(ranks.most(threads))) {
  // Pieces of tensors on their way in and out, and the threads' scratch.
  const int64_t slack = (64 << 20) + threads_ * int64_t{16 << 20};
  const int64_t held = resident_memory();
  const int64_t usable = std::min(memory_limit(), held + available_memory()) / 10 * 9;
  cap_ = ranks.least(asked > 0 ? asked : usable / ranks.count_on_this_machine());
  overhead_ = ranks.most(held + slack);
}

std::optional<std::string> MemoryCap::shortage(int64_t bytes) const {
  if (fits(bytes) || asked_ == kLeastMemory) return {};
  const std::string need = "the job needs at least " + size_text(total(bytes)) + " of memory";
  if (asked_ > 0) fail(need, ", but --max-memory is ", size_text(cap_));
  return concat(need, ", and only ", size_text(cap_), " is free");
}

}  // namespace tileq
