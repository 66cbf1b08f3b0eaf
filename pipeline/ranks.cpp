#include "pipeline/ranks.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/cancel.h"

namespace tileq {

Ranks& Ranks::alone() {
  static Ranks ranks;
  return ranks;
}

std::string Ranks::from_first(const std::string& bytes) {
  return all_gather(is_first() ? bytes : "")[0];
}

int64_t Ranks::least(int64_t number) {
  for (const std::string& other : all_gather(std::to_string(number)))
    number = std::min<int64_t>(number, std::stoll(other));
  return number;
}

void pause_briefly() {
  check_cancelled();
  std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace tileq
