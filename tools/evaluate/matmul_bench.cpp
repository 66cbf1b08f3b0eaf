#include "tools/evaluate/matmul_bench.h"

#include <atomic>
#include <cstring>
#include <deque>

#include "backends/cpu/kernels/kernels.h"
#include "base/arithmetic.h"
#include "base/parallel.h"
#include "quants/encode.h"
#include "tools/evaluate/statistics.h"
#include "tools/models/random_model.h"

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

}  // namespace

Tensor gaussian_matrix(const Format& format, int64_t rows, int64_t columns, int threads,
                       uint32_t seed) {
  const Tensor source = gaussian_tensor("matrix", columns, rows, seed);
  check_shape(source);
  const Encoder encoder(format, columns, {.effort = 0});
  std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
  const int64_t piece = source.rows_per_piece();
  parallel_for(threads, ceil_div(rows, piece), [&](int64_t i) {
    encoder.encode(source.decode(i * piece, std::min(piece, rows - i * piece)),
                   &bytes[i * piece * format.row_bytes(columns)]);
  });
  return tensor_in_memory(source.name, format, source.shape, std::move(bytes));
}

double relative_error(Program& program, const Tensor& matrix, int64_t tokens) {
  constexpr int64_t kLeastOutputs = 4096;
  const int64_t columns = matrix.columns();
  const int64_t rows =
      std::min(matrix.rows(), std::max<int64_t>(64, ceil_div(kLeastOutputs, 16 * tokens)));
  const int64_t row_step = matrix.rows() / rows;
  std::vector<std::vector<float>> weights;
  for (int64_t r = 0; r < rows; ++r) weights.push_back(matrix.decode(r * row_step, 1));

  std::vector<float> x(tokens * columns);
  double squared_error = 0;
  double squared_product = 0;
  for (int64_t outputs = 0; outputs < kLeastOutputs; outputs += rows * tokens) {
    fill_gaussian(x, static_cast<uint32_t>(outputs));
    const auto result = program.run({.count = tokens, .rows = x});
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t r = 0; r < rows; ++r) {
        double product = 0;
#pragma omp simd reduction(+ : product)
        for (int64_t j = 0; j < columns; ++j) product += double{weights[r][j]} * x[t * columns + j];
        squared_error += std::pow(result[t * matrix.rows() + r * row_step] - product, 2);
        squared_product += product * product;
      }
    }
  }
  return std::sqrt(squared_error / squared_product);
}

MatmulBench::MatmulBench(const Backend& backend, Tensor matrix, int64_t max_tokens,
                         int64_t total_bytes)
    : matrix_(std::move(matrix)),
      copies_(std::clamp<int64_t>(ceil_div(total_bytes, matrix_.bytes()), 1, 4096)),
      input_(checked_product(max_tokens, matrix_.columns())) {
  fill_gaussian(input_, 0);
  const std::deque<Tensor> copies(copies_, matrix_);
  Graph graph;
  for (const Tensor& copy : copies) graph.matmul({&copy}, graph.input(copy.columns()));
  program_ = backend.compile(graph, {.batch = max_tokens, .context = max_tokens});
}

double MatmulBench::seconds(int64_t tokens) {
  const Stopwatch watch;
  program_->run({.count = tokens, .rows = std::span(input_).first(tokens * matrix_.columns())});
  return watch.seconds() / static_cast<double>(copies_);
}

CpuCeilings::CpuCeilings(const cpu::Options& options, int64_t bytes)
    : options_(options), memory_(round_up(bytes, int64_t{64} * options.threads)) {
  std::memset(memory_.data(), 1, memory_.size());
}

double CpuCeilings::operations_per_second(cpu::Method method) const {
  const cpu::Kernels kernels = cpu::kernels_for(options_.isa);
  std::atomic<int64_t> products = 0;
  const Stopwatch watch;
  parallel_for(options_.threads, int64_t{16} * options_.threads, [&](int64_t /*item*/) {
    products += method == cpu::Method::kFloat ? spin_floats(kernels, 200)
                                              : kernels.spin_multipliers(200000);
  });
  return 2 * static_cast<double>(products) / watch.seconds();
}

double CpuCeilings::bytes_per_second() const {
  const auto read = cpu::kernels_for(options_.isa).read_memory;
  const int64_t share = memory_.size() / options_.threads;
  const Stopwatch watch;
  parallel_for(options_.threads, options_.threads,
               [&](int64_t i) { read(memory_.data() + i * share, share); });
  return static_cast<double>(memory_.size()) / watch.seconds();
}

}  // namespace tileq
