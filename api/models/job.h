#pragma once

#include <tileq_models.h>

#include <atomic>

#include "api/boundary.h"
#include "base/cancel.h"
#include "pipeline/records.h"

// Passes a job's events on to C, and holds its results.
struct tileq_job : tileq::Monitor {  // NOLINT(readability-identifier-naming): it is C's name.
  struct Results {
    tileq::Record record = tileq::Record::object();
    std::string json;
    std::vector<int32_t> tokens;
    std::vector<float> logits;
  };

  void log(const std::string& line) override;
  void warn(const std::string& sentence) override;
  void advance(const tileq::Progress& progress) override;
  void output(std::string_view text) override;

  tileq_callback callback = nullptr;
  void* user = nullptr;
  std::atomic<bool> is_cancelled = false;
  std::atomic<bool> is_busy = false;
  std::vector<std::string> warnings;  // Of the call under way.
  Results results;
};

namespace tileq::api {

// Takes what `in_use` guards for as long as it lives, refusing if another call has it.
class Claim {
 public:
  Claim(std::atomic<bool>& in_use, const char* what) : in_use_(in_use) {
    if (in_use.exchange(true)) fail("another call is using the ", what);
  }
  ~Claim() { in_use_ = false; }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

 private:
  std::atomic<bool>& in_use_;
};

// Runs `work`, which fills in new results. The old ones last until it ends, since they may be its
// arguments. After a failure, there are only the warnings.
tileq_status run_in(tileq_job* job, const std::function<void(tileq_job::Results&)>& work) noexcept;

template <class Options>
Options parsed(const char* const* settings) {
  std::vector<std::string> texts;
  for (; settings != nullptr && *settings != nullptr; ++settings) texts.emplace_back(*settings);
  Options options;
  options_of(options).set(texts);
  return options;
}

}  // namespace tileq::api
