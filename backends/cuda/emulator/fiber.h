#pragma once

#include <boost/context/fiber.hpp>
#include <exception>
#include <functional>

namespace tileq::cuda::emulator {

// Runs one job after another on its own stack, which ends in a guard page.
class Fiber {
 public:
  explicit Fiber(std::function<void()> job);
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the job until it pauses, or starts it again if it had ended. Throws what it throws.
  void resume();
  // From inside the job.
  void pause();
  bool in_job() const { return in_job_; }

 private:
  struct Stack {
    const void* bottom = nullptr;
    size_t bytes = 0;
  };

  void switch_to(boost::context::fiber& target, Stack& stack);
  void serve(boost::context::fiber&& caller);

  std::function<void()> job_;
  bool in_job_ = false;
  bool closing_ = false;
  std::exception_ptr thrown_;
  Stack own_stack_;
  Stack caller_stack_;
  boost::context::fiber caller_;
  boost::context::fiber own_;
};

}  // namespace tileq::cuda::emulator
