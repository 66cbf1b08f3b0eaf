#include <limits>

#include "backends/cpu/attention/queries.h"
#include "backends/cpu/packed_operands.h"

namespace tileq::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Up to kBlockLanes queries, in the order of their positions.
struct LaneBlock {
  LaneBlock() = default;
  LaneBlock(int64_t size, Room& room)
      : packed(size, room), results{room.take(RunningSums::floats(size)), size} {}

  void fill(const QueryRange& range, int64_t first) {
    count = std::min<int64_t>(kBlockLanes, range.count - first);
    results.start();
    for (int64_t lane = 0; lane < count; ++lane) {
      queries[lane] = range[first + lane];
      prefetch_vector(range.input(queries[lane].index), packed.size);
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      packed.put(lane, range.input(queries[lane].index), 1, queries[lane].scale);
      results.reference()[lane] = queries[lane].start.largest;
      results.totals()[lane] = queries[lane].start.sum;
    }
    packed.clear(count, lanes());
  }

  int64_t lanes() const { return round_up(count, 16); }
  int64_t from() const { return queries[0].from; }
  int64_t to() const { return queries[count - 1].to; }

  PackedLanes packed;
  RunningSums results;
  std::array<Query, kBlockLanes> queries;
  int64_t count = 0;
};

// One tile of the cache. Its keys keep their layout, in which a step is a row of slots.
class PackedTile {
 public:
  PackedTile(const AttentionSettings& settings, Room& room)
      : settings_(settings),
        kernels_(room.kernels),
        size_(padded(settings.size)),
        floats_(room.take(size_ * kScoreTile)),
        keys_(room.take(size_ / 2 * kKeyStride)),
        values_(room.take(kScoreTile / 2 * (size_ + kRowPadding))),
        scores_(room.take(int64_t{kScoreTile} * kBlockLanes)),
        weights_(room.take(int64_t{kScoreTile} / 2 * kBlockLanes)) {}

  void load(const QueryRange& range, int64_t index) {
    const TiledCache::Tile tile = range.tile(index);
    index_ = index;
    load_keys(tile.keys);
    load_values(tile.values, range.cache.padded_size());
    for (int slot = 0; tile.exponents.matter && slot < kScoreTile; ++slot) {
      const CacheExponents exponents = tile.exponents.slots[slot];
      const float value_factor = TiledCache::factor_of(exponents.value);
      key_scales_[slot] *= TiledCache::factor_of(exponents.key);
      // A NaN goes to the scores, and so spoils only the queries that see it.
      (std::isnan(value_factor) ? key_scales_ : value_scales_)[slot] *= value_factor;
    }
    const uint8_t* next = range.tile(index + 1).keys.elements;
    upcoming_ = {next, next + range.cache.tile_bytes()};
  }

  void attend(const LaneBlock& block) {
    const int64_t slots = round_up(slots_before(block.to(), index_), 2);
    if (slots == 0 || slots_before(block.from(), index_) == kScoreTile) return;
    kernels_.multiply({.x = keys_,
                       .row_stride = 1,
                       .step_stride = kKeyStride,
                       .row_scales = key_scales_.data(),
                       .w = block.packed.words,
                       .lane_scales = block.packed.scales,
                       .out = scores_,
                       .out_stride = kBlockLanes,
                       .rows = slots,
                       .lanes = block.lanes(),
                       .steps = size_ / 2,
                       .adds = false},
                      upcoming_);
    if (settings_.soft_cap != 0) {
      for (float* row = scores_; row < scores_ + slots * kBlockLanes; row += kBlockLanes)
        settings_.kernels->floats.map(Function::kSoftCap, settings_.soft_cap, row, row,
                                      block.lanes(), row);
    }
    hide(block, slots);
    std::array<float, kBlockLanes> weight_scales;
    kernels_.weigh({.scores = scores_,
                    .slots = slots,
                    .lanes = block.lanes(),
                    .value_scales = value_scales_.data(),
                    .reference = block.results.reference(),
                    .totals = block.results.totals(),
                    .sums = block.results.sums(),
                    .sum_rows = size_,
                    .weights = weights_,
                    .lane_scales = weight_scales.data()});
    kernels_.multiply({.x = values_,
                       .row_stride = 1,
                       .step_stride = size_ + kRowPadding,
                       .row_scales = nullptr,
                       .w = weights_,
                       .lane_scales = weight_scales.data(),
                       .out = block.results.sums(),
                       .out_stride = kBlockLanes,
                       .rows = size_,
                       .lanes = block.lanes(),
                       .steps = slots / 2,
                       .adds = true},
                      upcoming_);
  }

