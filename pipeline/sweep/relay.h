// Deals a sweep's parts out to ranks. Each rank takes the whole text through its own parts, and
// starts on a batch as soon as the ranks before it have put that batch in the work folder. A part
// is so computed by one rank, exactly as by one process alone, and its weights are read only there.
#pragma once

#include "pipeline/ranks.h"
#include "pipeline/sweep/parts.h"

namespace tileq {

class Relay {
 public:
  // In any unit.
  struct Cost {
    double running = 0;  // Later parts wait for this, batch by batch.
    double afterwards = 0;
  };

  // `parts` are whole stages. Every rank must give the same, and the same costs.
  Relay(std::span<const GraphPart> parts, const std::function<Cost(const GraphPart&)>& cost_of,
        Ranks& ranks);

  bool is_own(const GraphPart& part) const { return turns_[index_of(part)].rank == ranks_.index(); }

  // For each of its own parts, a rank calls the first two around each batch, and then the third.
  void await_batch(const GraphPart& part);
  void pass_batch(const GraphPart& part);
  void finish(const GraphPart& part);
  // Waits for all ranks' parts.
  void await_all();

  // The first that is not known to be finished.
  int64_t open_stage() const;

 private:
  struct Turn {
    int rank = 0;
    std::vector<size_t> sources;  // The parts that it takes from.
    std::set<int> readers;        // The ranks that take from it.
    int64_t batches = 0;          // That are known to be done.
    bool is_finished = false;
  };

  size_t index_of(const GraphPart& part) const { return &part - parts_.data(); }
  void deal(const std::function<Cost(const GraphPart&)>& cost_of);
  void await(const std::function<bool()>& is_ready);

  std::span<const GraphPart> parts_;
  Ranks& ranks_;
  std::vector<Turn> turns_;
};

}  // namespace tileq
