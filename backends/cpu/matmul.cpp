// Shares a matmul among threads. Each sum is one thread's work from start to end, so no result
// depends on who computed it.
#include <algorithm>

#include "backends/cpu/block_product.h"
#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

using Finish = FusedMatmul::Finish;

class MatmulStep {
 public:
  MatmulStep(const FusedMatmul& fused, const Node& node, Builder& builder)
      : finish_(fused.finish),
        format_(*fused.factors[0].matrix->format),
        input_(node.inputs[0]),
        rows_(node.width),
        columns_(fused.factors[0].matrix->columns()),
        spans_(ceil_div(columns_, kSpanWeights)),
        options_(builder.options),
        kernels_(builder.kernels) {
    for (const op::Matmul& matmul : fused.factors) {
      factors_.push_back({builder.matrix(*matmul.matrix), builder.vector(matmul.bias)});
      if (factors_.back().matrix->is_mapped()) {
        room_bytes_ = round_up(factors_.back().matrix->block_bytes(), 64);
      }
    }
    builder.room_bytes = std::max(builder.room_bytes, kMaxPieceBlocks * room_bytes_);
    if (!format_.is_coded()) return;
    if (fused.factors[0].sensitive && options_.precision == Precision::kFast && !options_.method) {
      options_.method = Method::kDirect;
    }
    unpackers_ = kernels_.unpackers(PanelLayout::of(format_.coding));
    builder.activation_spans = std::max(builder.activation_spans, spans_ * builder.limits.batch);
  }

  void operator()(const Pass& pass) const {
    const Plan plan =
        choose_plan(format_, options_.isa, options_.precision, pass.rows, options_.method);
    if (plan.method != Method::kFloat) quantize(plan.activations, pass);

    const int64_t blocks = ceil_div(rows_, kBlockRows);
    const PieceSize size = piece_size(plan, pass.rows, pass.thread.worker.count());
    const int64_t stripes = ceil_div(blocks, size.blocks);
    pass.thread.worker.share(stripes * ceil_div(pass.rows, size.tokens), [&](int64_t item) {
      const int64_t first_block = item % stripes * size.blocks;
      const int64_t first_token = item / stripes * size.tokens;
      std::array<Block, kMaxPieceBlocks> taken;
      size_t count = 0;
      for (int64_t b = first_block; b < std::min(blocks, first_block + size.blocks); ++b) {
        for (const Factor& factor : factors_) {
          taken[count] = factor.matrix->block(b, pass.thread.room + count * room_bytes_);
          ++count;
        }
      }
      const BlockProduct product{.kernels = kernels_,
                                 .unpackers = unpackers_,
                                 .format = format_,
                                 .plan = plan,
                                 .blocks = std::span(taken).first(count),
                                 .x = pass.in[0],
                                 .quantized = pass.thread.activations,
                                 .batch_tokens = pass.rows,
                                 .first_token = first_token,
                                 .tokens = std::min(size.tokens, pass.rows - first_token),
                                 .scratch = pass.thread.scratch_as<BlockScratch>()};
      multiply(product);
      write_results(pass, product, first_block * kBlockRows);
    });
  }

 private:
  struct Factor {
    std::shared_ptr<const Matrix> matrix;
    std::vector<float> bias;
  };

  struct PieceSize {
    int64_t blocks;  // Of each factor.
    int64_t tokens;
  };

  // Longer runs of tokens repay unpacking better, and more blocks the fetching of activations. But
  // threads end together only if each has several pieces.
  PieceSize piece_size(const Plan& plan, int64_t tokens, int64_t threads) const {
    const int64_t blocks = ceil_div(rows_, kBlockRows);
    if (blocks < 4 * threads) return {1, 96};
    const int64_t most = plan.tiled && tokens > 64 ? kMaxPieceBlocks / std::ssize(factors_) : 1;
    return {std::max<int64_t>(1, std::min(most, blocks / (8 * threads))),
            ceil_div(tokens, ceil_div(tokens, kMaxPieceTokens))};
  }

  void quantize(const ActivationSpec& spec, const Pass& pass) const {
    constexpr int64_t kPieceSpans = 16;
    Thread& thread = pass.thread;
    if (thread.quantized_node == input_ && thread.quantized_spec == spec) return;
    thread.quantized_node = input_;
    thread.quantized_spec = spec;
    const int64_t pieces = ceil_div(spans_, kPieceSpans);
    thread.worker.share(pass.rows * pieces, [&](int64_t item) {
      const int64_t token = item / pieces;
      const int64_t first_span = item % pieces * kPieceSpans;
      for (int64_t span = first_span; span < std::min(spans_, first_span + kPieceSpans); ++span) {
        const int64_t first = span * kSpanWeights;
        thread.activations.fill(kernels_, spec, pass.in[0] + token * columns_ + first,
                                span_weights(columns_, first), span * pass.rows + token);
      }
    });
  }

  void write_results(const Pass& pass, const BlockProduct& product, int64_t first_row) const {
    const FloatKernels& floats = kernels_.floats;
    const int64_t factors = std::ssize(factors_);
    for (int64_t t = 0; t < product.tokens; ++t) {
      for (int64_t b = 0, row = first_row; b < std::ssize(product.blocks);
           b += factors, row += kBlockRows) {
        const int64_t count = std::min<int64_t>(kBlockRows, rows_ - row);
        const auto biased = [&](int64_t f) {
          float* sums = product.sums(b + f) + t * kBlockRows;
          if (!factors_[f].bias.empty()) floats.add(sums, &factors_[f].bias[row], count, sums);
          return sums;
        };
        const int64_t place = (product.first_token + t) * rows_ + row;
        float* out = pass.out + place;
        // Each token's results lie in another page, where the hardware would not look ahead.
        for (int64_t i = 0; t + 4 < product.tokens && i < count; i += 16) {
          __builtin_prefetch(out + 4 * rows_ + i);
          if (finish_ == Finish::kAdd) __builtin_prefetch(pass.in[1] + place + 4 * rows_ + i);
        }
        switch (finish_) {
          case Finish::kNone:
            std::copy_n(biased(0), count, out);
            break;
          case Finish::kAdd:
            floats.add(pass.in[1] + place, biased(0), count, out);
            break;
          case Finish::kGelu:
            floats.gelu(biased(0), count, out);
            break;
          case Finish::kSwiglu:
            floats.swiglu(biased(0), biased(1), count, out);
            break;
        }
      }
    }
  }

  std::vector<Factor> factors_;
  Finish finish_;
  const Format& format_;
  NodeId input_;
  int64_t rows_;
  int64_t columns_;
  int64_t spans_;
  int64_t room_bytes_ = 0;  // For one block.
  Options options_;
  Kernels kernels_;
  Unpackers unpackers_{};
};

}  // namespace

Step make_step(const FusedMatmul& fused, const Node& node, Builder& builder) {
  return MatmulStep(fused, node, builder);
}

}  // namespace tileq::cpu
