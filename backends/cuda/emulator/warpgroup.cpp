// Hands the primitives of sm_90 to the block's AsyncUnits, unless a planted fault drops them.
#include "backends/cuda/emulator/warpgroup.h"

#include "backends/cuda/emulator/machine.h"
#include "base/error.h"

namespace tileq::cuda::emulator {
namespace {

AsyncUnits& units() { return Machine::running().async_units(); }
int own_warp() { return thread_index() / kWarpLanes; }
bool is_dropped(int line) { return Machine::running().drops_signal(line); }

void start_product(AsyncUnits::Product product, int line) {
  product.descriptor ^= Machine::running().options().faults.descriptor_error;
  execute(product, line, [](auto lane) {
    std::array<AsyncUnits::Product, kWarpLanes> lanes;
    for (int l = 0; l < kWarpLanes; ++l) lanes[l] = lane(l);
    units().start_product(own_warp(), lanes);
  });
}

}  // namespace

uint32_t shared_address(const void* at) {
  Machine::running().check_shared(at, 1);
  return static_cast<uint32_t>(static_cast<const uint8_t*>(at) - shared_memory());
}

void init_barrier(void* barrier, int count) {
  Machine::running().check_shared(barrier, 8);
  units().init_barrier(barrier, count, thread_index());
}

void fence_for_async(int line) {
  if (!is_dropped(line)) units().fence(thread_index());
}

void arrive(void* barrier, int line) { arrive_expecting(barrier, 0, line); }

void arrive_expecting(void* barrier, int bytes, int line) {
  if (!is_dropped(line)) units().arrive(barrier, bytes);
}

void wait_for_phase(void* barrier, int parity, bool /*gives_up*/, int line) {
  if (is_dropped(line)) return;
  execute(std::pair(barrier, parity), line,
          [](auto lane) { return units().has_ended(lane(0).first, lane(0).second); });
}

void copy_bulk(void* to, const void* from, int bytes, void* barrier) {
  Machine& machine = Machine::running();
  if (bytes <= 0 || bytes % 16 != 0) fail("a bulk copy cannot be of ", bytes, " bytes");
  for (int at = 0; at < bytes; at += 16) {
    machine.check_shared(static_cast<uint8_t*>(to) + at, 16);
    machine.check_global(static_cast<const uint8_t*>(from) + at, 16);
  }
  units().copy({to, from, bytes}, barrier, machine.options().landing == Landing::kAtOnce);
}

void fence_registers(const Words<4>* operands, int count, int line) {
  if (is_dropped(line)) return;
  execute(std::span(operands, count), line, [](auto lane) {
    std::vector<std::pair<const Words<4>*, Words<4>>> values;
    for (int l = 0; l < kWarpLanes; ++l) {
      for (const Words<4>& each : lane(l)) values.emplace_back(&each, each);
    }
    units().fence_registers(own_warp(), std::move(values));
  });
}

void wgmma(const Words<4>& a, uint64_t b, uint32_t (&sums)[32], bool adds, int line) {
  start_product({&a, b, sums, false, adds}, line);
}

void wgmma(const Words<4>& a, uint64_t b, float (&sums)[32], bool adds, int line) {
  start_product({&a, b, sums, true, adds}, line);
}

void commit_products(int line) {
  if (!is_dropped(line))
    execute(0, line, [](auto /*lane*/) { units().commit_products(own_warp()); });
}

void wait_for_products_but(int pending, int line) {
  if (is_dropped(line)) return;
  execute(pending, line, [](auto lane) { units().wait_for_products(own_warp(), lane(0)); });
}

}  // namespace tileq::cuda::emulator
