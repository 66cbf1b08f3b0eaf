// MPI's own handler ends the whole job on any error, so no call here checks for one.
#include <mpi.h>

#include <algorithm>
#include <climits>
#include <deque>

#include "base/error.h"
#include "tools/ranks/launch.h"

namespace tileq::cli {
namespace {

bool is_done(MPI_Request& request) {
  int done = 0;
  MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  return done != 0;
}

// MPI's waits keep a core busy, which another rank or another job could use.
template <class Start>
void call_and_wait(const Start& start) {
  MPI_Request request = MPI_REQUEST_NULL;
  start(&request);
  for (int tries = 0; !is_done(request); ++tries) {
    if (tries > 1000) pause_briefly();
  }
}

class MpiRanks final : public Ranks {
 public:
  MpiRanks() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &index_);
    MPI_Comm_size(MPI_COMM_WORLD, &count_);
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(machine, &count_on_this_machine_);
    MPI_Comm_free(&machine);
  }

  int index() const override { return index_; }
  int count() const override { return count_; }
  int count_on_this_machine() const override { return count_on_this_machine_; }

  std::vector<std::string> all_gather(const std::string& bytes) override {
    const auto size = static_cast<int64_t>(bytes.size());
    std::vector<int64_t> sizes(count_);
    call_and_wait([&](MPI_Request* request) {
      MPI_Iallgather(&size, 1, MPI_INT64_T, sizes.data(), 1, MPI_INT64_T, MPI_COMM_WORLD, request);
    });
    std::vector<int> counts;
    std::vector<int> starts;
    int64_t total = 0;
    for (const int64_t each : sizes) {
      if (total + each > INT_MAX) fail("the ranks have more than 2 GiB to tell each other");
      counts.push_back(static_cast<int>(each));
      starts.push_back(static_cast<int>(total));
      total += each;
    }
    std::string all(total, '\0');
    call_and_wait([&](MPI_Request* request) {
      MPI_Iallgatherv(bytes.data(), counts[index_], MPI_BYTE, all.data(), counts.data(),
                      starts.data(), MPI_BYTE, MPI_COMM_WORLD, request);
    });
    std::vector<std::string> parts(count_);
    for (int rank = 0; rank < count_; ++rank) parts[rank] = all.substr(starts[rank], counts[rank]);
    return parts;
  }

  void reduce(std::span<double> values) override {
    call_and_wait([&](MPI_Request* request) {
      MPI_Ireduce(is_first() ? MPI_IN_PLACE : values.data(), is_first() ? values.data() : nullptr,
                  static_cast<int>(values.size()), MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD, request);
    });
    if (!is_first()) std::ranges::fill(values, 0);
  }

  void post(int rank, int64_t message) override {
    Posted& posted = posted_.emplace_back(Posted{message});
    MPI_Isend(&posted.message, 1, MPI_INT64_T, rank, 0, MPI_COMM_WORLD, &posted.request);
    forget_delivered();
  }

  std::optional<int64_t> receive() override {
    forget_delivered();
    int has_come = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &has_come, &status);
    if (has_come == 0) return {};
    int64_t message = 0;
    MPI_Recv(&message, 1, MPI_INT64_T, status.MPI_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return message;
  }

  void leave() {
    for (; !posted_.empty(); pause_briefly()) forget_delivered();
    MPI_Finalize();
  }

 private:
  struct Posted {
    int64_t message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void forget_delivered() {
    while (!posted_.empty() && is_done(posted_.front().request)) posted_.pop_front();
  }

  int index_ = 0;
  int count_ = 1;
  int count_on_this_machine_ = 1;
  std::deque<Posted> posted_;
};

MpiRanks& mpi_ranks() {
  static MpiRanks ranks;
  return ranks;
}

}  // namespace

Ranks& launched_ranks() {
  if (launched_count() == 1) return Ranks::alone();
  if (mpi_ranks().count() != launched_count()) {
    fail(launched_count(), " ranks were started, but MPI joins only ", mpi_ranks().count(),
         " of them; use the launcher of the MPI that tileq was built with");
  }
  return mpi_ranks();
}

void leave_ranks() {
  if (launched_count() > 1) mpi_ranks().leave();
}

void end_all_ranks(int status) {
  if (launched_count() > 1) MPI_Abort(MPI_COMM_WORLD, status);
}

}  // namespace tileq::cli
