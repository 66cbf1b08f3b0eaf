#include "backends/cpu/block_product.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"

namespace tileq::cpu {
namespace {

// The outliers of a work item's tokens in the span at column `first`.
class SpanOutliers {
 public:
  SpanOutliers(const BlockProduct& p, int64_t first) : p_(p), first_(first) {
    const int64_t index = first / kSpanWeights * p.batch_tokens + p.first_token;
    lists_ = p.activations.outliers(index);
    tokens_ = p.activations.find_outliers(index, std::span(room_).first(p.tokens));
    for (const uint16_t token : tokens_) steps_ |= lists_[token].steps;
  }
  SpanOutliers(const SpanOutliers&) = delete;
  SpanOutliers& operator=(const SpanOutliers&) = delete;

  // Their weights are exact, even where the others' are folded. It overwrites the tile.
  void multiply(const Block& block, float* sums) const {
    if (tokens_.empty()) return;
    for (uint64_t left = steps_; left != 0; left &= left - 1)
      p_.unpackers.step_to_floats(block, first_, std::countr_zero(left), p_.scratch.floats);
    p_.kernels.floats.add_outliers(p_.scratch.floats, lists_, tokens_, sums);
  }

 private:
  static_assert(kSpanSteps == 64);

  const BlockProduct& p_;
  int64_t first_;
  const OutlierList* lists_;
  std::array<uint16_t, kMaxItemTokens> room_;
  std::span<const uint16_t> tokens_;
  uint64_t steps_ = 0;  // Tokens mostly have their outliers in the same few.
};

void multiply_direct(const BlockProduct& p, const Block& block, float* sums) {
  // Equal steps, since the kernel is slowest for the fewest tokens.
  const int64_t step_tokens = even_part(p.tokens, p.unpackers.direct_tokens);
  for (int64_t t = 0; t < p.tokens; t += step_tokens) {
    p.unpackers.multiply_direct(block, p.activations.spans(p.first_token + t), p.batch_tokens,
                                static_cast<int>(std::min(step_tokens, p.tokens - t)),
                                sums + t * kBlockRows);
  }
  for (int64_t first = 0; first < block.columns; first += kSpanWeights)
    SpanOutliers(p, first).multiply(block, sums);
}

void multiply_tile(const Kernels& kernels, Kernel kernel, const TileProduct& product) {
  (kernel == Kernel::kMatrixUnit ? kernels.multiply_on_matrix_unit : kernels.multiply_tile)(product);
  if (product.spec.sum_weights == 0) return;
  kernels.floats.multiply_f32(
      {.w = product.tile.negated_minimums[0],
       .w_stride = kBlockRows,
       .x = product.x->sums.data(),
       .x_stride = sizeof(ActivationSpan) / sizeof(float),
       .out = product.sums,
       .out_stride = kBlockRows,
       .tokens = product.tokens,
       .width = kBlockRows,
       .depth = product.count / std::min(product.spec.sum_weights, kSliceWeights)});
}

// All the blocks take a span of activations while it is in the second-level cache.
void multiply_tiled(const BlockProduct& p) {
  const int64_t columns = p.blocks[0].columns;
  const auto fill = p.plan.method == Method::kFolded ? p.unpackers.fold : p.unpackers.copy;
  const ActivationSpec& spec = p.plan.activations;
  Tile& tile = p.scratch.tile;
  for (int64_t first = 0, index = p.first_token; first < columns;
       first += kSpanWeights, index += p.batch_tokens) {
    const int count = span_weights(columns, first);
    const SpanOutliers outliers(p, first);
    for (int64_t b = 0; b < std::ssize(p.blocks); ++b) {
      fill(p.blocks[b], first, tile);
      const bool ends = first + count == columns && b < std::ssize(p.at_end);
      multiply_tile(p.kernels, p.plan.kernel, {tile, count, spec, p.activations.spans(index), p.tokens, p.sums(b),
                                ends ? p.at_end[b] : p.blocks[b].after(first)});
      outliers.multiply(p.blocks[b], p.sums(b));
    }
  }
}

// `w` holds `count` columns. They are taken in parts that fit the first-level cache.
template <class Element>
void add_floats(const BlockProduct& p, const Element* w, int count, const FloatSpan* x,
                float* sums) {
  constexpr int64_t kDepth = 128;
  for (int64_t k = 0; k < count; k += kDepth) {
    p.kernels.floats.multiply(
        FloatProduct<Element>{.w = w + k * kBlockRows,
                              .w_stride = kBlockRows,
                              .x = &x->values[k],
                              .x_stride = kFloatSpanStride,
                              .out = sums,
                              .out_stride = kBlockRows,
                              .tokens = p.tokens,
                              .width = kBlockRows,
                              .depth = std::min(kDepth, count - k),
                              .ahead = p.format.is_coded() ? 0 : kDepth / 4 * kBlockRows});
  }
}

template <class Element>
void add_span(const BlockProduct& p, const Element* w, int count, const FloatSpan* x, float* sums) {
  if (p.plan.kernel == Kernel::kFloats) return add_floats(p, w, count, x, sums);
  const BfloatKernels& kernels = p.kernels.bfloats;
  kernels.fill(w, count, p.plan.weight_parts, p.scratch.bfloats);
  kernels.multiply({p.scratch.bfloats, p.plan.weight_parts,
                    static_cast<int>(ceil_div(count, kSliceWeights)), x,
                    p.plan.activations.bfloat_parts, p.tokens, sums});
}

void multiply_span(const BlockProduct& p, const Block& block, int64_t first, float* sums) {
  const FloatSpan* x = p.activations.floats(first / kSpanWeights * p.batch_tokens + p.first_token);
  const int count = span_weights(block.columns, first);
  const int64_t at = first * kBlockRows;
  switch (p.format.element) {
    case Element::kFloat32:
      return add_span(p, reinterpret_cast<const float*>(block.bytes) + at, count, x, sums);
    case Element::kFloat16:
      return add_span(p, reinterpret_cast<const Half*>(block.bytes) + at, count, x, sums);
    case Element::kBfloat16:
      return add_span(p, reinterpret_cast<const Bfloat*>(block.bytes) + at, count, x, sums);
    case Element::kCoded:
      p.unpackers.to_floats(block, first, p.scratch.floats);
      return add_span(p, p.scratch.floats, count, x, sums);
  }
}

void multiply_floats(const BlockProduct& p) {
  for (int64_t first = 0; first < p.blocks[0].columns; first += kSpanWeights) {
    for (int64_t b = 0; b < std::ssize(p.blocks); ++b) multiply_span(p, p.blocks[b], first, p.sums(b));
  }
}

}  // namespace

void multiply(const BlockProduct& product) {
  std::fill(product.sums(0), product.sums(std::ssize(product.blocks)), 0.0F);
  if (product.plan.method == Method::kFloat) return multiply_floats(product);
  if (product.plan.kernel != Kernel::kRegisters) return multiply_tiled(product);
  for (int64_t b = 0; b < std::ssize(product.blocks); ++b)
    multiply_direct(product, product.blocks[b], product.sums(b));
}

}  // namespace tileq::cpu
