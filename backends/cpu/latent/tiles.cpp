#include "backends/cpu/latent/tiles.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace tileq::cpu {
namespace {

// Rows a power of two apart would all fall in a few sets of the first-level cache.
constexpr int64_t kRowPadding = 16;
// So many steps of a block's lanes fill two thirds of that cache.
constexpr int64_t kMostSteps = 128;

// A word pairs each value with the one half the vector further on. Returns the scale.
float pack_vector(const PackedKernels& kernels, const float* x, int64_t size, float* words) {
  const float scale = kernels.scale_of(x, size);
  kernels.pack(x, scale, x + size / 2, scale, size / 2, words, size / 2);
  return scale;
}

}  // namespace

PackedLanes::PackedLanes(int64_t length, Room& room)
    : kernels(&room.kernels),
      size(length),
      steps(padded(length) / kernels->word_values),
      words(room.take(steps * kBlockLanes)),
      scales(room.take(kBlockLanes)),
      spare(room.take(padded(length) + steps)) {}

void PackedLanes::put(int64_t lane, const float* x, int64_t stride, float factor) const {
  if (stride != 1 || size != padded(size)) {
    for (int64_t i = 0; i < size; ++i) spare[i] = x[i * stride];
    std::fill(spare + size, spare + padded(size), 0.0F);
    x = spare;
  }
  float* packed = spare + padded(size);
  scales[lane] = factor * pack_vector(*kernels, x, padded(size), packed);
  for (int64_t step = 0; step < steps; ++step) words[step * kBlockLanes + lane] = packed[step];
}

void PackedLanes::clear(int64_t first_lane, int64_t end_lane) const {
  if (first_lane == end_lane) return;
  std::fill(scales + first_lane, scales + end_lane, 0.0F);
  for (float* row = words; row < words + steps * kBlockLanes; row += kBlockLanes)
    std::fill(row + first_lane, row + end_lane, 0.0F);
}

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

void RunningSums::start() const {
  std::fill_n(memory, floats(value_size), 0.0F);
  std::fill_n(reference(), kBlockLanes, std::numeric_limits<float>::lowest());
}

void RunningSums::merge(const RunningSums& other, int64_t lanes) const {
  std::array<float, kBlockLanes> own_fades;
  std::array<float, kBlockLanes> other_fades;
  for (int64_t i = 0; i < lanes; ++i) {
    const float top = std::max(reference()[i], other.reference()[i]);
    own_fades[i] = std::exp(reference()[i] - top);
    other_fades[i] = std::exp(other.reference()[i] - top);
    reference()[i] = top;
  }
  // The totals are the row before the sums.
  for (int64_t row = 0; row <= value_size; ++row) {
    float* own = totals() + row * kBlockLanes;
    const float* theirs = other.totals() + row * kBlockLanes;
#pragma omp simd
    for (int64_t i = 0; i < lanes; ++i) own[i] = own[i] * own_fades[i] + theirs[i] * other_fades[i];
  }
}

void RunningSums::write(int64_t lane, float* out) const {
  const float inverse = 1 / totals()[lane];
  const float* own = sums() + lane;
  for (int64_t i = 0; i < value_size; ++i) out[i] = own[i * kBlockLanes] * inverse;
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
