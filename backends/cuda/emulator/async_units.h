// What works beside a block's threads on sm_90: mbarriers, bulk copies and wgmma.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/kernels/words.h"

namespace tileq::cuda::emulator {

class AsyncUnits {
 public:
  struct BulkCopy {
    void* to;
    const void* from;
    int bytes;
  };

  // One lane's operands.
  struct Product {
    const Words<4>* a;
    uint64_t descriptor;
    void* sums;
    bool of_halves;
    bool adds;
  };

  void start_block(const uint8_t* shared_memory, const Launch& shape);
  // Refuses a block that leaves anything under way, or whose warpgroups did not act as one.
  void end_block();

  // What a thread writes to shared memory, these units see only after its fence.
  void note_write(const void* at, int thread) {
    if (!writers_.empty())
      writers_[(static_cast<const uint8_t*>(at) - shared_memory_) / 8] = thread;
  }
  void fence(int thread);

  void init_barrier(void* barrier, int count, int thread);
  void arrive(void* barrier, int bytes);
  // Unless it lands at once, it does so as late as the barrier allows.
  void copy(const BulkCopy& copy, void* barrier, bool lands_at_once);
  bool has_ended(void* barrier, int parity);

  // The rest is for whole warps.
  void fence_registers(int warp, std::vector<std::pair<const Words<4>*, Words<4>>> values);
  void start_product(int warp, const std::array<Product, kWarpLanes>& lanes);
  void commit_products(int warp);
  void wait_for_products(int warp, int pending);

 private:
  static constexpr int kNobody = -1;
  static constexpr int kTokens = 64;
  static constexpr int kDepthBytes = 32;
  using Tokens = std::array<std::array<uint8_t, kDepthBytes>, kTokens>;

  struct Barrier {
    int count;
    int arrived = 0;
    int64_t missing_bytes = 0;
    int phase = 0;
    std::vector<BulkCopy> copies{};  // Those that have not landed.
  };

  // Its results are worked out at once, and kept from the registers until the wait.
  struct Running {
    std::array<Product, kWarpLanes> lanes;
    std::array<Words<4>, kWarpLanes> a;
    Tokens b;
    std::array<std::array<uint32_t, 32>, kWarpLanes> results;
    int64_t group;
  };

  struct Warp {
    std::vector<std::pair<const Words<4>*, Words<4>>> fenced;  // Since the last commit.
    std::deque<Running> running;
    int64_t groups = 0;
    uint64_t history = 0;  // A hash of its descriptors.
  };

  Barrier& barrier_at(void* address);
  static void end_phase_if_due(Barrier& barrier);
  void check_fenced(int64_t at) const;
  Tokens read_tokens(uint64_t descriptor) const;
  static void multiply(Running& product);

  const uint8_t* shared_memory_ = nullptr;
  int shared_bytes_ = 0;
  // For each 8 bytes, the thread whose write is not yet fenced. Empty until there is a barrier.
  std::vector<int> writers_;
  std::map<void*, Barrier> barriers_;
  std::vector<Warp> warps_;
};

}  // namespace tileq::cuda::emulator
