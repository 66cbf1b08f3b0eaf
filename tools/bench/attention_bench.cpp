#include "tools/bench/attention_bench.h"

#include <numeric>

#include "backends/cpu/attention/queries.h"
#include "pipeline/evaluate/statistics.h"
#include "tools/bench/matmul_bench.h"

namespace tileq {
namespace {

constexpr int64_t kFillTokens = 512;
constexpr int64_t kMostCopies = 4096;

// With its scale, in q8_0.
double value_bytes(CacheType type) { return type == CacheType::kQ8_0 ? 1 + 2.0 / kCacheGroup : 2; }

}  // namespace

AttentionBench::AttentionBench(const cpu::Options& options, const AttentionShape& shape,
                               Limits limits, int64_t bytes)
    : options_(options), shape_(shape), limits_(limits), ceilings_(options, bytes) {
  limits_.context = shape.depth + limits.batch;
  limits_.batch = limits_.outputs = std::max(limits.batch, kFillTokens);
  const double copy_bytes =
      position_bytes() * static_cast<double>(round_up(limits_.context, cpu::kScoreTile));
  limits_.sequences =
      std::clamp<int64_t>(std::llround(static_cast<double>(bytes) / copy_bytes), 1, kMostCopies);
  Graph graph;
  const NodeId queries = graph.input(checked_product(shape.heads, shape.head_size));
  const NodeId keys = graph.input(checked_product(shape.key_heads, shape.head_size));
  graph.attention({shape.head_size}, queries, keys, graph.input(graph.width(keys)));
  program_ = cpu::make_backend(options)->compile(graph, limits_);
  input_.resize(checked_product(limits_.batch + 1, graph.width(queries)) + 2);
  for (int64_t position = 0; position < shape.depth; position += kFillTokens) {
    fill_activations(input_, static_cast<uint32_t>(position));
    run(0, position, std::min(kFillTokens, shape.depth - position));
  }
  fill_activations(input_, 1);
  for (int64_t copy = 1; copy < limits_.sequences; ++copy) program_->state().copy(0, copy);
}

void AttentionBench::run(int32_t sequence, int64_t position, int64_t tokens) {
  const int64_t width = shape_.heads * shape_.head_size;
  const int64_t key_values = tokens * shape_.key_heads * shape_.head_size;
  const std::span<const float> all = input_;
  const std::array inputs = {all.first(tokens * width), all.subspan(width + 1, key_values),
                             all.subspan(width + 2, key_values)};
  const std::vector<int32_t> sequences(tokens, sequence);
  std::vector<int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(position));
  program_->run(
      {.count = tokens, .sequences = sequences, .positions = positions, .inputs = inputs});
}

double AttentionBench::seconds(int64_t tokens) {
  // Many tokens are not limited by memory.
  const int64_t copies = ceil_div(limits_.sequences, tokens);
  const Stopwatch watch;
  for (int32_t copy = 0; copy < copies; ++copy) run(copy, shape_.depth, tokens);
  return watch.seconds() / static_cast<double>(copies);
}

// A query meets each position that it sees twice: for its score, and for its value.
double AttentionBench::operations(int64_t tokens) const {
  const double positions = static_cast<double>(shape_.depth) + static_cast<double>(tokens + 1) / 2;
  return 4 * positions * static_cast<double>(tokens * shape_.heads * shape_.head_size);
}

double AttentionBench::position_bytes() const {
  return static_cast<double>(shape_.key_heads) * static_cast<double>(shape_.head_size) *
         (value_bytes(limits_.keys) + value_bytes(limits_.values));
}

bool AttentionBench::is_packed(int64_t tokens) const {
  return cpu::PackedAttention::is_allowed(options_) &&
         cpu::PackedAttention::suits(tokens, shape_.depth + tokens,
                                     shape_.heads / shape_.key_heads);
}

double AttentionBench::ceiling_of_operations(int64_t tokens) const {
  const cpu::Kernels& kernels = cpu::kernels_for(options_.isa);
  return ceilings_.operations(is_packed(tokens) ? kernels.packed.spin : kernels.spin_floats);
}

}  // namespace tileq
