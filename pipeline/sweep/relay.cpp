#include "pipeline/sweep/relay.h"

#include <algorithm>

namespace tileq {

Relay::Relay(std::span<const GraphPart> parts, const std::function<Cost(const GraphPart&)>& cost_of,
             Ranks& ranks)
    : parts_(parts), ranks_(ranks), turns_(parts.size()) {
  std::multimap<NodeId, size_t> makers;
  for (size_t i = 0; i < parts.size(); ++i) {
    std::set<NodeId> read = {parts[i].groups.route};
    for (const GraphPart::Value& value : parts[i].takes) read.insert(value.id);
    for (const NodeId id : read) {
      const auto [first, end] = makers.equal_range(id);
      for (auto maker = first; maker != end; ++maker) turns_[i].sources.push_back(maker->second);
    }
    for (const GraphPart::Value& value : parts[i].yields) makers.emplace(value.id, i);
  }
  deal(cost_of);
}

// Plays the sweep through, and gives each part to the rank that would be free first.
void Relay::deal(const std::function<Cost(const GraphPart&)>& cost_of) {
  std::vector<double> free_at(ranks_.count());
  std::vector<double> started_at(turns_.size());
  std::vector<double> passed_at(turns_.size());
  for (size_t i = 0; i < turns_.size(); ++i) {
    Turn& turn = turns_[i];
    turn.rank = static_cast<int>(std::ranges::min_element(free_at) - free_at.begin());
    started_at[i] = free_at[turn.rank];
    for (const size_t source : turn.sources) {
      started_at[i] = std::max(started_at[i], started_at[source]);
      passed_at[i] = std::max(passed_at[i], passed_at[source]);
      turns_[source].readers.insert(turn.rank);
    }
    const Cost cost = cost_of(parts_[i]);
    passed_at[i] = std::max(passed_at[i], started_at[i] + cost.running);
    free_at[turn.rank] = passed_at[i] + cost.afterwards;
  }
}

// A message is twice a part's index, and 1 more if the part is finished.
void Relay::await(const std::function<bool()>& is_ready) {
  for (;; pause_briefly()) {
    while (const std::optional<int64_t> message = ranks_.receive()) {
      Turn& turn = turns_.at(*message / 2);
      turn.is_finished = *message % 2 == 1;
      turn.batches += turn.is_finished ? 0 : 1;
    }
    if (is_ready()) return;
  }
}

void Relay::await_batch(const GraphPart& part) {
  const Turn& turn = turns_[index_of(part)];
  await([&] {
    return std::ranges::all_of(turn.sources,
                               [&](size_t i) { return turns_[i].batches > turn.batches; });
  });
}

void Relay::pass_batch(const GraphPart& part) {
  Turn& turn = turns_[index_of(part)];
  ++turn.batches;
  for (const int rank : turn.readers) {
    if (rank != ranks_.index()) ranks_.post(rank, 2 * static_cast<int64_t>(index_of(part)));
  }
}

void Relay::finish(const GraphPart& part) {
  turns_[index_of(part)].is_finished = true;
  for (int rank = 0; rank < ranks_.count(); ++rank) {
    if (rank != ranks_.index()) ranks_.post(rank, 2 * static_cast<int64_t>(index_of(part)) + 1);
  }
  await([] { return true; });
}

void Relay::await_all() {
  await([&] { return std::ranges::all_of(turns_, &Turn::is_finished); });
}

int64_t Relay::open_stage() const {
  const auto open = std::ranges::find(turns_, false, &Turn::is_finished);
  return open == turns_.end() ? parts_.back().stage + 1 : parts_[open - turns_.begin()].stage;
}

}  // namespace tileq
