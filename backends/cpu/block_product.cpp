#include "backends/cpu/block_product.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"

namespace tileq::cpu {
namespace {

// Goes through a block from span to span.
class SpanCursor {
 public:
  SpanCursor() = default;
  SpanCursor(const BlockProduct& p, int64_t block) : source_(&p.blocks[block]) {
    if (source_->matrix->is_in_place()) return;
    span_.block = source_->matrix->block(source_->index);
    span_.block.first_row = source_->first_row;
    span_.block.end_row = source_->end_row;
    distance_ = p.tokens == 1 && p.plan.kernel == Kernel::kRegisters
                    ? p.unpackers.one_token_distance
                    : span_.block.levels->panel_bytes;
  }

  PackedSpan& move_to(int64_t first) {
    if (source_->matrix->is_in_place())
      return span_ = source_->matrix->span(source_->index, first, source_->room);
    span_.first = first;
    span_.after = span_.block.after(first, distance_);
    return span_;
  }

 private:
  const BlockSource* source_ = nullptr;
  PackedSpan span_{};
  int64_t distance_ = 0;
};

// The outliers of a work item's tokens in one span, whose first activations have that index.
class SpanOutliers {
 public:
  SpanOutliers(const BlockProduct& p, int64_t index) : p_(p) {
    lists_ = p.activations.outliers(index);
    tokens_ = p.activations.find_outliers(index, std::span(room_).first(p.tokens));
    for (const uint16_t token : tokens_) steps_ |= lists_[token].steps;
  }
  SpanOutliers(const SpanOutliers&) = delete;
  SpanOutliers& operator=(const SpanOutliers&) = delete;

  // Their weights are exact, even where the others' are folded. It overwrites the tile.
  void multiply(const PackedSpan& span, float* sums) const {
    if (tokens_.empty()) return;
    for (uint64_t left = steps_; left != 0; left &= left - 1)
      p_.unpackers.step_to_floats(span.block, span.first, std::countr_zero(left),
                                  p_.scratch.floats);
    p_.kernels.floats.add_outliers(p_.scratch.floats, lists_, tokens_, sums);
  }

 private:
  static_assert(kSpanSteps == 64);

