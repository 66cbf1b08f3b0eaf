// Adds X'X to fp32 sums, for calibration. It has no use for tensor cores: a Cholesky factor needs
// all the bits, and bringing X from the host takes as long as this does.
#pragma once

#include "backends/cuda/kernels/simt.h"

namespace tileq::cuda::TILEQ_TARGET {

// A thread has two quads of rows by two of columns, half a square apart.
struct AddToGram {
  using Arguments = GramArguments;
  static constexpr const char* kName = "gram";
  static constexpr int kThreads = kGramThreads;
  static constexpr int kBlocks = 2;

  static constexpr int kEach = 8;
  static constexpr int kAcross = kGramSide / kEach;

  static TILEQ_DEVICE int place(int side, int i) {
    const int own = side == 0 ? thread_index() / kAcross : thread_index() % kAcross;
    return i / 4 * (kGramSide / 2) + 4 * own + i % 4;
  }
  static TILEQ_DEVICE int first_column(int side) {
    return (side == 0 ? block_y() : block_x()) * kGramSide;
  }
  static TILEQ_DEVICE uint8_t* staged(int side, int row, int column) {
    return shared_memory() + 4 * ((side * kGramDepth + row) * kGramSide + column);
  }

  static TILEQ_DEVICE void fetch(const Arguments& a, int first) {
    const int side = thread_index() / kGramSide;
    const int column = first_column(side) + thread_index() % kGramSide;
    TILEQ_UNROLLED
    for (int row = 0; row < kGramDepth; ++row) {
      const bool exists = first + row < a.rows && column < a.width;
      store(staged(side, row, thread_index() % kGramSide),
            exists ? load<float>(a.x + int64_t{first + row} * a.width + column) : 0);
    }
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    if (block_x() > block_y()) return;
    float sums[kEach][kEach] = {};
    TILEQ_ROLLED
    for (int first = 0; first < a.rows; first += kGramDepth) {
      fetch(a, first);
      sync_block();
      TILEQ_UNROLLED_BY_FOUR
      for (int row = 0; row < kGramDepth; ++row) {
        Words<4> x[2][2];
        TILEQ_UNROLLED
        for (int i = 0; i < 4; ++i)
          x[i / 2][i % 2] = load<Words<4>>(staged(i / 2, row, place(i / 2, i % 2 * 4)));
        TILEQ_UNROLLED
        for (int n = 0; n < kEach * kEach; ++n) {
          const int i = n / kEach;
          const int j = n % kEach;
          sums[i][j] =
              fmaf(as_float(x[0][i / 4].at[i % 4]), as_float(x[1][j / 4].at[j % 4]), sums[i][j]);
        }
      }
      sync_block();
    }
    TILEQ_UNROLLED
    for (int n = 0; n < kEach * kEach; ++n) {
      const int64_t row = first_column(0) + place(0, n / kEach);
      const int column = first_column(1) + place(1, n % kEach);
      float* sum = a.sums + row * a.width + column;
      if (row < a.width && column <= row) store(sum, load<float>(sum) + sums[n / kEach][n % kEach]);
    }
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
