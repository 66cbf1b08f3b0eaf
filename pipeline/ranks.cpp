#include "pipeline/ranks.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/cancel.h"
#include "base/error.h"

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

void Ranks::check_same(const std::string& bytes, const std::string& what) {
  const std::vector<std::string> all = all_gather(bytes);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0]) fail("ranks 0 and ", rank, " differ in ", what);
  }
}

void pause_briefly() {
  check_cancelled();
  std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace tileq
