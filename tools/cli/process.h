// What the system can do to the process: signals, closed streams, and files cut off under it.
#pragma once

#include <functional>
#include <string>

#include "base/cancel.h"

namespace tileq::cli {

// Call it first. From then on, a signal to stop removes unfinished outputs and ends the process,
// whatever its threads are doing. A second signal does not wait even for that.
void guard_process();

// Does not return once a signal has come, so that the signal decides how the process ends.
void wait_if_stopping();

// Until the next call, `action`, unless it is empty, is called before a signal ends the process: on
// another thread, which holds lock_drafts(). It returns what the user is told.
void on_stop(const std::function<std::string()>& action);

// While one lives, Ctrl-C cancels this thread's work and spares the process. A second one does not.
class InterruptScope {
 public:
  InterruptScope();
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  CancelScope scope_;
};

}  // namespace tileq::cli
