#include "tools/bench/cpu_bench.h"

#include <atomic>
#include <cstring>
#include <deque>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "base/buffer.h"
#include "pipeline/evaluate/statistics.h"

namespace tileq {
namespace {

// A float product small enough to stay in the first-level cache. Returns its multiply-adds.
int64_t spin_floats(const cpu::Kernels& kernels, int64_t rounds) {
  constexpr int64_t kTokens = 6;
  constexpr int64_t kWidth = 64;
  constexpr int64_t kDepth = 512;
  alignas(64) const std::array<float, kDepth> zeros{};
  alignas(64) std::array<float, kTokens * kWidth> out{};
  for (int64_t round = 0; round < rounds; ++round) {
    kernels.floats.multiply_f32(
        {zeros.data(), 0, zeros.data(), 0, out.data(), kWidth, kTokens, kWidth, kDepth});
  }
  return rounds * kTokens * kWidth * kDepth;
}

class CpuBench final : public MatmulBench {
 public:
  CpuBench(const cpu::Options& options, const Tensor& matrix, const BenchSize& size)
      : options_(options),
        matrix_(matrix),
        outliers_(size.outliers),
        copies_(size.copies(matrix)),
        input_(checked_product(size.tokens, matrix.columns())),
        memory_(round_up(size.bytes, int64_t{256} * options.threads)) {
    fill_activations(input_, 0);
    outliers_.enlarge(input_, matrix.columns());
    std::memset(memory_.data(), 1, memory_.size());
    const std::deque<Tensor> copies(copies_, matrix);
    Graph graph;
    for (const Tensor& copy : copies) graph.matmul({&copy}, graph.input(copy.columns()));
    program_ =
        cpu::make_backend(options)->compile(graph, {.batch = size.tokens, .context = size.tokens});
  }

  std::string_view method(int64_t tokens) const override { return method_name(chosen(tokens)); }
  double error(int64_t tokens) override {
    return relative_error(*program_, matrix_, tokens, outliers_);
  }

  double seconds(int64_t tokens) override {
    const Stopwatch watch;
    program_->run({.count = tokens, .rows = std::span(input_).first(tokens * matrix_.columns())});
    return watch.seconds() / static_cast<double>(copies_);
  }

  double ceiling_of_operations(int64_t tokens) override {
    const cpu::Kernels kernels = cpu::kernels_for(options_.isa);
    const bool floats = chosen(tokens) == Method::kFloat;
    std::atomic<int64_t> products = 0;
    const Stopwatch watch;
    parallel_for(options_.threads, int64_t{16} * options_.threads, [&](int64_t /*item*/) {
      products += floats ? spin_floats(kernels, 200) : kernels.spin_multipliers(200000);
    });
    return 2 * static_cast<double>(products) / watch.seconds();
  }

  double ceiling_of_bytes() override {
    const auto read = cpu::kernels_for(options_.isa).read_memory;
    const int64_t part = memory_.size() / options_.threads;
    const Stopwatch watch;
    parallel_for(options_.threads, options_.threads,
                 [&](int64_t i) { read(memory_.data() + i * part, part); });
    return static_cast<double>(memory_.size()) / watch.seconds();
  }

 private:
  Method chosen(int64_t tokens) const {
    return cpu::choose_plan(*matrix_.format, options_.isa, options_.precision, tokens,
                            options_.method)
        .method;
  }

  cpu::Options options_;
  const Tensor& matrix_;
  OutlierChannels outliers_;
  int64_t copies_;
  std::vector<float> input_;
  Buffer memory_;
  std::unique_ptr<Program> program_;
};

}  // namespace

std::unique_ptr<MatmulBench> make_cpu_bench(const cpu::Options& options, const Tensor& matrix,
                                            const BenchSize& size) {
  return std::make_unique<CpuBench>(options, matrix, size);
}

}  // namespace tileq
