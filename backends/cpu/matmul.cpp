// Shares a matmul among threads. Each sum is one thread's work from start to end, so no result
// depends on who computed it.
#include <algorithm>

#include "backends/cpu/block_product.h"
#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

using Finish = FusedMatmul::Finish;

constexpr int64_t kShortRun = 128;  // Tokens.

struct Piece {
  int64_t first_block;
  int64_t blocks;  // Of each factor.
  int64_t first_token;
  int64_t tokens;
};

// A range of blocks and all the tokens, cut into equal pieces of at most the given size.
class Grid {
 public:
  Grid(int64_t first_block, int64_t end_block, int64_t group, int64_t tokens, int64_t run)
      : first_block_(first_block),
        end_block_(end_block),
        group_(group),
        tokens_(tokens),
        run_(even_share(tokens, run)) {}

  int64_t size() const { return groups() * ceil_div(tokens_, run_); }
  Piece operator[](int64_t index) const {
    const int64_t runs = ceil_div(tokens_, run_);
    const int64_t block = first_block_ + index / runs * group_;
    const int64_t token = index % runs * run_;
    return {block, std::min(group_, end_block_ - block), token, std::min(run_, tokens_ - token)};
  }

 private:
  int64_t groups() const { return ceil_div(end_block_ - first_block_, group_); }

  int64_t first_block_;
  int64_t end_block_;
  int64_t group_;
  int64_t tokens_;
  int64_t run_;
};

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

    Team::Worker& worker = pass.thread.worker;
    const int64_t blocks = ceil_div(rows_, kBlockRows);
    // Few tokens are bound by memory, so each thread streams through consecutive blocks.
    if (pass.rows <= kShortRun) {
      return worker.share(blocks, [&](int64_t block) {
        run(pass, plan, {block, 1, 0, pass.rows});
      });
    }
    // Large pieces repay unpacking and the fetching of activations, but the threads end together
    // only if the last are small. A mapped block would be packed again for each.
    const int64_t group = plan.tiled ? kMaxPieceBlocks / std::ssize(factors_) : 1;
    const int64_t last = room_bytes_ > 0 ? 0 : std::min(blocks, group * worker.count());
    const Grid large(0, blocks - last, group, pass.rows, kMaxPieceTokens);
    const Grid small(blocks - last, blocks, 1, pass.rows, kShortRun);
    worker.share_in_order(large.size() + small.size(), [&](int64_t item) {
      run(pass, plan, item < large.size() ? large[item] : small[item - large.size()]);
    });
  }

 private:
  struct Factor {
    std::shared_ptr<const Matrix> matrix;
    std::vector<float> bias;
  };

  void run(const Pass& pass, const Plan& plan, const Piece& piece) const {
    std::array<Block, kMaxPieceBlocks> taken;
    size_t count = 0;
    for (int64_t b = piece.first_block; b < piece.first_block + piece.blocks; ++b) {
      for (const Factor& factor : factors_) {
        taken[count] = factor.matrix->block(b, pass.thread.room + count * room_bytes_);
        ++count;
      }
    }
    // Fetching the places of many tokens' results takes long enough to be worth hiding.
    std::array<Lookahead, kMaxPieceBlocks> places;
    const int64_t stride = rows_ * int64_t{sizeof(float)};
    for (int64_t b = 0; b < piece.blocks; ++b) {
      const auto* first = reinterpret_cast<const uint8_t*>(pass.out + piece.first_token * rows_ +
                                                           (piece.first_block + b) * kBlockRows);
      places[b] = {first, first + piece.tokens * stride, 64, stride};
    }
    const BlockProduct product{
        .kernels = kernels_,
        .unpackers = unpackers_,
        .format = format_,
        .plan = plan,
        .blocks = std::span(taken).first(count),
        .x = pass.in[0],
        .quantized = pass.thread.activations,
        .batch_tokens = pass.rows,
        .first_token = piece.first_token,
        .tokens = piece.tokens,
        .scratch = pass.thread.scratch_as<BlockScratch>(),
        .at_end = std::span(places).first(pass.rows > kShortRun ? piece.blocks : 0)};
    multiply(product);
    write_results(pass, product, piece.first_block * kBlockRows);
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
        switch (finish_) {
          case Finish::kNone:
            std::copy_n(biased(0), count, out);
            break;
          case Finish::kAdd:
            // Each token's lie in another page, where the hardware would not look ahead.
            for (int i = 0; i < kBlockRows; i += 16)
              __builtin_prefetch(pass.in[1] + place + 4 * rows_ + i);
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
