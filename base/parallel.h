#pragma once

#include <cstdint>
#include <functional>

namespace tileq {

inline constexpr int kMaxThreads = 1024;

// OMP_NUM_THREADS, or else the number of CPUs that this process may use.
int default_threads();

// Refuses a number that is not from 1 to kMaxThreads.
void check_threads(int threads);

// Calls body(0) to body(count - 1) on up to `threads` threads. If any throw, the exception of the
// lowest index is rethrown, so the message does not depend on the thread count. The calls are
// in the caller's CancelScope.
void parallel_for(int threads, int64_t count, const std::function<void(int64_t)>& body);

}  // namespace tileq
