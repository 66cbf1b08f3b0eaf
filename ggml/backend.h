#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "ggml/batch.h"
#include "ggml/graph.h"
#include "ggml/state.h"

namespace tileq {

enum class Precision {
  kFast,   // Quantized matrices multiply activations that are rounded to int8.
  kExact,  // They are unpacked to floats, and activations stay as they are.
};

// The symmetric matrix X'X, for an X whose rows arrive a batch at a time. Different ones may be
// used by different threads at once.
class Gram {
 public:
  virtual ~Gram() = default;

  // Adds x x' for each of the whole rows x. The bits do not depend on the number of threads.
  virtual void add(std::span<const float> rows, int threads) = 0;
  // This comes after the last add(), and before at().
  virtual void finish() {}
  virtual float at(int64_t i, int64_t j) const = 0;
};

// A backend's half of a Program, whose functions of the same names give the contracts. It is handed
// only limits and batches that have been checked.
class Executor {
 public:
  struct Memory {
    int64_t weights = 0;  // Each of the programs that share them counts them.
    int64_t cache = 0;
    int64_t buffers = 0;
  };

  virtual ~Executor() = default;

  virtual std::span<const float> run(const CheckedBatch& batch) = 0;
  virtual std::unique_ptr<Executor> share(const Limits& limits) const = 0;
  // In the order of the graph.
  virtual LayerStates layer_states() const = 0;
  virtual Memory memory() const = 0;
  virtual std::string activity() const { return {}; }
  virtual int64_t launches() const { return 0; }
};

// A graph with its weights loaded, its memory planned, and the state of its sequences.
class Program {
 public:
  using Memory = Executor::Memory;

  // For backends. It calls `load` once the limits have passed.
  Program(const Graph& graph, const Limits& limits,
          const std::function<std::unique_ptr<Executor>()>& load);
  // Another program over the same weights, with state and buffers of its own. Either may be freed
  // first, and different threads may use them at once.
  Program(const Program& other, const Limits& limits);

  // The last node's rows, valid until the next run. Allocates nothing. One run at a time. A batch
  // that is refused changes nothing. If a run is cancelled or fails, its sequences end where it
  // began, or are empty if the state is recurrent.
  std::span<const float> run(const Batch& batch);

  State& state() { return state_; }
  const State& state() const { return state_; }
  const Outline& outline() const { return outline_; }
  Memory memory() const { return executor_->memory(); }
  // For the log: what the runs so far have asked of a device. Empty if there is none.
  std::string activity() const { return executor_->activity(); }
  // How many kernels those runs have launched.
  int64_t launches() const { return executor_->launches(); }

 private:
  Outline outline_;
  BatchCheck check_;
  std::unique_ptr<Executor> executor_;
  State state_;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // For the log: the device and the kernels in use.
  virtual std::string description() const = 0;

  // Copies the weights, or keeps their file mapped, refusing any that are not finite. The program
  // needs neither the graph, its tensors nor the backend afterwards.
  std::unique_ptr<Program> compile(const Graph& graph, const Limits& limits) const;
  // The backend's part in that.
  virtual std::unique_ptr<Executor> load(const Graph& graph, const Limits& limits) const = 0;

  // Of rows of that width.
  virtual std::unique_ptr<Gram> gram(int64_t width) const = 0;
};

}  // namespace tileq
