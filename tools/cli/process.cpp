#include "tools/cli/process.h"

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/output_file.h"
#include "pipeline/os/os.h"
#include "tools/cli/common.h"

namespace tileq::cli {
namespace {

using Clock = std::chrono::steady_clock;

// `timeout` and terminals send one signal twice: to the process, and to its group.
constexpr std::chrono::milliseconds kSameSignal{200};

std::atomic<int> caught = 0;
std::atomic<Clock::time_point> caught_at{Clock::time_point::max()};
std::atomic<bool> spares_process = false;
std::atomic<bool> is_interrupted = false;

struct StopAction {
  std::mutex mutex;
  std::function<std::string()> run;
};

// Never destroyed, since it is needed while the process ends.
StopAction& stop_action() {
  static auto* const action = new StopAction;
  return *action;
}

void die_of(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void on_signal(int signal) {
  if (signal == SIGINT && spares_process && !is_interrupted.exchange(true)) return;
  if (int none = 0; caught.compare_exchange_strong(none, signal)) {
    caught_at = Clock::now();
    os::wake();
  } else if (signal != SIGBUS && signal != SIGPIPE &&
             Clock::now() - kSameSignal > caught_at.load()) {
    die_of(signal);
  }
  if (signal == SIGBUS) wait_if_stopping();  // Returning would touch the missing page again.
}

std::string cause_of_bus_error() {
  try {
    MappedFile::check_all_unchanged();
  } catch (const Error& error) {
    return error.what();
  }
  return "an input can no longer be read: it was cut short, or its disk failed";
}

void stop_when_signalled() {
  os::wait_until_woken();
  const int signal = caught;
  const std::lock_guard action_lock(stop_action().mutex);
  const auto drafts_lock = lock_drafts();
  std::string outcome;
  try {
    if (stop_action().run) outcome = stop_action().run();
  } catch (const std::exception& error) {
    outcome = error.what();
  }
  remove_drafts();
  if (signal == SIGBUS) {
    log_error("tileq: " + cause_of_bus_error());
    std::_Exit(1);
  }
  if (signal != SIGPIPE || !outcome.empty())
    log_line("tileq: stopped" + (outcome.empty() ? "" : "; " + outcome));
  die_of(signal);
}

void at_exit() {
  wait_if_stopping();
  remove_drafts();  // OpenMP calls exit() if it cannot start a thread.
}

}  // namespace

void guard_process() {
  os::fill_closed_streams();
  os::prepare_waking();
  std::thread(stop_when_signalled).detach();
  std::atexit(at_exit);
  os::catch_ending_signals(on_signal);
}

void wait_if_stopping() {
  while (caught != 0) os::wait_for_signal();
}

void on_stop(const std::function<std::string()>& action) {
  const std::lock_guard lock(stop_action().mutex);
  stop_action().run = action;
}

InterruptScope::InterruptScope() : scope_(&is_interrupted) {
  is_interrupted = false;
  spares_process = true;
}

InterruptScope::~InterruptScope() { spares_process = false; }

}  // namespace tileq::cli
