// Routing tokens to experts. It all stays on the device, so that it can be recorded.
#pragma once

#include "backends/cuda/kernels/vectors.h"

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
    sync_warp();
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
    sync_warp();
    Choice last{INFINITY, -1};
    for (int i = 0; i < a.rule.groups_used; ++i)
      last = best_after(last, group_ranks, a.rule.groups);
    for (int expert = lane_index(); expert < a.experts; expert += kWarpLanes) {
      if (last.beats({load<float>(group_ranks + expert / size), expert / size}))
        store(ranks() + expert, -INFINITY);
    }
  }

  static TILEQ_DEVICE void run(const Arguments& a) { route(a, block_x()); }

  static TILEQ_DEVICE void route(const Arguments& a, int64_t token) {
    const float* scores = a.scores.at(token, 0);
    float* out = a.out + token * 2 * a.used;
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

// A block for each expert. It counts all pairs, to learn where its own belong. Each warp then lists
// those in its range, in order. Shared memory takes a count for each expert, and for each warp.
struct SortPairs {
  using Arguments = SortArguments;
  static constexpr const char* kName = "sort pairs";
  static constexpr int kThreads = kSortWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE int* counts() { return reinterpret_cast<int*>(shared_memory()); }

  static TILEQ_DEVICE int total_of(int value) {
    TILEQ_UNROLLED
    for (int mask = 1; mask < kWarpLanes; mask *= 2)
      value += static_cast<int>(shuffle_xor(value, mask));
    return value;
  }

  // Calls visit(pair, expert) for the warp's range, with all its lanes. Past the end, expert is -1.
  template <class Visit>
  static TILEQ_DEVICE void for_each_pair(const Arguments& a, const Visit& visit) {
    const int pairs = a.tokens * a.used;
    const int range = ((pairs - 1) / block_threads() + 1) * kWarpLanes;
    for (int done = 0; done < range; done += kWarpLanes) {
      const int64_t pair = warp_index() * range + done + lane_index();
      visit(static_cast<int>(pair),
            pair < pairs ? static_cast<int>(load<float>(a.routes + pair + pair / a.used * a.used))
                         : -1);
    }
  }

  static TILEQ_DEVICE int segments_for(const Arguments& a, int count) {
    return (count + a.segment_tokens - 1) / a.segment_tokens;
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    const int own = block_x();
    for (int i = thread_index(); i <= own; i += block_threads()) store(counts() + i, 0);
    sync_block();
    int found = 0;
    for_each_pair(a, [&](int /*pair*/, int expert) {
      if (expert >= 0 && expert <= own) count_up(counts() + expert);
      found += expert == own ? 1 : 0;
    });
    found = total_of(found);
    if (lane_index() == 0) store(counts() + a.experts + warp_index(), found);
    sync_block();

    int first = 0;
    int segment = 0;
    for (int expert = lane_index(); expert < own; expert += kWarpLanes) {
      first += load<int>(counts() + expert);
      segment += segments_for(a, load<int>(counts() + expert));
    }
    first = total_of(first);
    segment = total_of(segment);
    int next =
        first +
        total_of(lane_index() < warp_index() ? load<int>(counts() + a.experts + lane_index()) : 0);
    if (found > 0) {
      for_each_pair(a, [&](int pair, int expert) {
        const uint32_t lanes = ballot(expert == own);
        if (expert == own)
          store(a.pairs + next + count_bits(lanes & ((1U << lane_index()) - 1)), pair);
        next += count_bits(lanes);
      });
    }

    // The last expert also marks the segments that are left over.
    const auto count = load<int>(counts() + own);
    const int segments = own + 1 < a.experts ? segments_for(a, count) : a.most_segments - segment;
    for (int i = thread_index(); i < segments; i += block_threads()) {
      const int done = std::min(i * a.segment_tokens, count);
      store(a.segments + segment + i,
            Segment{own * a.expert_rows, first + done, std::min(a.segment_tokens, count - done)});
    }
  }
};

struct Blend {
  using Arguments = BlendArguments;
  static constexpr const char* kName = "blend";
  static TILEQ_DEVICE int width(const Arguments& a) { return a.blend.width; }

  static TILEQ_DEVICE float value(const BlendView& a, int64_t row, int column) {
    float sum = 0;
    TILEQ_UNROLLED_BY_FOUR
    for (int slot = 0; slot < a.used; ++slot) {
      sum = fmaf(load<float>(a.routes + (2 * row + 1) * a.used + slot),
                 load<float>(a.x + (row * a.used + slot) * a.width + column), sum);
    }
    return sum;
  }

  static TILEQ_DEVICE void at(const Arguments& a, int64_t row, int column) {
    const int64_t index = row * a.blend.width + column;
    store(a.out + index, with_addends(a.addends, index, value(a.blend, row, column)));
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