  const BlockProduct& p_;
  const OutlierList* lists_;
  std::array<uint16_t, kMaxItemTokens> room_;
  std::span<const uint16_t> tokens_;
  uint64_t steps_ = 0;  // Tokens mostly have their outliers in the same few.
};

void multiply_direct(const BlockProduct& p, const PackedSpan& span, const ActivationSpan* x,
                     float* sums) {
  // Equal steps, since the kernel is slowest for the fewest tokens.
  const int64_t most = p.unpackers.direct_tokens;
  const int64_t step_tokens = p.tokens <= most ? most : even_part(p.tokens, most);
  for (int64_t t = 0; t < p.tokens; t += step_tokens) {
    p.unpackers.multiply_direct(span.block, span.first, x + t,
                                static_cast<int>(std::min(step_tokens, p.tokens - t)),
                                sums + t * kBlockRows, span.after);
  }
}

void multiply_tiled(const BlockProduct& p, const PackedSpan& span, const ActivationSpan* x,
                    float* sums) {
  const ActivationSpec& spec = p.plan.activations;
  const int count = span.count();
  Tile& tile = p.scratch.tile;
  (p.plan.method == Method::kFolded ? p.unpackers.fold : p.unpackers.copy)(span.block, span.first,
                                                                           tile);
  const bool has_unit = p.plan.kernel == Kernel::kMatrixUnit;
  (has_unit ? p.kernels.multiply_on_matrix_unit
            : p.kernels.multiply_tile)({tile, count, spec, x, p.tokens, sums, span.after});
  if (spec.sum_weights == 0) return;
  p.kernels.floats.multiply_f32({.w = {tile.negated_minimums[0], kBlockRows},
                                 .x = x->sums.data(),
                                 .x_stride = sizeof(ActivationSpan) / sizeof(float),
                                 .out = sums,
                                 .out_stride = kBlockRows,
                                 .tokens = p.tokens,
                                 .width = kBlockRows,
                                 .depth = ceil_div(count, spec.sum_weights)});
}

// Blocks `from` to `to` all take a span of activations while it is in the cache.
template <auto kKernel>
void multiply_bytes(const BlockProduct& p, int64_t from, int64_t to) {
  std::array<SpanCursor, kMaxItemBlocks> cursors;
  for (int64_t b = from; b < to; ++b) cursors[b] = SpanCursor(p, b);
  for (int64_t first = 0, index = p.first_token; first < p.columns;
       first += kSpanWeights, index += p.batch_tokens) {
    const SpanOutliers outliers(p, index);
    for (int64_t b = from; b < to; ++b) {
      PackedSpan& span = cursors[b].move_to(first);
      if (first + kSpanWeights >= p.columns && b < std::ssize(p.at_end)) span.after = p.at_end[b];
      kKernel(p, span, p.activations.spans(index), p.sums(b));
      outliers.multiply(span, p.sums(b));
    }
  }
}

// One span of a block's floats.
template <class Element>
struct FloatWeights {
  FloatColumns<Element> w;
  int count;
  Lookahead lookahead{};
};

FloatWeights<float> scratch_floats(const BlockProduct& p, int count) {
  return {{p.scratch.floats, kBlockRows}, count};
}

template <class Element>
FloatWeights<Element> panel_floats(const BlockProduct& p, const PackedSpan& span,
                                   const FloatColumns<Element>& block) {
  const FloatColumns<Element> w = block.from(span.first);
  // One token reads the row panels side by side, and not in turn, so it fetches from just ahead. A
  // span ahead, lines leave the first-level cache before they are used.
  const Element* next = p.tokens == 1 ? w.first + 1024 / sizeof(Element) : w.at(kSpanWeights, 0);
  return {w, span.count(), {reinterpret_cast<const uint8_t*>(next), nullptr, span.block.stride}};
}

template <class Element>
FloatWeights<float> widened(const BlockProduct& p, const FloatWeights<Element>& weights) {
  p.kernels.floats.widen(weights.w, weights.count, p.scratch.floats);
  return scratch_floats(p, weights.count);
}

template <class Element>
void add_floats(const BlockProduct& p, const FloatWeights<Element>& weights, const FloatSpan* x,
                float* sums) {
  p.kernels.floats.multiply(FloatProduct<Element>{.w = weights.w,
                                                  .x = x->values.data(),
                                                  .x_stride = kFloatSpanStride,
                                                  .out = sums,
                                                  .out_stride = kBlockRows,
                                                  .tokens = p.tokens,
                                                  .width = kBlockRows,
                                                  .depth = weights.count,
                                                  .lookahead = weights.lookahead});
}

template <class Element>
void add_span(const BlockProduct& p, const FloatWeights<Element>& weights, const FloatSpan* x,
              float* sums) {
  if (p.plan.kernel == Kernel::kFloats) {
    // More tokens than this repay widening 16-bit weights once, instead of at each use.
    constexpr int64_t kFewTokens = 48;
    if constexpr (sizeof(Element) == 2) {
      if (p.tokens > kFewTokens) return add_floats(p, widened(p, weights), x, sums);
    }
    return add_floats(p, weights, x, sums);
  }
  const BfloatKernels& kernels = p.kernels.bfloats;
  kernels.fill(weights.w, weights.count, p.plan.weight_parts, p.scratch.bfloats);
  kernels.multiply({p.scratch.bfloats, p.plan.weight_parts,
                    static_cast<int>(ceil_div(weights.count, kSliceWeights)), x,
                    p.plan.activations.bfloat_parts, p.tokens, sums});
}

// These take longer to widen than 16-bit weights, so fewer tokens repay doing it once.
void add_span(const BlockProduct& p, const FloatWeights<E4m3>& weights, const FloatSpan* x,
              float* sums) {
  constexpr int64_t kFewTokens = 6;
  if (p.plan.kernel == Kernel::kFloats && p.tokens <= kFewTokens)
    return add_floats(p, weights, x, sums);
  add_span(p, widened(p, weights), x, sums);
}

void multiply_span(const BlockProduct& p, const PackedSpan& span, const FloatSpan* x, float* sums) {
  if (p.format.is_coded()) {
    p.unpackers.to_floats(span.block, span.first, p.scratch.floats);
    return add_span(p, scratch_floats(p, span.count()), x, sums);
  }
  span.block.visit_floats(p.format.element, [&](const auto& block) {
    add_span(p, panel_floats(p, span, block), x, sums);
  });
}

void multiply_floats(const BlockProduct& p) {
  for (int64_t first = 0, index = p.first_token; first < p.columns;
       first += kSpanWeights, index += p.batch_tokens) {
    for (int64_t b = 0; b < std::ssize(p.blocks); ++b)
      multiply_span(p, SpanCursor(p, b).move_to(first), p.activations.floats(index), p.sums(b));
  }
}

}  // namespace

void multiply(const BlockProduct& product) {
  std::fill(product.sums(0), product.sums(std::ssize(product.blocks)), 0.0F);
  const int64_t blocks = std::ssize(product.blocks);
  if (product.plan.method == Method::kFloat) return multiply_floats(product);
  if (product.plan.kernel != Kernel::kRegisters)
    return multiply_bytes<multiply_tiled>(product, 0, blocks);
  // Few tokens' activations stay in the cache anyway, and the weights are better read in order.
  for (int64_t b = 0; b < blocks; ++b) multiply_bytes<multiply_direct>(product, b, b + 1);
}

}  // namespace tileq::cpu
