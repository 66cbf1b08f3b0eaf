#include "base/error.h"
#include "tools/ranks/launch.h"

namespace tileq::cli {

Ranks& launched_ranks() {
  if (launched_count() > 1) {
    fail("this build has no MPI, so each of the ", launched_count(),
         " ranks would do the whole job; scripts/build-mpi makes one that has");
  }
  return Ranks::alone();
}

void leave_ranks() {}

void end_all_ranks(int /*status*/) {}

}  // namespace tileq::cli
