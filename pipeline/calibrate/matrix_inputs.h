#pragma once

#include "ggml/tensor.h"
#include "pipeline/calibrate/covariance.h"

namespace tileq {

// The rows that some matrices multiply, summed into a covariance for each matrix in their stack.
class MatrixInputs {
 public:
  std::vector<const Tensor*> matrices;  // Those that are wanted.
  int64_t rows_per_token = 1;
  float first_row_factor = 1;  // In each chunk.

  int64_t width() const { return matrices[0]->columns(); }
  // Of so many covariances, with the rows that wait for them.
  int64_t bytes(int64_t covariances, int64_t context) const;

  // From here on it sums the rows of `count` matrices of the stack.
  void open(int64_t first, int64_t count, int64_t context, const Backend& backend);
  // For op::Watch. It allocates nothing, and does nothing unless it is open.
  void see(int64_t matrix, std::span<const float> row);
  void end_chunk(int threads);
  // In place of those two, for rows that are at hand, and need no limit.
  void add_as_they_are(std::span<const float> rows, int threads) { sums_[0].add(rows, threads); }

  struct Sums {
    int64_t matrix;
    Covariance covariance;
  };
  std::vector<Sums> close(int threads);

 private:
  void add_waiting(size_t least_rows, int threads);

  int64_t first_ = 0;
  std::vector<Covariance> sums_;
  std::vector<float> rows_;  // Of this chunk, with the matrix of each.
  std::vector<int64_t> row_matrices_;
  std::vector<std::vector<float>> waiting_;  // For each matrix of a stack.
};

}  // namespace tileq
