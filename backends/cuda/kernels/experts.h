// Routing tokens to experts. It all stays on the device, so that it can be recorded.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// A warp for each token. Shared memory takes a rank for each expert, and then for each group.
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

  static TILEQ_DEVICE float* ranks() { return reinterpret_cast<float*>(shared_memory()); }

  static TILEQ_DEVICE Choice best_after(const Choice& previous, const float* from, int count) {
    Choice best{-INFINITY, count};
    for (int index = lane_index(); index < count; index += kWarpLanes) {
      const Choice own{load<float>(from + index), index};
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

  static TILEQ_DEVICE float gate(const Arguments& a, float score, float largest) {
    return a.rule.gating == Gating::kSoftmax ? expf(score - largest) : 1 / (1 + expf(-score));
  }

  static TILEQ_DEVICE float softmax_divisor(const Arguments& a, const float* scores,
                                            float largest) {
    float sum = 0;
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes)
      sum += expf(load<float>(scores + expert) - largest);
    TILEQ_UNROLLED
    for (int mask = 1; mask < kWarpLanes; mask *= 2)
      sum += as_float(shuffle_xor(as_bits(sum), mask));
    return sum;
  }

  static TILEQ_DEVICE void keep_best_groups(const Arguments& a) {
    const int size = a.experts / a.rule.groups;
    float* group_ranks = ranks() + a.experts;
    sync_block();
    for (int group = lane_index(); group < a.rule.groups; group += kWarpLanes) {
      float first = -INFINITY;
      float second = -INFINITY;
      for (int expert = group * size; expert < (group + 1) * size; ++expert) {
        const auto rank = load<float>(ranks() + expert);
        second = fmaxf(second, fminf(first, rank));
        first = fmaxf(first, rank);
      }
      store(group_ranks + group, first + second);
    }
    sync_block();
    Choice last{INFINITY, -1};
    for (int i = 0; i < a.rule.groups_used; ++i)
      last = best_after(last, group_ranks, a.rule.groups);
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes) {
      if (last.beats({load<float>(group_ranks + expert / size), expert / size}))
        store(ranks() + expert, -INFINITY);
    }
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const float* scores = a.scores + int64_t{block_x()} * a.experts;
    float* out = a.out + int64_t{block_x()} * 2 * a.used;
    // A NaN ranks last, so that there are always enough different experts.
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes)
      store(ranks() + expert, fmaxf(load<float>(scores + expert), -INFINITY));
    const float largest = best_after({INFINITY, -1}, ranks(), a.experts).rank;
    float divisor = a.rule.gating == Gating::kSoftmax ? softmax_divisor(a, scores, largest) : 1;
    if (a.bias != nullptr || a.rule.groups > 1) {
      for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes) {
        const float bias = a.bias == nullptr ? 0 : load<float>(a.bias + expert);
        const float probability = gate(a, load<float>(scores + expert), largest) / divisor;
        store(ranks() + expert, fmaxf(probability + bias, -INFINITY));
      }
    }
    if (a.rule.groups > 1) keep_best_groups(a);

    Choice choice{INFINITY, -1};
    float total = 0;
    for (int slot = 0; slot < a.used; ++slot) {
      choice = best_after(choice, ranks(), a.experts);
      const float routing_weight = gate(a, load<float>(scores + choice.expert), largest);
      total += routing_weight;
      if (slot % kWarpLanes != lane_index()) continue;
      const float own_scale = a.scales == nullptr ? 1 : load<float>(a.scales + choice.expert);
      store(out + slot, static_cast<float>(choice.expert));
      store(out + a.used + slot, routing_weight * own_scale);
    }
    if (a.rule.normalized) divisor = total + kLeastRoutingSum;
    for (int slot = lane_index(); slot < a.used; slot += kWarpLanes) {
      store(out + a.used + slot, load<float>(out + a.used + slot) / divisor * a.rule.scale);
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

struct AddExpertBias {
  using Arguments = ExpertBiasArguments;
  static constexpr const char* kName = "add expert bias";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.width; }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t pair, int column) {
    const auto expert = static_cast<int64_t>(load<float>(a.routes + pair + pair / a.used * a.used));
    float* out = a.out + pair * a.width + column;
    store(out, load<float>(out) + load<float>(a.bias + expert * a.width + column));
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
