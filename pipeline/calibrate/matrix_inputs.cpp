#include "pipeline/calibrate/matrix_inputs.h"

#include <cmath>
#include <utility>

#include "base/parallel.h"
#include "pipeline/evaluate/statistics.h"

namespace tileq {
namespace {

// An expert meets few rows in a chunk, and each addition passes over its whole covariance.
constexpr int64_t kLeastRowsAtOnce = 256;

// A few tokens, such as the first, can have inputs thousands of times the others'. Their residual
// is as much larger, and norms then shrink their errors, so they must not outweigh all the rest.
void limit_rows(std::span<float> rows, size_t width) {
  constexpr float kLongestRow = 64;  // In medians of the squared length.
  std::vector<float> squares(rows.size() / width);
  for (size_t i = 0; i < squares.size(); ++i) {
    const float* row = &rows[i * width];
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t j = 0; j < width; ++j) sum += row[j] * row[j];
    squares[i] = sum;
  }
  const float most = kLongestRow * positive_median(squares);
  for (size_t i = 0; i < squares.size() && most > 0; ++i) {
    if (!(squares[i] > most && std::isfinite(squares[i]))) continue;
    const float factor = std::sqrt(most / squares[i]);
    for (float& value : rows.subspan(i * width, width)) value *= factor;
  }
}

}  // namespace

int64_t MatrixInputs::bytes(int64_t covariances, int64_t context) const {
  const bool is_stack = matrices[0]->matrices() > 1;
  // A chunk's rows are also packed for the kernels.
  const int64_t rows =
      2 * context * rows_per_token + (is_stack ? covariances * kLeastRowsAtOnce : 0);
  return (covariances * width() + rows) * width() * int64_t{sizeof(float)};
}

void MatrixInputs::open(int64_t first, int64_t count, int64_t context, const Backend& backend) {
  first_ = first;
  rows_.reserve(context * rows_per_token * width());
  row_matrices_.reserve(context * rows_per_token);
  for (int64_t i = 0; i < count; ++i) sums_.emplace_back(width(), backend);
  if (matrices[0]->matrices() > 1) waiting_.resize(count);
}

void MatrixInputs::see(int64_t matrix, std::span<const float> row) {
  if (sums_.empty()) return;
  rows_.insert(rows_.end(), row.begin(), row.end());
  row_matrices_.push_back(matrix - first_);
}

void MatrixInputs::end_chunk(int threads) {
  if (waiting_.empty()) {
    limit_rows(rows_, width());
    for (float& value : std::span(rows_).first(width())) value *= first_row_factor;
    sums_[0].add(rows_, threads);
  } else {
    for (size_t i = 0; i < row_matrices_.size(); ++i) {
      std::vector<float>& own = waiting_[row_matrices_[i]];
      own.reserve(kLeastRowsAtOnce * width());
      own.insert(own.end(), &rows_[i * width()], &rows_[i * width()] + width());
    }
    add_waiting(kLeastRowsAtOnce - 32, threads);
  }
  rows_.clear();
  row_matrices_.clear();
}

void MatrixInputs::add_waiting(size_t least_rows, int threads) {
  std::vector<size_t> ready;
  for (size_t i = 0; i < waiting_.size(); ++i) {
    if (waiting_[i].size() >= least_rows * width()) ready.push_back(i);
  }
  // The threads share either the covariances or each one's panels.
  const bool has_many = std::ssize(ready) >= 4 * threads;
  parallel_for(has_many ? threads : 1, std::ssize(ready), [&](int64_t turn) {
    std::vector<float> rows = std::exchange(waiting_[ready[turn]], {});
    limit_rows(rows, width());
    sums_[ready[turn]].add(rows, has_many ? 1 : threads);
  });
}

std::vector<MatrixInputs::Sums> MatrixInputs::close(int threads) {
  add_waiting(1, threads);
  std::vector<Sums> all;
  all.reserve(sums_.size());
  for (Covariance& sums : sums_) all.push_back({first_ + std::ssize(all), std::move(sums)});
  sums_.clear();
  waiting_.clear();
  rows_.shrink_to_fit();
  return all;
}

}  // namespace tileq
