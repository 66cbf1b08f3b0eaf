#include "tests/backends/subject.h"

#include <cstdlib>
#include <map>

#include "backends/cpu/backend.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/plan.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "backends/cuda/plan.h"

namespace tileq::test {
namespace {

std::string subject_name() {
  const char* variable = std::getenv("TILEQ_TEST_DEVICE");
  return variable == nullptr ? "" : variable;
}

std::shared_ptr<cuda::Device> open_subject() {
  const std::string name = subject_name();
  if (name.empty()) return nullptr;
  if (name == "gpu") return cuda::open_gpu();
  if (name == "small-gpu")
    return cuda::open_gpu({.most_multiprocessors = 2, .most_shared_bytes = 200 << 10});
#ifdef TILEQ_HAS_EMULATOR
  // The three are also sized like three different GPUs.
  using namespace cuda::emulator;
  if (name == "forward") return open();
  if (name == "backward") {
    return open(
        as_sm_90({.order = Order::kBackward, .landing = Landing::kAtOnce, .multiprocessors = 132}));
  }
  if (name == "shuffled") {
    return open(as_sm_90({.order = Order::kShuffled, .multiprocessors = 5}));
  }
#endif
  throw std::invalid_argument("TILEQ_TEST_DEVICE cannot be " + name);
}

}  // namespace

// Neither of these is destroyed, since the CUDA runtime may be gone by then.
std::shared_ptr<cuda::Device> subject_device() {
  static const auto* const kDevice = new std::shared_ptr(open_subject());
  return *kDevice;
}

bool cpu_is_slowed() { return std::getenv("TILEQ_TEST_SLOWED") != nullptr; }

bool subject_repeats_another() {
  return subject_name() == "backward" || subject_name() == "shuffled";
}

const Backend& subject(const Setup& setup) {
  static auto* const kBackends = new std::map<Setup, std::unique_ptr<Backend>>;
  std::unique_ptr<Backend>& backend = (*kBackends)[setup];
  if (backend) return *backend;
  const auto [threads, precision, method] = setup;
  backend = subject_device()
                ? cuda::make_backend(subject_device(),
                                     {precision, method, {.host = {.threads = threads}}})
                : cpu::make_backend({.threads = threads, .precision = precision, .method = method});
  return *backend;
}

Method method_used(const Format& format, Method wanted) {
  if (subject_device()) {
    return cuda::choose_method(cuda::Layout::of(format), {.method = wanted}, 1, false);
  }
  return cpu::choose_plan(format, {.isa = default_isa(), .forced = wanted}, 1).method;
}

double half_rounding() {
  if (subject_device()) return 0x1p-11;
  return cpu::kernels_for(default_isa()).traits.has_matrix_unit ? 0x1p-17 : 0;
}

}  // namespace tileq::test
