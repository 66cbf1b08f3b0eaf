#include <thread>

#include "base/error.h"
#include "tools/cli/common.h"
#include "tools/cli/options.h"
#include "tools/cli/process.h"
#include "tools/ranks/launch.h"

namespace tileq::cli {
namespace {

constexpr int kRefused = 1;
constexpr int kBadUsage = 2;

int report(int rank, const std::string& cause, int status) {
  wait_if_stopping();
  // Most errors come to all ranks. The first then ends the job, and the user reads one message.
  if (rank > 0) std::this_thread::sleep_for(std::chrono::seconds(3));
  log_error(concat("tileq: ", rank > 0 ? concat("rank ", rank, ": ") : "", cause));
  if (status == kBadUsage) log_line("See tileq --help, or tileq COMMAND --help.");
  end_all_ranks(status);
  return status;
}

}  // namespace
}  // namespace tileq::cli

int main(int count, char** words) {
  using namespace tileq::cli;
  int rank = 0;
  try {
    guard_process();
    rank = launched_ranks().index();
    if (rank > 0) fall_silent();
    const bool has_run = run_command({words + 1, words + count});
    leave_ranks();
    return has_run ? 0 : kBadUsage;
  } catch (const tileq::UsageError& error) {
    return report(rank, error.what(), kBadUsage);
  } catch (const std::bad_alloc&) {
    return report(rank, "there is not enough memory", kRefused);
  } catch (const std::exception& error) {
    return report(rank, error.what(), kRefused);
  }
}
