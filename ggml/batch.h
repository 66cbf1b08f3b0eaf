// What a program is asked to run, and the checks that every backend's batches pass.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ggml/outline.h"

namespace tileq {

inline constexpr int64_t kMaxSequences = 1 << 16;

// Either has the range of fp32.
enum class CacheType {
  kF16,
  kQ8_0,  // 8 bits, with a scale for each 32 values of a head.
};

// "f16" or "q8_0".
const char* cache_type_name(CacheType type);

// The most that a program will be asked for. All its memory is reserved from these.
struct Limits {
  int64_t batch = 1;    // Tokens in one run.
  int64_t outputs = 1;  // Of those, how many have results.
  int64_t context = 1;  // Positions, for each sequence.
  int64_t sequences = 1;
  CacheType keys = CacheType::kF16;
  CacheType values = CacheType::kF16;
  // A layer with a window forgets older positions. It keeps enough for a sequence to go back by
  // this many from the furthest that it has been, or by `batch` if that is more.
  int64_t rewind = 0;
};

// Refuses `count` tokens from `position` that do not fit in the context.
void check_fit(int64_t count, int64_t position, const Limits& limits);

// Tokens to run together. The first five fields serve for consecutive tokens of sequence 0.
//
// Sequences may be interleaved, but the positions of each must follow one another. If the graph has
// attention, they continue the sequence or replace it from there on, and may not leave a gap.
struct Batch {
  int64_t count = 0;
  int64_t position = 0;               // Of the first token.
  int64_t outputs = 0;                // How many tokens pass op::OutputRows: the last ones.
  std::span<const int32_t> tokens{};  // For op::Embed.
  std::span<const float> rows{};      // For every op::Input.

  // Each of these may be empty, or else it takes the place of what is above.
  std::span<const int32_t> sequences{};              // Of each token.
  std::span<const int32_t> positions{};              // Of each token.
  std::span<const int32_t> output_tokens{};          // For each output, its index in the batch.
  std::span<const std::span<const float>> inputs{};  // Rows for each op::Input, in order.
};

// One sequence's tokens in a batch.
struct SequencePart {
  int32_t sequence;
  int32_t position;  // Of the first.
  int32_t first;     // In CheckedBatch::order.
  int32_t count;
};

// A Batch with nothing left out.
struct CheckedBatch {
  std::span<const int32_t> tokens;  // Empty if the graph takes none.
  std::span<const int32_t> sequences;
  std::span<const int32_t> positions;
  std::span<const int32_t> output_tokens;
  std::span<const std::span<const float>> inputs;
  std::span<const SequencePart> parts;
  std::span<const int32_t> order;  // The tokens' indices, by part and then by position.

  int64_t count() const { return std::ssize(positions); }
  int64_t outputs() const { return std::ssize(output_tokens); }
};

class BatchCheck {
 public:
  // Refuses limits that make no sense, or that the graph cannot meet.
  BatchCheck(const Outline& graph, const Limits& limits);

  // Refuses a batch that breaks the limits or the rules above, but for gaps, which State sees. The
  // result is valid as long as the batch is, until the next call. Allocates nothing.
  CheckedBatch operator()(const Batch& batch);

 private:
  void check_tokens(const Batch& batch) const;
  void take_places(const Batch& batch);
  void take_outputs(const Batch& batch);
  void take_inputs(const Batch& batch);
  void find_parts();

  Limits limits_;
  int64_t vocabulary_;
  std::vector<int64_t> input_widths_;
  std::vector<int32_t> sequences_;
  std::vector<int32_t> positions_;
  std::vector<int32_t> output_tokens_;
  std::vector<std::span<const float>> inputs_;
  std::vector<SequencePart> parts_;
  std::vector<int32_t> order_;
  std::vector<int32_t> part_of_;  // For each sequence, its index in parts_, or -1.
};

}  // namespace tileq
