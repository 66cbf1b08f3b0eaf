// This process among those that mpirun or srun has started.
#pragma once

#include "pipeline/ranks.h"

namespace tileq::cli {

// How many the launcher's environment variables tell of. It is 1 without a launcher.
int launched_count();

// mpi.cpp or without_mpi.cpp has these.

// The first call joins the others. It refuses if there are some that this build cannot reach.
Ranks& launched_ranks();
// After a success, which all ranks must have had.
void leave_ranks();
// After a failure. It returns only if this process is alone.
void end_all_ranks(int status);

}  // namespace tileq::cli
