// Products run as custom ops of ggml's CPU backend, so on its threads. Threads of our own would
// compete with those, which spin between graphs.
#pragma once

#include <ggml-cpp.h>

namespace tileq::plugin {

// ggml tells a backend how many threads to use, but not which. llama.cpp hands its pool to its CPU
// backend just before it tells us, so this watches that call.
void watch_thread_pools(ggml_backend_reg_t cpu);

class Threads {
 public:
  Threads();

  int count() const { return count_; }
  // From then on it uses the CPU backend that this thread has just given a pool, if there is one.
  void set_count(int count);
  ggml_status run(ggml_cgraph* graph) const;

 private:
  ggml_backend_ptr own_;
  ggml_backend_t lent_ = nullptr;
  int count_ = GGML_DEFAULT_N_THREADS;
};

}  // namespace tileq::plugin
