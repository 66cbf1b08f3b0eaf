#include "backends/cuda/emulator/fiber.h"

#include <boost/context/protected_fixedsize_stack.hpp>
#include <utility>

#include "base/fence.h"

// Null unless the program has AddressSanitizer, which has to be told when stacks change.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* bottom, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** bottom, size_t* bytes);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace tileq::cuda::emulator {
namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = 128 << 10;

// Unwinds a job that is abandoned.
struct Closing {};

}  // namespace

Fiber::Fiber(std::function<void()> job) : job_(std::move(job)) {
  // Stacks that all end at the same place in a page would compete for a few cache sets.
  thread_local size_t count = 0;
  const size_t stagger = count++ % 61 * 1088;
  context::protected_fixedsize_stack allocator(kStackBytes);
  const context::stack_context stack = allocator.allocate();
  char* top = static_cast<char*>(stack.sp);
  own_stack_ = {top - stack.size, stack.size};
  own_ = context::fiber(std::allocator_arg,
                        context::preallocated(top - stagger, stack.size - stagger, stack),
                        allocator, [this](context::fiber&& caller) {
                          serve(std::move(caller));
                          return std::move(caller_);
                        });
}

Fiber::~Fiber() {
  closing_ = true;
  const Stack stack = own_stack_;
  switch_to(own_, own_stack_);
  // The first frames never return, and their marks would stay on whatever is mapped there next.
  if (fence_bytes() > 0) __asan_unpoison_memory_region(stack.bottom, stack.bytes);
}

void Fiber::serve(context::fiber&& caller) {
  const bool announces = __sanitizer_start_switch_fiber != nullptr;
  if (announces) {
    __sanitizer_finish_switch_fiber(nullptr, &caller_stack_.bottom, &caller_stack_.bytes);
  }
  caller_ = std::move(caller);
  while (!closing_) {
    in_job_ = true;
    try {
      job_();
    } catch (...) {
      thrown_ = std::current_exception();
    }
    in_job_ = false;
    if (!closing_) switch_to(caller_, caller_stack_);
  }
  if (announces) __sanitizer_start_switch_fiber(nullptr, caller_stack_.bottom, caller_stack_.bytes);
}

void Fiber::switch_to(context::fiber& target, Stack& stack) {
  const bool announces = __sanitizer_start_switch_fiber != nullptr;
  void* saved = nullptr;
  if (announces) __sanitizer_start_switch_fiber(&saved, stack.bottom, stack.bytes);
  target = std::move(target).resume();
  if (announces) __sanitizer_finish_switch_fiber(saved, &stack.bottom, &stack.bytes);
}

void Fiber::resume() {
  switch_to(own_, own_stack_);
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
}

void Fiber::pause() {
  switch_to(caller_, caller_stack_);
  if (closing_) throw Closing{};
}

}  // namespace tileq::cuda::emulator
