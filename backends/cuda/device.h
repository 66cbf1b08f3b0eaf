// All that the backend asks of a GPU or of its emulator.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "backends/cuda/kernel_table.h"
#include "base/arithmetic.h"

namespace tileq::cuda {

struct DeviceInfo {
  std::string name;
  int multiprocessors = 0;
  int shared_bytes = 0;    // The most for one block.
  int64_t page_bytes = 1;  // Larger allocations are rounded up to it, and smaller ones share it.
  int64_t reserved_bytes = 0;  // For kernels' code and recordings.
  int ordinal = -1;            // Tells GPUs of one kind apart. An emulator has none.
  bool has_wgmma = false;
  bool has_dependent_launch = false;

  int64_t taken_by(int64_t bytes) const {
    return 2 * bytes > page_bytes ? round_up(bytes, page_bytes) : bytes;
  }
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

struct Launch {
  Grid grid;
  int threads = 0;
  int shared_bytes = 0;
};

struct ArgumentBytes {
  const void* start;
  size_t count;
};

// Freed with its last owner. It may outlive its device.
using Allocation = std::shared_ptr<uint8_t>;

// By kernel name.
using LaunchCounts = std::map<std::string_view, int64_t>;

// Work is queued in order, and done by the time finish() returns. One thread at a time. No call
// changes which GPU is that thread's current one.
class Device {
 public:
  virtual ~Device() = default;

  // For threads that share the device: each holds this while it uses it.
  std::unique_lock<std::mutex> take_turn() { return std::unique_lock(mutex_); }

  virtual const DeviceInfo& info() const = 0;
  virtual const KernelTable& kernels() const = 0;
  virtual int64_t free_bytes() const = 0;

  // Aligned to 256 bytes, and not cleared.
  virtual Allocation allocate(int64_t bytes) = 0;
  // Host memory that downloads reach at full speed.
  virtual Allocation allocate_on_host(int64_t bytes) = 0;
  virtual void clear(void* to, int64_t bytes) = 0;
  // `from` may be reused as soon as this returns, unless allocate_on_host() gave it.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  void finish() {
    ++waits_;
    wait_for_work();
  }
  // How often the host has waited for the device.
  int64_t waits() const { return waits_; }

  // From now on, whether a kernel may start, and fetch weights, before the one before it has ended.
  void overlap_launches(bool overlaps) { overlaps_ = overlaps; }

  // CUDA loads a kernel at its first launch, which may allocate and wait for the whole GPU. This
  // does that beforehand.
  void load(const KernelCode& code) {
    if (loaded_.contains(code.entry)) return;
    load_code(code);
    loaded_.insert(code.entry);
    launch_counts_.try_emplace(code.name);  // So that counting its launches allocates nothing.
  }
  int64_t loaded_kernels() const { return std::ssize(loaded_); }

  template <class Arguments>
  void launch(const Kernel<Arguments>& kernel, const Launch& shape, const Arguments& arguments) {
    load(kernel);
    ++launch_counts_[kernel.name];
    launch_code(kernel, shape, {static_cast<const void*>(&arguments), sizeof(arguments)},
                overlaps_);
  }

  // Captures what `launches` queues, as a CUDA graph, instead of running it. Calling the result
  // queues it all, with the same arguments.
  std::function<void()> record(const std::function<void()>& launches) {
    LaunchCounts earlier = std::exchange(launch_counts_, {});
    auto replay = capture(launches);
    return [this, replay, counts = std::exchange(launch_counts_, std::move(earlier))] {
      for (const auto& [name, count] : counts) launch_counts_[name] += count;
      replay();
    };
  }

  // Since the device was opened, or the caller last reset them.
  LaunchCounts& launch_counts() { return launch_counts_; }

  // The cudaStream_t, for other libraries. Null on the emulator.
  virtual void* stream() const = 0;
  // Queues later work on a stream of the caller's.
  virtual void use_stream(void* stream) = 0;

 private:
  virtual void load_code(const KernelCode& code) = 0;
  virtual void launch_code(const KernelCode& code, const Launch& shape, ArgumentBytes arguments,
                           bool overlaps) = 0;
  virtual void wait_for_work() = 0;
  virtual std::function<void()> capture(const std::function<void()>& launches) = 0;

  std::mutex mutex_;
  LaunchCounts launch_counts_;
  std::set<const void*> loaded_;
  int64_t waits_ = 0;
  bool overlaps_ = false;
};

struct GpuChoice {
  int ordinal =
      -1;  // Or the calling thread's current GPU: the first, unless it has chosen another.
  // With lower limits than its own, small tests fill and wrap the pipelines as real matrices do.
  int most_multiprocessors = INT32_MAX;
  int most_shared_bytes = INT32_MAX;
};

// Both refuse, with the reason, if no GPU can be used.
int count_gpus();
std::shared_ptr<Device> open_gpu(const GpuChoice& choice = {});

}  // namespace tileq::cuda
