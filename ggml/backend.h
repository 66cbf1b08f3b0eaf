#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "ggml/graph.h"

namespace tileq {

enum class Precision {
  kFast,   // Quantized matrices multiply activations that are rounded to int8.
  kExact,  // They are unpacked to floats, and activations stay as they are.
};

// The most that a program will be asked for. All its memory is reserved from these.
struct Limits {
  int64_t batch = 1;    // Tokens in one run.
  int64_t outputs = 1;  // Of those, how many have results.
  int64_t context = 1;  // Positions.
};

// Consecutive tokens of one sequence. If the graph has attention, they continue the sequence or
// replace it from their position on, and may not start beyond its end.
struct Batch {
  int64_t count = 0;
  int64_t position = 0;               // Of the first token.
  int64_t outputs = 0;                // How many of the last tokens pass op::OutputRows.
  std::span<const int32_t> tokens{};  // For op::Embed.
  std::span<const float> rows{};      // For op::Input.
};

// A graph with its weights loaded and its memory planned.
class Program {
 public:
  virtual ~Program() = default;

  // The last node's rows, valid until the next run. Allocates nothing. One run at a time.
  virtual std::span<const float> run(const Batch& batch) = 0;

  struct Memory {
    int64_t weights = 0;
    int64_t cache = 0;
    int64_t buffers = 0;
  };
  virtual Memory memory() const = 0;

  // For the log: what the runs so far have asked of a device. Empty if there is none.
  virtual std::string activity() const { return {}; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  // For the log: the device and the kernels in use.
  virtual std::string description() const = 0;

  // Copies the weights, or keeps their file mapped, refusing any that are not finite. The program
  // needs neither the graph, its tensors nor the backend afterwards.
  virtual std::unique_ptr<Program> compile(const Graph& graph, const Limits& limits) const = 0;
};

// What every backend checks before it runs a batch.
class BatchCheck {
 public:
  // Refuses limits that make no sense, or that the graph cannot meet.
  BatchCheck(const Graph& graph, const Limits& limits);
  // Refuses a batch, or else takes it as run.
  void operator()(const Batch& batch);

 private:
  void check_tokens(const Batch& batch) const;

  Limits limits_;
  int64_t vocabulary_ = 0;   // Zero if the graph takes no tokens.
  int64_t input_width_ = 0;  // Zero if it takes no rows.
  bool has_cache_ = false;
  int64_t cached_ = 0;  // The length of the sequence so far.
};

}  // namespace tileq
