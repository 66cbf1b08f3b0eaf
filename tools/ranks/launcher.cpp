#include <algorithm>
#include <cstdlib>

#include "tools/ranks/launch.h"

namespace tileq::cli {

int launched_count() {
  // Open MPI's, MPICH's and Intel MPI's, and Slurm's. The first two may run inside the last.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* count = std::getenv(name))
      return static_cast<int>(std::clamp(std::strtol(count, nullptr, 10), 1L, 1L << 20));
  }
  return 1;
}

}  // namespace tileq::cli
