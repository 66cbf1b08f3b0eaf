// Shares a matmul among threads. A piece of work is a block of rows for a run of tokens, summed
// over all columns in order, so no result depends on who computed it.
#include <algorithm>

#include "backends/cpu/step.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kMaxPieceTokens = 512;

struct Scratch {
  float sums[kMaxPieceTokens * kBlockRows];
  float floats[kSpanWeights * kBlockRows];
  Tile tile;
};

struct Piece {
  int64_t block;
  int64_t first_token;
  int64_t tokens;
  Scratch& scratch;
};

class MatmulStep {
 public:
  MatmulStep(const op::Matmul& matmul, const Node& node, Builder& builder)
      : matrix_(builder.matrix(*matmul.matrix)),
        bias_(builder.vector(matmul.bias)),
        input_(node.inputs[0]),
        columns_(matrix_->columns()),
        spans_(ceil_div(columns_, kSpanWeights)),
        options_(builder.options),
        kernels_(builder.kernels) {
    if (!matrix_->format().is_coded()) return;
    if (matmul.sensitive && options_.precision == Precision::kFast && !options_.method) {
      options_.method = Method::kDirect;
    }
    unpackers_ = kernels_.unpackers(PanelLayout::of(matrix_->format().coding));
    builder.activation_spans = std::max(builder.activation_spans, spans_ * builder.limits.batch);
  }

  void operator()(const Pass& pass) const {
    const Plan plan = choose_plan(matrix_->format(), options_.isa, options_.precision, pass.rows,
                                  options_.method);
    if (plan.method != Method::kFloat) quantize(plan.activations, pass);

    // Longer runs of tokens repay unpacking better, but a small matrix needs more pieces.
    const int64_t blocks = matrix_->blocks();
    const int64_t run = blocks >= int64_t{4} * pass.thread.worker.count() ? kMaxPieceTokens : 96;
    pass.thread.worker.share(blocks * ceil_div(pass.rows, run), [&](int64_t item) {
      const int64_t first_token = item / blocks * run;
      const Piece piece{item % blocks, first_token, std::min(run, pass.rows - first_token),
                        pass.thread.scratch_as<Scratch>()};
      std::fill_n(piece.scratch.sums, piece.tokens * kBlockRows, 0.0F);
      switch (plan.method) {
        case Method::kFloat:
          multiply_floats(pass, piece);
          break;
        case Method::kDirect:
          multiply_direct(pass, piece);
          break;
        case Method::kFolded:
          multiply_folded(pass, piece, plan.activations);
          break;
      }
      write_results(pass, piece);
    });
  }

 private:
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

  void multiply_direct(const Pass& pass, const Piece& piece) const {
    const ActivationBuffer& x = pass.thread.activations;
    const auto multiply = [&](int64_t first, int64_t end, const ActivationSpan* spans,
                              int64_t token, int64_t tokens) {
      for (int64_t p = 0; p < kBlockPanels; ++p) {
        unpackers_.multiply_direct(matrix_->panel(piece.block * kBlockPanels + p), first, end,
                                   spans, pass.rows, static_cast<int>(tokens),
                                   piece.scratch.sums + token * kBlockRows + p * kPanelRows);
      }
    };
    // Equal runs, since the kernel is slowest for the fewest tokens.
    const int64_t run = ceil_div(piece.tokens, ceil_div(piece.tokens, kernels_.direct_tokens));
    for (int64_t t = 0; t < piece.tokens; t += run) {
      multiply(0, columns_, x.spans(piece.first_token + t), t, std::min(run, piece.tokens - t));
    }
    for (int64_t span = 0; span < spans_; ++span) {
      x.for_each_remainder(span * pass.rows + piece.first_token, piece.tokens,
                           [&](int64_t t, const ActivationSpan* remainder) {
                             multiply(span * kSpanWeights, (span + 1) * kSpanWeights, remainder, t,
                                      1);
                           });
    }
  }

  void multiply_folded(const Pass& pass, const Piece& piece, const ActivationSpec& spec) const {
    const ActivationBuffer& x = pass.thread.activations;
    Tile& tile = piece.scratch.tile;
    for (int64_t first = 0, index = piece.first_token; first < columns_;
         first += kSpanWeights, index += pass.rows) {
      const int count = span_weights(columns_, first);
      for (int p = 0; p < kBlockPanels; ++p) {
        unpackers_.fold(matrix_->panel(piece.block * kBlockPanels + p), first, p, tile);
      }
      kernels_.multiply_tile(tile, count, spec, x.spans(index), piece.tokens, piece.scratch.sums);
      x.for_each_remainder(index, piece.tokens, [&](int64_t t, const ActivationSpan* remainder) {
        kernels_.multiply_tile(tile, count, spec, remainder, 1,
                               piece.scratch.sums + t * kBlockRows);
      });
    }
  }

  void multiply_floats(const Pass& pass, const Piece& piece) const {
    switch (matrix_->format().element) {
      case Element::kFloat32:
        return add_products(pass, piece, matrix_->float_block<float>(piece.block), 0, columns_);
      case Element::kFloat16:
        return add_products(pass, piece, matrix_->float_block<Half>(piece.block), 0, columns_);
      case Element::kBfloat16:
        return add_products(pass, piece, matrix_->float_block<Bfloat>(piece.block), 0, columns_);
      case Element::kCoded:
        for (int64_t first = 0; first < columns_; first += kSpanWeights) {
          for (int64_t p = 0; p < kBlockPanels; ++p) {
            unpackers_.to_floats(matrix_->panel(piece.block * kBlockPanels + p), first,
                                 piece.scratch.floats + p * kPanelRows);
          }
          add_products<float>(pass, piece, piece.scratch.floats, first,
                              span_weights(columns_, first));
        }
    }
  }

  // `w` holds `count` columns, from `first`. They are taken in slices that fit the first-level
  // cache.
  template <class Element>
  void add_products(const Pass& pass, const Piece& piece, const Element* w, int64_t first,
                    int64_t count) const {
    constexpr int64_t kSlice = 128;
    for (int64_t k = 0; k < count; k += kSlice) {
      kernels_.floats.multiply(
          FloatProduct<Element>{.w = w + k * kBlockRows,
                                .w_stride = kBlockRows,
                                .x = pass.in[0] + piece.first_token * columns_ + first + k,
                                .x_stride = columns_,
                                .out = piece.scratch.sums,
                                .out_stride = kBlockRows,
                                .tokens = piece.tokens,
                                .width = kBlockRows,
                                .depth = std::min(kSlice, count - k)});
    }
  }

  void write_results(const Pass& pass, const Piece& piece) const {
    const int64_t first_row = piece.block * kBlockRows;
    const int64_t count = std::min<int64_t>(kBlockRows, matrix_->rows() - first_row);
    for (int64_t t = 0; t < piece.tokens; ++t) {
      const float* sums = piece.scratch.sums + t * kBlockRows;
      float* out = pass.out + (piece.first_token + t) * matrix_->rows() + first_row;
      if (bias_.empty()) {
        std::copy_n(sums, count, out);
      } else {
        kernels_.floats.add(sums, &bias_[first_row], count, out);
      }
    }
  }

  std::shared_ptr<const Matrix> matrix_;
  std::vector<float> bias_;
  NodeId input_;
  int64_t columns_;
  int64_t spans_;
  Options options_;
  Kernels kernels_;
  Unpackers unpackers_{};
};

}  // namespace

Step make_step(const op::Matmul& matmul, const Node& node, Builder& builder) {
  return MatmulStep(matmul, node, builder);
}

}  // namespace tileq::cpu
