#include "ggml/backend.h"

#include "base/error.h"

namespace tileq {

BatchCheck::BatchCheck(const Graph& graph, const Limits& limits) : limits_(limits) {
  if (graph.nodes().empty()) fail("the graph is empty");
  if (limits.context > kMaxContext) {
    fail("a context of ", limits.context, " is above the limit of ", kMaxContext);
  }
  if (limits.outputs < 1 || limits.outputs > limits.batch || limits.batch > limits.context) {
    fail("the limits must have 1 <= outputs <= batch <= context, but are ", limits.outputs, ", ",
         limits.batch, " and ", limits.context);
  }
  for (const Node& node : graph.nodes()) {
    if (std::holds_alternative<op::Input>(node.op)) {
      if (input_width_ != 0 && input_width_ != node.width) {
        fail("the graph's inputs differ in width");
      }
      input_width_ = node.width;
    }
    has_cache_ |= std::holds_alternative<op::Attention>(node.op);
    const auto* embed = std::get_if<op::Embed>(&node.op);
    if (embed == nullptr) continue;
    const int64_t rows = embed->table->rows();
    if (!embed->by_position) {
      vocabulary_ = vocabulary_ == 0 ? rows : std::min(vocabulary_, rows);
    } else if (limits.context > rows) {
      fail("a context of ", limits.context, " is needed, but the model has only ", rows,
           " positions");
    }
  }
}

void BatchCheck::operator()(const Batch& batch) {
  if (batch.count < 1 || batch.count > limits_.batch) {
    fail("a batch must have 1 to ", limits_.batch, " tokens, not ", batch.count);
  }
  if (batch.outputs < 0 || batch.outputs > std::min(batch.count, limits_.outputs)) {
    fail("this batch can have up to ", std::min(batch.count, limits_.outputs), " outputs, not ",
         batch.outputs);
  }
  if (batch.position < 0 || batch.position > limits_.context - batch.count) {
    fail(batch.count, " tokens from position ", batch.position, " do not fit in a context of ",
         limits_.context);
  }
  if (std::ssize(batch.rows) != batch.count * input_width_) {
    fail("the batch needs ", batch.count * input_width_, " input values, not ", batch.rows.size());
  }
  if (vocabulary_ != 0) check_tokens(batch);
  if (has_cache_ && batch.position > cached_) {
    fail("a batch at position ", batch.position, " leaves a gap, since the sequence so far has ",
         cached_, " tokens");
  }
  cached_ = batch.position + batch.count;
}

void BatchCheck::check_tokens(const Batch& batch) const {
  if (std::ssize(batch.tokens) != batch.count) {
    fail("the batch needs ", batch.count, " tokens, not ", batch.tokens.size());
  }
  for (const int32_t token : batch.tokens) {
    if (token < 0 || token >= vocabulary_) {
      fail("token ", token, " is outside the vocabulary of ", vocabulary_);
    }
  }
}

}  // namespace tileq
