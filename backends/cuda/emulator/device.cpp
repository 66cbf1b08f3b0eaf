#include <cstring>

#include "backends/cuda/emulator/emulator.h"
#include "backends/cuda/emulator/machine.h"
#include "backends/cuda/errors.h"

namespace tileq::cuda::emulator {
namespace {

class EmulatedDevice final : public Device {
 public:
  explicit EmulatedDevice(const Options& options)
      : info_{.name = "emulated GPU",
              .multiprocessors = options.multiprocessors,
              .shared_bytes = options.shared_bytes,
              .has_wgmma = options.has_wgmma,
              .has_dependent_launch = options.has_dependent_launch},
        machine_(options, memory_) {}

  const DeviceInfo& info() const override { return info_; }
  const KernelTable& kernels() const override { return kernels_; }
  int64_t free_bytes() const override {
    return machine_.options().memory_bytes - memory_->used_bytes();
  }
  void* stream() const override { return nullptr; }
  void use_stream(void* /*stream*/) override {}

  Allocation allocate(int64_t bytes) override {
    refuse_while_recording();
    if (bytes > free_bytes())
      throw OutOfMemory(concat("cannot allocate ", bytes, " bytes on the ", info_.name));
    return memory_->allocate(bytes);
  }
  Allocation allocate_on_host(int64_t bytes) override {
    return std::make_shared<Memory>()->allocate(bytes);
  }

  void clear(void* to, int64_t bytes) override { std::memset(checked(to, bytes), 0, bytes); }
  void upload(void* to, const void* from, int64_t bytes) override {
    std::memcpy(checked(to, bytes), from, bytes);
    *memory_->check(to, bytes).is_written = false;  // It may be weights that are streamed.
  }
  // The bytes arrive at the last moment that they may.
  void download(void* to, const void* from, int64_t bytes) override {
    const auto* first = static_cast<const uint8_t*>(checked(from, bytes));
    downloads_.emplace_back(to, std::vector<uint8_t>(first, first + bytes));
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    std::memcpy(checked(to, bytes), checked(from, bytes), bytes);
  }

 private:
  using Recording = std::vector<std::function<void()>>;

  void wait_for_work() override {
    refuse_while_recording();
    for (const auto& [to, bytes] : downloads_) std::memcpy(to, bytes.data(), bytes.size());
    downloads_.clear();
  }

  void refuse_while_recording() const {
    if (recording_ != nullptr) fail("only launches can be recorded");
  }

  template <class T>
  T* checked(T* at, int64_t bytes) {
    refuse_while_recording();
    memory_->check(at, bytes);
    return at;
  }

  void load_code(const KernelCode& /*code*/) override {}

  void launch_code(const KernelCode& code, const Launch& shape, ArgumentBytes arguments,
                   bool overlaps) override {
    if ((overlaps && !info_.has_dependent_launch) ||
        (code.entry == kernels_.wgmma.entry && !info_.has_wgmma)) {
      fail("kernel '", code.name, "' cannot be launched so before sm_90");
    }
    const Grid& grid = shape.grid;
    if (std::min({grid.x, grid.y, grid.z}) < 1 || grid.x > INT32_MAX ||
        std::max(grid.y, grid.z) > 65535 || shape.threads < 1 || shape.threads % kWarpLanes != 0 ||
        shape.threads > code.most_threads || shape.shared_bytes > info_.shared_bytes) {
      fail("kernel '", code.name, "' cannot have ", grid.x, " x ", grid.y, " x ", grid.z,
           " blocks of ", shape.threads, " threads and ", shape.shared_bytes, " shared bytes");
    }
    if (recording_ == nullptr) return machine_.run(code, shape, arguments.start, overlaps);
    if (machine_.options().faults.replays_nothing) return;
    const auto* first = static_cast<const uint8_t*>(arguments.start);
    recording_->emplace_back(
        [this, code, shape, overlaps, kept = std::vector<uint8_t>(first, first + arguments.count)] {
          machine_.run(code, shape, kept.data(), overlaps);
        });
  }

  std::function<void()> capture(const std::function<void()>& launches) override {
    recording_ = std::make_unique<Recording>();
    try {
      launches();
    } catch (...) {
      recording_.reset();
      throw;
    }
    return [recorded = std::shared_ptr(std::move(recording_))] {
      for (const auto& replay : *recorded) replay();
    };
  }

  DeviceInfo info_;
  KernelTable kernels_ = kernel_table();
  std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
  Machine machine_;
  std::unique_ptr<Recording> recording_;
  std::vector<std::pair<void*, std::vector<uint8_t>>> downloads_;
};

}  // namespace

std::shared_ptr<Device> open(const Options& options) {
  return std::make_shared<EmulatedDevice>(options);
}

}  // namespace tileq::cuda::emulator
