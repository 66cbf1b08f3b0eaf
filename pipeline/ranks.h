// The processes that run one job together, as under mpirun. Each calls the job with the same
// options. Only the first writes the outputs, and only its result and its progress mean anything.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace tileq {

// As it stands, this is one process alone. All calls come from the thread that called the job.
class Ranks {
 public:
  virtual ~Ranks() = default;
  static Ranks& alone();

  virtual int index() const { return 0; }
  virtual int count() const { return 1; }
  virtual int count_on_this_machine() const { return 1; }
  bool is_first() const { return index() == 0; }
  // Whether this rank takes that one of some items that are dealt out in turn.
  bool takes(int64_t item) const { return item % count() == index(); }

  // Every rank must call these, in the same order.
  virtual std::vector<std::string> all_gather(const std::string& bytes) { return {bytes}; }
  // The first rank's values become the sums of all ranks', and the others' become zeros.
  virtual void reduce(std::span<double> /*values*/) {}
  void barrier() { all_gather(""); }
  std::string from_first(const std::string& bytes);
  int64_t from_first(int64_t number) { return std::stoll(from_first(std::to_string(number))); }
  bool holds_for_first(bool truth) { return from_first(truth ? 1 : 0) == 1; }
  int64_t least(int64_t number);
  int64_t most(int64_t number) { return -least(-number); }
  // Refuses ranks that differ in `bytes`, which stand for `what`.
  void check_same(const std::string& bytes, const std::string& what);

  // Messages from one rank to another arrive in order. Neither call waits.
  virtual void post(int /*rank*/, int64_t /*message*/) {}
  virtual std::optional<int64_t> receive() { return {}; }
};

// Between two looks for a message. Throws Cancelled, as other long loops do.
void pause_briefly();

}  // namespace tileq
