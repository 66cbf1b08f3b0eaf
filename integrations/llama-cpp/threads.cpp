#include "threads.h"

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>

#include <string_view>
#include <utility>

namespace tileq::plugin {
namespace {

constexpr const char* kSetPool = "ggml_backend_cpu_set_threadpool";

decltype(ggml_backend_reg_i::get_proc_address) find_in_cpu = nullptr;
decltype(&ggml_backend_cpu_set_threadpool) set_pool = nullptr;
thread_local ggml_backend_t given_a_pool = nullptr;

void set_pool_and_remember(ggml_backend_t cpu, ggml_threadpool_t pool) {
  set_pool(cpu, pool);
  given_a_pool = cpu;
}

}  // namespace

void watch_thread_pools(ggml_backend_reg_t cpu) {
  set_pool = reinterpret_cast<decltype(set_pool)>(ggml_backend_reg_get_proc_address(cpu, kSetPool));
  if (set_pool == nullptr) return;
  find_in_cpu =
      std::exchange(cpu->iface.get_proc_address, [](ggml_backend_reg_t reg, const char* name) {
        return std::string_view(name) == kSetPool ? reinterpret_cast<void*>(set_pool_and_remember)
                                                  : find_in_cpu(reg, name);
      });
}

Threads::Threads() : own_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)) {
  given_a_pool = nullptr;  // It belongs to another context, and may be gone.
  set_count(count_);
}

void Threads::set_count(int count) {
  count_ = count > 0 ? count : GGML_DEFAULT_N_THREADS;
  lent_ = std::exchange(given_a_pool, nullptr);
  if (lent_ != nullptr) return;
  auto* cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(own_.get()));
  reinterpret_cast<ggml_backend_set_n_threads_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_set_n_threads"))(own_.get(), count_);
}

ggml_status Threads::run(ggml_cgraph* graph) const {
  return ggml_backend_graph_compute(lent_ != nullptr ? lent_ : own_.get(), graph);
}

}  // namespace tileq::plugin
