#pragma once

#include <cstdint>
#include <functional>

namespace tileq {

inline constexpr int kMaxThreads = 1024;

// OMP_NUM_THREADS, or else usable_cpus().
int default_threads();
// The number that this process may run on, or less if its control group has a quota.
int usable_cpus();
// Whether OpenMP binds them, as OMP_PROC_BIND and OMP_PLACES ask it to.
bool threads_have_places();

// Refuses a number that is not from 1 to kMaxThreads.
void check_threads(int threads);

// Calls body(0) to body(count - 1) on up to `threads` threads. If any throw, the exception of the
// lowest index is rethrown, so the message does not depend on the thread count. The calls are
// in the caller's CancelScope.
void parallel_for(int threads, int64_t count, const std::function<void(int64_t)>& body);

}  // namespace tileq
