#include "ggml/batch.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace tileq {
namespace {

void check_limits(const Outline& graph, const Limits& limits) {
  if (limits.context > kMaxContext) {
    fail("a context of ", limits.context, " is above the limit of ", kMaxContext);
  }
  if (limits.sequences < 1 || limits.sequences > kMaxSequences) {
    fail("there must be from 1 to ", kMaxSequences, " sequences, not ", limits.sequences);
  }
  if (limits.outputs < 1 || limits.outputs > limits.batch || limits.context < 1 ||
      limits.batch > limits.context * limits.sequences) {
    fail("the limits must have 1 <= outputs <= batch <= context",
         limits.sequences > 1 ? concat(" x ", limits.sequences, " sequences") : "", ", but are ",
         limits.outputs, ", ", limits.batch, " and ", limits.context);
  }
  if (limits.batch > kMaxContext) {
    fail("a batch of ", limits.batch, " is above the limit of ", kMaxContext);
  }
  if (limits.rewind < 0) fail("the limit on going back cannot be ", limits.rewind);
  if (limits.context > graph.positions) {
    fail("a context of ", limits.context, " is needed, but the model has only ", graph.positions,
         " positions");
  }
}

void check_size(const auto& list, int64_t needed, const char* what) {
  if (std::ssize(list) != needed)
    fail("the batch needs ", needed, ' ', what, ", not ", list.size());
}

// Makes `list` what was given or, if that is empty, `count` numbers that rise from `first`.
void fill(std::vector<int32_t>& list, std::span<const int32_t> given, int64_t count, int64_t first,
          const char* what) {
  list.resize(count);
  if (given.empty()) return std::iota(list.begin(), list.end(), static_cast<int32_t>(first));
  check_size(given, count, what);
  std::ranges::copy(given, list.begin());
}

}  // namespace

const char* cache_type_name(CacheType type) { return type == CacheType::kQ8_0 ? "q8_0" : "f16"; }

void check_fit(int64_t count, int64_t position, const Limits& limits) {
  if (position < 0 || position > limits.context - count) {
    fail(count, " tokens from position ", position, " do not fit in a context of ", limits.context);
  }
}

BatchCheck::BatchCheck(const Outline& graph, const Limits& limits)
    : limits_(limits),
      vocabulary_(graph.vocabulary),
      input_widths_(graph.input_widths),
      inputs_(input_widths_.size()) {
  check_limits(graph, limits);
  for (auto* list : {&sequences_, &positions_, &output_tokens_, &order_})
    list->reserve(limits.batch);
  parts_.reserve(limits.sequences);
  part_of_.assign(limits.sequences, -1);
}

CheckedBatch BatchCheck::operator()(const Batch& batch) {
  if (batch.count < 1 || batch.count > limits_.batch) {
    fail("a batch must have 1 to ", limits_.batch, " tokens, not ", batch.count);
  }
  take_outputs(batch);
  take_places(batch);
  find_parts();
  take_inputs(batch);
  if (vocabulary_ != 0) check_tokens(batch);
  const auto tokens = batch.tokens.first(vocabulary_ == 0 ? 0 : batch.count);
  return {tokens, sequences_, positions_, output_tokens_, inputs_, parts_, order_};
}

void BatchCheck::check_tokens(const Batch& batch) const {
  check_size(batch.tokens, batch.count, "tokens");
  for (const int32_t token : batch.tokens) {
    if (token < 0 || token >= vocabulary_) {
      fail("token ", token, " is outside the vocabulary of ", vocabulary_);
    }
  }
}

void BatchCheck::take_places(const Batch& batch) {
  if (batch.positions.empty() &&
      std::ranges::adjacent_find(batch.sequences, std::not_equal_to()) != batch.sequences.end()) {
    fail("a batch of several sequences must give its tokens' positions too");
  }
  if (batch.positions.empty()) check_fit(batch.count, batch.position, limits_);
  fill(positions_, batch.positions, batch.count, batch.position, "positions");
  if (batch.sequences.empty()) return sequences_.assign(batch.count, 0);
  fill(sequences_, batch.sequences, batch.count, 0, "sequences");
}

void BatchCheck::take_outputs(const Batch& batch) {
  if (const int64_t most = std::min(batch.count, limits_.outputs);
      batch.outputs < 0 || batch.outputs > most) {
    fail("this batch can have up to ", most, " outputs, not ", batch.outputs);
  }
  fill(output_tokens_, batch.output_tokens, batch.outputs, batch.count - batch.outputs,
       "output tokens");
  for (const int32_t token : output_tokens_) {
    if (token < 0 || token >= batch.count) {
      fail("an output is token ", token, ", but the batch has ", batch.count);
    }
  }
}

void BatchCheck::take_inputs(const Batch& batch) {
  if (!batch.inputs.empty()) check_size(batch.inputs, std::ssize(inputs_), "inputs");
  if (inputs_.empty()) check_size(batch.rows, 0, "input values");
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (batch.inputs.empty() && input_widths_[i] != input_widths_[0]) {
      fail("the graph's inputs differ in width, so each needs rows of its own");
    }
    inputs_[i] = batch.inputs.empty() ? batch.rows : batch.inputs[i];
    check_size(inputs_[i], batch.count * input_widths_[i], "input values");
  }
}

void BatchCheck::find_parts() {
  for (const SequencePart& part : parts_) part_of_[part.sequence] = -1;
  parts_.clear();
  for (size_t token = 0; token < sequences_.size(); ++token) {
    const int32_t sequence = sequences_[token];
    if (sequence < 0 || sequence >= limits_.sequences) {
      fail("sequence ", sequence, " is not one of ", limits_.sequences);
    }
    if (part_of_[sequence] < 0) {
      part_of_[sequence] = static_cast<int32_t>(parts_.size());
      parts_.push_back({sequence, positions_[token], 0, 0});
    }
    SequencePart& part = parts_[part_of_[sequence]];
    if (const int64_t next = int64_t{part.position} + part.count++; positions_[token] != next) {
      fail("in sequence ", sequence, ", position ", positions_[token], " follows ", next - 1);
    }
  }
  int32_t first = 0;
  for (SequencePart& part : parts_) {
    check_fit(part.count, part.position, limits_);
    part.first = first;
    first += part.count;
  }
  order_.resize(first);
  for (int32_t token = 0; token < first; ++token) {
    const SequencePart& part = parts_[part_of_[sequences_[token]]];
    order_[part.first + positions_[token] - part.position] = token;
  }
}

}  // namespace tileq
