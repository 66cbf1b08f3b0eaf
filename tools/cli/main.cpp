#include "base/error.h"
#include "tools/cli/common.h"
#include "tools/cli/options.h"
#include "tools/cli/process.h"

int main(int count, char** words) {
  using namespace tileq::cli;
  constexpr int kRefused = 1;
  constexpr int kBadUsage = 2;
  try {
    guard_process();
    return run_command({words + 1, words + count}) ? 0 : kBadUsage;
  } catch (const tileq::UsageError& error) {
    log_line(std::string("tileq: ") + error.what());
    log_line("See tileq --help, or tileq COMMAND --help.");
    return kBadUsage;
  } catch (const std::bad_alloc&) {
    log_line("tileq: there is not enough memory");
  } catch (const std::exception& error) {
    wait_if_stopping();
    log_line(std::string("tileq: ") + error.what());
  }
  return kRefused;
}
