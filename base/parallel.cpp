#include "base/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>

#include "base/cancel.h"
#include "base/error.h"
#include "base/os/os.h"

namespace tileq {

namespace {

int within_quota(int cpus) {
  static const int kQuota = os::cpu_limit().value_or(kMaxThreads);
  return std::min(cpus, kQuota);
}

}  // namespace

int default_threads() {
  const bool is_set = std::getenv("OMP_NUM_THREADS") != nullptr;
  return is_set ? omp_get_max_threads() : within_quota(omp_get_max_threads());
}

int usable_cpus() { return within_quota(omp_get_num_procs()); }

bool threads_have_places() { return omp_get_proc_bind() != omp_proc_bind_false; }

void check_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    fail("the number of threads must be from 1 to ", kMaxThreads, ", not ", threads);
  }
}

void parallel_for(int threads, int64_t count, const std::function<void(int64_t)>& body) {
  // Within any OpenMP region, even one of a single thread, libgomp starts new threads for each
  // loop.
  if (threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) {
      check_cancelled();
      body(i);
    }
    return;
  }
  std::atomic<int64_t> failed_at = count;
  std::exception_ptr failure;
  std::mutex mutex;
  const std::atomic<bool>* cancel_flag = CancelScope::flag();
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) {
    if (i > failed_at) continue;
    try {
      const CancelScope scope(cancel_flag);
      check_cancelled();
      body(i);
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (i < failed_at) {
        failed_at = i;
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tileq
