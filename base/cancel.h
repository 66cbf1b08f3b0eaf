// How a caller stops a long call from another thread, or from a signal handler.
#pragma once

#include <atomic>

namespace tileq {

// While one lives, this thread's long loops throw Cancelled soon after the flag is set. Those are
// parallel_for, a program's run on the CPU, and whatever calls check_cancelled().
class CancelScope {
 public:
  // Null shields work that must finish, such as saving what is done.
  explicit CancelScope(const std::atomic<bool>* flag);
  ~CancelScope();
  CancelScope(const CancelScope&) = delete;
  CancelScope& operator=(const CancelScope&) = delete;

  // Of this thread's innermost scope, for handing to workers. It may be null.
  static const std::atomic<bool>* flag();

 private:
  const std::atomic<bool>* outer_;
};

void check_cancelled();

}  // namespace tileq
