// From the PTX manual's definitions. This shares no index arithmetic with the kernels.
#include "backends/cuda/emulator/async_units.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cuda/emulator/memory.h"
#include "base/error.h"
#include "base/half.h"

namespace tileq::cuda::emulator {
namespace {

constexpr int kSumBytes = 32 * 4;

// B is widened once, and held by depth so that all tokens advance together.
template <class Sum, int kDepth, class Widen, class Tokens>
void multiply_rows(const uint8_t (&rows)[16][32], const Tokens& tokens, Sum (&products)[16][64],
                   const Widen& widen) {
  Sum columns[kDepth][64];
  for (int n = 0; n < 64; ++n) {
    for (int k = 0; k < kDepth; ++k) columns[k][n] = widen(tokens[n].data(), k);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < kDepth; ++k) {
      const Sum weight = widen(rows[m], k);
      for (int n = 0; n < 64; ++n) products[m][n] += weight * columns[k][n];
    }
  }
}

}  // namespace

void AsyncUnits::start_block(const uint8_t* shared_memory, const Launch& shape) {
  shared_memory_ = shared_memory;
  shared_bytes_ = shape.shared_bytes;
  writers_.clear();
  barriers_.clear();
  warps_.clear();
  warps_.resize(shape.threads / kWarpLanes);
}

void AsyncUnits::end_block() {
  for (const auto& [address, barrier] : barriers_) {
    if (!barrier.copies.empty() || barrier.missing_bytes != 0)
      fail("the block ended before its bulk copies had landed");
  }
  for (size_t i = 0; i < warps_.size(); ++i) {
    if (!warps_[i].running.empty()) fail("warp ", i, " ended without waiting for its wgmma");
    if (warps_[i].history != warps_[i / 4 * 4].history)
      fail("warp ", i, " did not run the same wgmma as the rest of its warpgroup");
  }
}

void AsyncUnits::fence(int thread) { std::ranges::replace(writers_, thread, int{kNobody}); }

void AsyncUnits::check_fenced(int64_t at) const {
  if (!writers_.empty() && writers_[at / 8] != kNobody)
    fail("thread ", writers_[at / 8], " wrote byte ", at,
         " of shared memory, and no fence followed");
}

void AsyncUnits::init_barrier(void* barrier, int count, int thread) {
  writers_.resize(ceil_div(shared_bytes_, 8), kNobody);
  note_write(barrier, thread);
  barriers_.insert_or_assign(barrier, Barrier{count});
}

AsyncUnits::Barrier& AsyncUnits::barrier_at(void* address) {
  const auto found = barriers_.find(address);
  if (found == barriers_.end()) fail("an mbarrier is used before it is set up");
  return found->second;
}

void AsyncUnits::end_phase_if_due(Barrier& barrier) {
  if (barrier.arrived < barrier.count || barrier.missing_bytes != 0) return;
  barrier.arrived = 0;
  ++barrier.phase;
}

void AsyncUnits::arrive(void* barrier, int bytes) {
  Barrier& own = barrier_at(barrier);
  if (own.arrived == own.count) fail("more arrive at an mbarrier than its phase takes");
  own.missing_bytes += bytes;
  ++own.arrived;
  end_phase_if_due(own);
}

void AsyncUnits::copy(const BulkCopy& copy, void* barrier, bool lands_at_once) {
  Barrier& own = barrier_at(barrier);
  check_fenced(static_cast<uint8_t*>(barrier) - shared_memory_);
  if (lands_at_once) {
    std::memcpy(copy.to, copy.from, copy.bytes);
    own.missing_bytes -= copy.bytes;
    end_phase_if_due(own);
  } else {
    std::memset(copy.to, kPoison, copy.bytes);
    own.copies.push_back(copy);
  }
}

bool AsyncUnits::has_ended(void* barrier, int parity) {
  Barrier& own = barrier_at(barrier);
  while (own.phase % 2 == parity && !own.copies.empty()) {
    const BulkCopy copy = own.copies.back();
    own.copies.pop_back();
    std::memcpy(copy.to, copy.from, copy.bytes);
    own.missing_bytes -= copy.bytes;
    end_phase_if_due(own);
  }
  return own.phase % 2 != parity;
}

