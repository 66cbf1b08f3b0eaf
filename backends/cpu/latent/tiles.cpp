#include "backends/cpu/latent/tiles.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tileq::cpu {
namespace {

// So many steps of a block's lanes fill two thirds of that cache.
constexpr int64_t kMostSteps = 128;

}  // namespace

PackedRows::PackedRows(int64_t length, Room& room)
    : kernels(room.kernels),
      size(padded(length)),
      stride(size / kernels.word_values + kRowPadding),
      words(room.take(kTileSlots * stride)),
      scales(room.take(kTileSlots)) {}

void PackedRows::put(int64_t slot, const float* x) const {
  scales[slot] = pack_vector(kernels, x, size, words + slot * stride);
}

void PackedRows::multiply(int64_t slots, const PackedLanes& by, int64_t lanes, float* out,
                          int64_t out_stride, bool adds, Upcoming& upcoming) const {
  for (int64_t step = 0; step < by.steps; step += kMostSteps) {
    kernels.multiply({.x = words + step,
                      .row_stride = stride,
                      .step_stride = 1,
                      .row_scales = scales,
                      .w = by.words + step * kBlockLanes,
                      .lane_scales = by.scales,
                      .out = out,
                      .out_stride = out_stride,
                      .rows = slots,
                      .lanes = lanes,
                      .steps = std::min(kMostSteps, by.steps - step),
                      .adds = adds || step > 0},
                     upcoming);
  }
}

QueryBlock::QueryBlock(const HeadSizes& sizes, Room& room)
    : plain(sizes.plain, room),
      turned(sizes.turned, room),
      results{room.take(RunningSums::floats(sizes.value)), sizes.value},
      ends{} {}

void QueryBlock::add(const float* plain_part, const float* turned_part, float scale,
                     int64_t position) {
  plain.put(count, plain_part, 1, scale);
  turned.put(count, turned_part, 1, scale);
  ends[count++] = static_cast<int32_t>(position + 1);
}

void QueryBlock::close() {
  plain.clear(count, lanes());
  turned.clear(count, lanes());
  results.start();
}

KeyTile::KeyTile(const HeadSizes& sizes, int64_t latent_size, Room& room)
    : kernels_(room.kernels),
      plain_(sizes.plain, room),
      turned_(sizes.turned, room),
      value_size_(padded(sizes.value)),
      value_stride_(value_size_ + kRowPadding),
      values_(room.take(kTileSlots / kernels_.word_values * value_stride_)),
      value_scales_(room.take(kTileSlots)),
      records_(room.take(2 * (padded(latent_size) + turned_.size))),
      scores_(room.take(kTileSlots * kBlockLanes)),
      weights_(room.take(kTileSlots / kernels_.word_values * kBlockLanes)),
      weight_scales_(room.take(kBlockLanes)) {}

void KeyTile::load(const HostLatentCache& cache, int64_t sequence, int64_t first, int64_t end) {
  load(cache, sequence, first, end, plain_);
}

void KeyTile::load(const HostLatentCache& cache, int64_t sequence, int64_t first, int64_t end,
                   const PackedRows& latents) {
  const int64_t count = std::min(kTileSlots, end - first);
  const int64_t elements = cache.record().elements();
  first_ = first;
  slots_ = round_up(count, 2);
  upcoming_ = {cache.at(sequence, first + count),
               cache.at(sequence, std::min(end, first + 2 * kTileSlots))};
  for (int64_t slot = 0; slot < slots_; ++slot) {
    float* record = records_ + slot % 2 * elements;
    if (slot == count) std::fill_n(record, elements, 0.0F);
    const bool is_finite =
        slot == count || cache.read(kernels_, cache.at(sequence, first + slot), record);
    latents.put(slot, record);
    turned_.put(slot, record + latents.size);
    // It spoils the scores, and so only the queries that see it.
    if (!is_finite) turned_.scales[slot] = std::numeric_limits<float>::quiet_NaN();
    if (&latents != &plain_) continue;
    value_scales_[slot] = plain_.scales[slot];
    if (slot % 2 == 1) put_values(slot - 1, records_, record);
  }
}

void KeyTile::expand(const float* keys, const float* values, int64_t stride) {
  for (int64_t slot = 0; slot < slots_; ++slot) {
    plain_.put(slot, keys + slot * stride);
    value_scales_[slot] = kernels_.scale_of(values + slot * stride, value_size_);
  }
  for (int64_t slot = 0; slot < slots_; slot += 2)
    put_values(slot, values + slot * stride, values + (slot + 1) * stride);
}

void KeyTile::put_values(int64_t slot, const float* even, const float* odd) const {
  kernels_.pack(even, value_scales_[slot], odd, value_scales_[slot + 1], value_size_,
                values_ + slot / kernels_.word_values * value_stride_, value_stride_);
}

void KeyTile::hide_future(const QueryBlock& queries, int64_t slots) const {
  int64_t blind = 0;
  for (int64_t slot = std::max<int64_t>(0, queries.ends[0] - first_); slot < slots; ++slot) {
    while (blind < queries.count && queries.ends[blind] <= first_ + slot) ++blind;
    std::fill_n(scores_ + slot * kBlockLanes, blind, -std::numeric_limits<float>::infinity());
  }
}

void KeyTile::attend(const QueryBlock& queries) {
  if (queries.end() <= first_) return;
  const int64_t slots = std::min(slots_, round_up(queries.end() - first_, 2));
  const int64_t lanes = queries.lanes();
  plain_.multiply(slots, queries.plain, lanes, scores_, kBlockLanes, false, upcoming_);
  turned_.multiply(slots, queries.turned, lanes, scores_, kBlockLanes, true, upcoming_);
  hide_future(queries, slots);
  kernels_.weigh({.scores = scores_,
                  .slots = slots,
                  .lanes = lanes,
                  .value_scales = value_scales_,
                  .reference = queries.results.reference(),
                  .totals = queries.results.totals(),
                  .sums = queries.results.sums(),
                  .sum_rows = value_size_,
                  .weights = weights_,
                  .lane_scales = weight_scales_});
  kernels_.multiply({.x = values_,
                     .row_stride = 1,
                     .step_stride = value_stride_,
                     .row_scales = nullptr,
                     .w = weights_,
                     .lane_scales = weight_scales_,
                     .out = queries.results.sums(),
                     .out_stride = kBlockLanes,
                     .rows = value_size_,
                     .lanes = lanes,
                     .steps = slots / kernels_.word_values,
                     .adds = true},
                    upcoming_);
}

}  // namespace tileq::cpu
