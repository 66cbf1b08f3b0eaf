#include "tools/bench/cpu_bench.h"

#include <deque>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/plan.h"
#include "base/arithmetic.h"
#include "pipeline/evaluate/statistics.h"
#include "tools/bench/cpu_ceilings.h"

namespace tileq {
namespace {

class CpuBench final : public MatmulBench {
 public:
  CpuBench(const cpu::Options& options, const Tensor& matrix, const BenchSize& size)
      : options_(options),
        matrix_(matrix),
        outliers_(size.outliers),
        copies_(size.copies(matrix)),
        input_(checked_product(size.tokens, matrix.columns())),
        ceilings_(options, size.bytes) {
    fill_activations(input_, 0);
    outliers_.enlarge(input_, matrix.columns());
    const std::deque<Tensor> copies(copies_, matrix);
    Graph graph;
    for (const Tensor& copy : copies) graph.matmul({&copy}, graph.input(copy.columns()));
    program_ =
        cpu::make_backend(options)->compile(graph, {.batch = size.tokens, .context = size.tokens});
  }

  std::string_view method(int64_t tokens) const override { return chosen(tokens).name(); }
  double error(int64_t tokens) override {
    return relative_error(*program_, matrix_, tokens, outliers_);
  }

  double seconds(int64_t tokens) override {
    const Stopwatch watch;
    program_->run({.count = tokens, .rows = std::span(input_).first(tokens * matrix_.columns())});
    return watch.seconds() / static_cast<double>(copies_);
  }

  double ceiling_of_operations(int64_t tokens) override {
    const cpu::Kernels& kernels = cpu::kernels_for(options_.isa);
    const auto rate = [&](CpuCeilings::Spin spin) { return ceilings_.operations(spin); };
    switch (chosen(tokens).kernel) {
      case cpu::Kernel::kFloats:
        return rate(kernels.spin_floats);
      case cpu::Kernel::kBfloats:
        return std::max(rate(kernels.spin_floats), rate(kernels.bfloats.spin));
      case cpu::Kernel::kMatrixUnit:
        return rate(kernels.spin_matrix_unit);
      default:
        return rate(kernels.spin_multipliers);
    }
  }

  double ceiling_of_bytes() override { return ceilings_.bytes(); }

 private:
  cpu::Plan chosen(int64_t tokens) const {
    return cpu::choose_plan(
        *matrix_.format,
        {options_.isa, options_.precision, options_.method, false, matrix_.columns()}, tokens);
  }

  cpu::Options options_;
  const Tensor& matrix_;
  OutlierChannels outliers_;
  int64_t copies_;
  std::vector<float> input_;
  CpuCeilings ceilings_;
  std::unique_ptr<Program> program_;
};

// A stack of copies of the matrix. Random scores choose each token's experts.
class ExpertsBench final : public MatmulBench {
 public:
  ExpertsBench(const cpu::Options& options, const Tensor& matrix, const BenchSize& size,
               const BenchExperts& experts)
      : experts_(experts),
        columns_(matrix.columns()),
        dense_(options, matrix, {own_tokens(size.tokens), size.bytes, size.outliers}),
        input_(checked_product(size.tokens, columns_)),
        scores_(checked_product(size.tokens, experts.count)) {
    fill_activations(input_, 0);
    size.outliers.enlarge(input_, columns_);
    Tensor stack = matrix;
    stack.shape = {columns_, matrix.rows(), experts.count};
    stack.read_rows = [&matrix](int64_t first, int64_t count, uint8_t* out) {
      for (int64_t row = first; row < first + count; ++row, out += matrix.row_bytes())
        matrix.read_rows(row % matrix.rows(), 1, out);
    };
    Graph graph;
    const NodeId x = graph.input(columns_);
    graph.experts({&stack}, x, graph.route({experts.used}, graph.input(experts.count)));
    program_ =
        cpu::make_backend(options)->compile(graph, {.batch = size.tokens, .context = size.tokens});
  }

  // These are one expert's, if it gets the average number of tokens.
  std::string_view method(int64_t tokens) const override {
    return dense_.method(own_tokens(tokens));
  }
  double error(int64_t tokens) override { return dense_.error(own_tokens(tokens)); }
  double ceiling_of_operations(int64_t tokens) override {
    return dense_.ceiling_of_operations(own_tokens(tokens));
  }
  double ceiling_of_bytes() override { return dense_.ceiling_of_bytes(); }

  double seconds(int64_t tokens) override {
    fill_activations(scores_, ++runs_);  // Or a few tokens would find their experts in the cache.
    const std::array inputs = {std::span<const float>(input_).first(tokens * columns_),
                               std::span<const float>(scores_).first(tokens * experts_.count)};
    const Stopwatch watch;
    program_->run({.count = tokens, .inputs = inputs});
    return watch.seconds();
  }

 private:
  int64_t own_tokens(int64_t tokens) const {
    return ceil_div(tokens * experts_.used, experts_.count);
  }

  BenchExperts experts_;
  int64_t columns_;
  CpuBench dense_;
  std::vector<float> input_;
  std::vector<float> scores_;
  uint32_t runs_ = 0;
  std::unique_ptr<Program> program_;
};

}  // namespace

std::unique_ptr<MatmulBench> make_experts_bench(const cpu::Options& options, const Tensor& matrix,
                                                const BenchSize& size,
                                                const BenchExperts& experts) {
  return std::make_unique<ExpertsBench>(options, matrix, size, experts);
}

std::unique_ptr<MatmulBench> make_cpu_bench(const cpu::Options& options, const Tensor& matrix,
                                            const BenchSize& size) {
  return std::make_unique<CpuBench>(options, matrix, size);
}

}  // namespace tileq