// Tokens come in eights. With a swizzle, each of an eight has a row of 32, 64 or 128 bytes, and the
// bits of an address from the seventh on are xor-ed into those from the fourth.
AsyncUnits::Tokens AsyncUnits::read_tokens(uint64_t descriptor) const {
  constexpr uint64_t kKnownBits = 0xC0003FFF3FFF3FFF;
  if ((descriptor & ~kKnownBits) != 0) fail("a descriptor has a base offset, or reserved bits set");
  const auto field = [&](int bit) { return static_cast<int64_t>(descriptor >> bit & 0x3FFF) * 16; };
  const int row_bytes = std::array{16, 128, 64, 32}[descriptor >> 62];
  Tokens tokens;
  for (int n = 0; n < kTokens; ++n) {
    for (int half = 0; half < 2; ++half) {
      int64_t at = field(0) + n / 8 * field(32) + n % 8 * row_bytes +
                   half * (row_bytes == 16 ? field(16) : 16);
      at ^= at >> 3 & (row_bytes - 16);
      if (at + 16 > shared_bytes_) fail("a descriptor leads out of the bounds of shared memory");
      check_fenced(at);
      std::memcpy(&tokens[n][16 * half], shared_memory_ + at, 16);
    }
  }
  return tokens;
}

void AsyncUnits::multiply(Running& product) {
  uint8_t rows[16][32];
  for (int l = 0; l < kWarpLanes; ++l) {
    for (int r = 0; r < 4; ++r)
      std::memcpy(&rows[(l >> 2) + 8 * (r & 1)][4 * (l & 3) + 16 * (r >> 1)], &product.a[l].at[r],
                  4);
  }
  const auto add = [&]<class Sum>(const Sum(&products)[16][64]) {
    for (int l = 0; l < kWarpLanes; ++l) {
      for (int r = 0; r < 32; ++r) {
        uint32_t& result = product.results[l][r];
        const Sum term =
            products[(l >> 2) + 8 * (r >> 1 & 1)][8 * (r >> 2) + 2 * (l & 3) + (r & 1)];
        result = std::bit_cast<uint32_t>(std::bit_cast<Sum>(result) + term);
      }
    }
  };
  if (product.lanes[0].of_halves) {
    float products[16][64] = {};
    multiply_rows<float, 16>(rows, product.b, products, [](const uint8_t* bytes, int k) {
      return to_float(load_as<Half>(bytes + 2 * k));
    });
    return add(products);
  }
  uint32_t products[16][64] = {};
  multiply_rows<uint32_t, 32>(rows, product.b, products, [](const uint8_t* bytes, int k) {
    return static_cast<uint32_t>(int{static_cast<int8_t>(bytes[k])});
  });
  add(products);
}

void AsyncUnits::fence_registers(int warp,
                                 std::vector<std::pair<const Words<4>*, Words<4>>> values) {
  warps_[warp].fenced = std::move(values);
}

void AsyncUnits::start_product(int warp, const std::array<Product, kWarpLanes>& lanes) {
  Warp& own = warps_[warp];
  const auto earlier =
      std::find_if(own.running.rbegin(), own.running.rend(),
                   [&](const Running& each) { return each.lanes[0].sums == lanes[0].sums; });
  Running product{lanes, {}, read_tokens(lanes[0].descriptor), {}, own.groups};
  for (int l = 0; l < kWarpLanes; ++l) {
    const Product& lane = lanes[l];
    if (lane.descriptor != lanes[0].descriptor) fail("a descriptor differs between lanes");
    product.a[l] = *lane.a;
    if (std::ranges::none_of(own.fenced, [&](const auto& entry) {
          return entry.first == lane.a && std::ranges::equal(entry.second.at, lane.a->at);
        })) {
      fail("wgmma reads registers, and no fence came after they were written");
    }
    if (lane.adds) {
      std::memcpy(product.results[l].data(),
                  earlier == own.running.rend() ? lane.sums : earlier->results[l].data(),
                  kSumBytes);
    }
    std::memset(lane.sums, kPoison, kSumBytes);
  }
  multiply(product);
  own.history = own.history * 31 + lanes[0].descriptor;
  own.running.push_back(product);
}

void AsyncUnits::commit_products(int warp) {
  warps_[warp].fenced.clear();
  ++warps_[warp].groups;
}

void AsyncUnits::wait_for_products(int warp, int pending) {
  std::deque<Running>& running = warps_[warp].running;
  for (; !running.empty() && running[0].group < warps_[warp].groups - pending;
       running.pop_front()) {
    const Running& product = running[0];
    if (read_tokens(product.lanes[0].descriptor) != product.b)
      fail("shared memory changed while wgmma was reading it");
    const bool is_last = std::none_of(running.begin() + 1, running.end(), [&](const Running& each) {
      return each.lanes[0].sums == product.lanes[0].sums;
    });
    for (int l = 0; l < kWarpLanes; ++l) {
      auto* sums = static_cast<uint8_t*>(product.lanes[l].sums);
      if (!std::ranges::equal(product.lanes[l].a->at, product.a[l].at) ||
          std::count(sums, sums + kSumBytes, kPoison) != kSumBytes) {
        fail("registers changed while wgmma was using them");
      }
      if (is_last) std::memcpy(sums, product.results[l].data(), kSumBytes);
    }
  }
}

}  // namespace tileq::cuda::emulator
