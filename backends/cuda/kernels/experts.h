// Routing tokens to experts. It all stays on the device, so that it can be recorded.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// A warp for each token.
struct Route {
  using Arguments = RouteArguments;
  static constexpr const char* kName = "route";
  static constexpr int kThreads = kWarpLanes;
  static constexpr int kBlocks = 1;

  struct Choice {
    float rank;
    int expert;

    TILEQ_DEVICE bool beats(const Choice& other) const {
      return rank > other.rank || (rank == other.rank && expert < other.expert);
    }
  };

  // A NaN ranks last, so that there are always enough different experts.
  static TILEQ_DEVICE Choice best_after(const Choice& previous, const float* scores, int experts) {
    Choice best{-INFINITY, experts};
    for (int expert = lane_index(); expert < experts; expert += kWarpLanes) {
      const Choice own{fmaxf(load<float>(scores + expert), -INFINITY), expert};
      if (previous.beats(own) && own.beats(best)) best = own;
    }
    TILEQ_UNROLLED
    for (int mask = 1; mask < kWarpLanes; mask *= 2) {
      const float rank = as_float(shuffle_xor(as_bits(best.rank), mask));
      const Choice other{rank, static_cast<int>(shuffle_xor(best.expert, mask))};
      if (other.beats(best)) best = other;
    }
    return best;
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const float* scores = a.scores + int64_t{block_x()} * a.experts;
    float* out = a.out + int64_t{block_x()} * 2 * a.used;
    Choice choice{INFINITY, -1};
    float best = 0;
    float total = 0;
    for (int slot = 0; slot < a.used; ++slot) {
      choice = best_after(choice, scores, a.experts);
      const auto score = load<float>(scores + choice.expert);
      if (slot == 0) best = score;
      const float routing_weight = expf(score - best);
      total += routing_weight;
      if (slot % kWarpLanes != lane_index()) continue;
      store(out + slot, static_cast<float>(choice.expert));
      store(out + a.used + slot, routing_weight);
    }
    for (int slot = lane_index(); slot < a.used; slot += kWarpLanes) {
      store(out + a.used + slot, load<float>(out + a.used + slot) / total);
    }
  }
};

// For EachValue.
struct GivenRoute {
  using Arguments = GivenRouteArguments;
  static constexpr const char* kName = "given route";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.used; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int slot) {
    const auto index = load<float>(a.indices + row * a.used + slot);
    const bool exists =
        index >= 0 && index < static_cast<float>(a.experts) && index == floorf(index);
    store(a.out + 2 * row * a.used + slot, exists ? index : 0);
    store(a.out + (2 * row + 1) * a.used + slot,
          exists ? load<float>(a.routing_weights + row * a.used + slot) : 0);
  }
};

// One block, with a thread for each expert. Shared memory takes their counts.
struct SortPairs {
  using Arguments = SortArguments;
  static constexpr const char* kName = "sort pairs";
  static constexpr int kThreads = kSortThreads;
  static constexpr int kBlocks = 1;

  // Counts the expert's pairs, and lists them unless `list` is null.
  static TILEQ_DEVICE int find_pairs(const Arguments& a, int expert, int32_t* list) {
    int count = 0;
    for (int token = 0; token < a.tokens; ++token) {
      const float* chosen = a.routes + int64_t{token} * 2 * a.used;
      for (int slot = 0; slot < a.used; ++slot) {
        if (load<float>(chosen + slot) != static_cast<float>(expert)) continue;
        if (list != nullptr) store(list + count, token * a.used + slot);
        ++count;
      }
    }
    return count;
  }

  static TILEQ_DEVICE int count_of(int expert) { return load<int>(shared_memory() + 4 * expert); }

  static TILEQ_DEVICE void run(const Arguments& a) {
    for (int expert = thread_index(); expert < a.experts; expert += block_threads()) {
      store(shared_memory() + 4 * expert, find_pairs(a, expert, nullptr));
    }
    sync_block();
    int first = 0;
    int segment = 0;
    int counted = 0;
    const auto count_up_to = [&](int end) {
      for (; counted < end; ++counted) {
        first += count_of(counted);
        if (count_of(counted) > 0) segment += (count_of(counted) - 1) / a.segment_tokens + 1;
      }
    };
    for (int expert = thread_index(); expert < a.experts; expert += block_threads()) {
      const int count = count_of(expert);
      if (count == 0) continue;
      count_up_to(expert);
      find_pairs(a, expert, a.pairs + first);
      for (int done = 0; done < count; done += a.segment_tokens) {
        store(a.segments + segment + done / a.segment_tokens,
              Segment{expert * a.expert_rows, first + done,
                      std::min(a.segment_tokens, count - done)});
      }
    }
    count_up_to(a.experts);
    for (int rest = segment + thread_index(); rest < a.most_segments; rest += block_threads()) {
      store(a.segments + rest, Segment{});
    }
  }
};

struct Blend {
  using Arguments = BlendArguments;
  static constexpr const char* kName = "blend";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    float sum = 0;
    for (int slot = 0; slot < a.used; ++slot) {
      sum = fmaf(load<float>(a.routes + (2 * row + 1) * a.used + slot),
                 load<float>(a.x + (row * a.used + slot) * a.width + column), sum);
    }
    store(a.out + row * a.width + column, sum);
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