 private:
  static constexpr int64_t kKeyStride = kScoreTile + kRowPadding;

  void load_keys(const TiledCache::Vectors& keys) {
    const int64_t size = settings_.size;
    if (keys.scales == nullptr) kernels_.widen_halves(keys.elements, size * kScoreTile, 1, floats_);
    for (int64_t first = 0; keys.scales != nullptr && first < size; first += kCacheGroup) {
      settings_.kernels->floats.unpack_keys(
          keys.codes() + first * kScoreTile, keys.scales + first / kCacheGroup * kScoreTile,
          std::min<int64_t>(kCacheGroup, size - first), floats_ + first * kScoreTile);
    }
    std::fill(floats_ + size * kScoreTile, floats_ + size_ * kScoreTile, 0.0F);
    kernels_.pack_columns(floats_, size_, keys_, kKeyStride, key_scales_.data());
  }

  void load_values(const TiledCache::Vectors& values, int64_t stride) {
    for (int64_t slot = 0; slot < kScoreTile; ++slot) {
      float* own = floats_ + slot % 2 * size_;
      if (values.scales == nullptr) {
        kernels_.widen_halves(values.halves() + slot * stride, stride, 1, own);
      } else {
        std::array<Half, kMaxHeadSize / kCacheGroup> scales;
        for (int64_t g = 0; g < size_ / kCacheGroup; ++g)
          scales[g] = values.scales[g * kScoreTile + slot];
        kernels_.widen_codes(values.codes() + slot * stride, scales.data(), size_, 1, own);
      }
      std::fill(own + settings_.size, own + size_, 0.0F);
      value_scales_[slot] = kernels_.scale_of(own, size_);
      if (slot % 2 == 0) continue;
      kernels_.pack(floats_, value_scales_[slot - 1], own, value_scales_[slot], size_,
                    values_ + slot / 2 * (size_ + kRowPadding), 0);
    }
  }

  // The queries that see a slot are a range of the lanes.
  void hide(const LaneBlock& block, int64_t slots) const {
    const int64_t first = index_ * kScoreTile;
    if (block.queries[block.count - 1].from <= first && block.queries[0].to >= first + slots)
      return;
    for (int64_t slot = 0, from = 0, to = 0; slot < slots; ++slot) {
      while (from < block.count && block.queries[from].to <= first + slot) ++from;
      while (to < block.count && block.queries[to].from <= first + slot) ++to;
      float* row = scores_ + slot * kBlockLanes;
      std::fill(row, row + from, kHidden);
      std::fill(row + to, row + block.lanes(), kHidden);
    }
  }

  const AttentionSettings& settings_;
  const PackedKernels& kernels_;
  int64_t size_;  // With padding.
  float* floats_;
  float* keys_;
  float* values_;  // A step is a pair of slots.
  float* scores_;
  float* weights_;
  std::array<float, kScoreTile> key_scales_{};
  std::array<float, kScoreTile> value_scales_{};
  int64_t index_ = 0;
  Upcoming upcoming_;
};

struct Workspace {
  Workspace(const AttentionSettings& settings, Room& room) : tile(settings, room) {
    for (LaneBlock& block : blocks) block = LaneBlock(settings.size, room);
  }

  PackedTile tile;
  std::array<LaneBlock, PackedAttention::kMostQueries / kBlockLanes> blocks;
};

}  // namespace

int64_t PackedAttention::room_bytes(const AttentionSettings& settings) {
  Room room(nullptr, settings.kernels->packed);
  const Workspace measured(settings, room);
  return room.used();
}

void PackedAttention::attend(const QueryRange& queries) {
  Room room(queries.pass.thread.room, queries.settings.kernels->packed);
  Workspace own(queries.settings, room);
  const auto blocks = std::span(own.blocks).first(ceil_div(queries.count, kBlockLanes));
  for (int64_t b = 0; b < std::ssize(blocks); ++b) blocks[b].fill(queries, b * kBlockLanes);
  for (int64_t index = blocks.front().from() / kScoreTile; index * kScoreTile < blocks.back().to();
       ++index) {
    own.tile.load(queries, index);
    for (const LaneBlock& block : blocks) own.tile.attend(block);
  }
  for (const LaneBlock& block : blocks) {
    for (int64_t lane = 0; lane < block.count; ++lane)
      block.results.write(lane, queries.output(block.queries[lane].index));
  }
}

}  // namespace tileq::cpu
