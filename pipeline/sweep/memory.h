// How much memory a job may take, and how much a graph will.
#pragma once

#include "pipeline/ranks.h"
#include "pipeline/sweep/parts.h"

#include "ggml/batch.h"

namespace tileq {

// Of a program: its weights, its cache and its buffers. It errs on the high side.
int64_t program_bytes(const Graph& graph, const Limits& limits);
// The same for a PartRunner, with the rows that go in and out. `limits` are the text's.
int64_t runner_bytes(const GraphPart& part, const Limits& limits, int64_t text_tokens);
int64_t weight_bytes(const GraphPart& part);

// The value of --max-memory that asks for as little as a job can do with.
inline constexpr int64_t kLeastMemory = 1;

class MemoryCap {
 public:
  // No cap at all.
  MemoryCap() = default;
  // `asked` is for the whole process. If it is 0, the cap follows the machine and the control
  // group. What the process holds now is set aside. Every rank must call it, and gets the same.
  MemoryCap(int64_t asked, int threads, Ranks& ranks);

  // The most that any rank has. Plans go by it, so that all ranks make the same.
  int threads() const { return threads_; }

  bool fits(int64_t bytes) const { return bytes <= cap_ - overhead_; }
  // A part's weights are read twice, once for their checksum or their fit, so a group of experts
  // leaves room for the system to keep them meanwhile.
  bool fits(const GraphPart& part, int64_t bytes) const { return fits(bytes + weight_bytes(part)); }
  // With what the process holds anyway.
  int64_t total(int64_t bytes) const { return overhead_ + bytes; }

  // If so many bytes do not fit, it refuses a cap that was asked for, and warns of one that was
  // not.
  std::optional<std::string> shortage(int64_t bytes) const;

 private:
  int64_t asked_ = 0;
  int threads_ = 1;
  int64_t cap_ = INT64_MAX;
  int64_t overhead_ = 0;
};

}  // namespace tileq
