// Kernels that only benchmarks, self-checks and tests launch.
#pragma once

#include "backends/cuda/kernels/operands.h"

namespace tileq::cuda::TILEQ_TARGET {

// Block (x, y) takes 16 rows, and a tile column for each warp.
struct Dequantize {
  using Arguments = DequantizeArguments;
  static constexpr const char* kName = "dequantize";
  static constexpr int kThreads = kDequantizeWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    fetch_book(a.matrix);
    const int64_t first_row = int64_t{block_x()} * kTileRows;
    const int columns = a.matrix.tile_columns;
    const int column = block_y() * block_warps() + warp_index();
    if (column >= columns) return;
    const uint8_t* tile =
        a.matrix.tiles + Layout::tile_index(first_row, column, columns) * a.matrix.tile_bytes;
    HalfOperand halves;
    visit_tile_layout<HalfOperand>(a.matrix.branch, [&](auto layout) TILEQ_INLINED {
      halves.unpack(Tile<decltype(layout)>(a.matrix, tile));
    });
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      const int64_t row = first_row + lane_row() + 8 * h;
      if (row >= a.matrix.rows) return;
      float scale = halves.scales[h];
      if (a.matrix.row_scales != nullptr) scale *= load<float>(a.matrix.row_scales + row);
      uint16_t* to =
          a.out + (row * columns + column) * kTileColumns + lane_column() * kSliceColumns;
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) {
        Words<4> pairs;
        TILEQ_UNROLLED
        for (int j = 0; j < 4; ++j) {
          const uint32_t pair = halves.values[2 * i + j / 2].at[j % 2 * 2 + h];
          pairs.at[j] = pack_halves(half_to_float(pair) * scale, half_to_float(pair >> 16) * scale);
        }
        store(to + 8 * i, pairs);
      }
    }
  }
};

struct Relay {
  using Arguments = RelayArguments;
  static constexpr const char* kName = "relay";
  static constexpr int kThreads = kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    if (thread_index() != 0) return;
    auto value = load<uint32_t>(a.from);
    // Each round swaps the halves, and there is an even number of them.
    for (int round = 0; round < 2 * a.rounds; ++round) value = permute(value, 0, 0x1032);
    store(a.to, value + 1);
  }
};

struct Spin {
  using Arguments = SpinArguments;
  static constexpr const char* kName = "spin";
  static constexpr int kThreads = kTileKernelWarps * kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) {
    // Operands that toggle many bits draw the power that real ones do.
    const uint32_t noise = (thread_index() + 1) * 0x9E3779B9U & 0xBBFFBBFF;
    const Words<4> weights = {{noise, noise ^ 0x8123, noise ^ 0x81230000, noise ^ 0x03450345}};
    const Words<2> tokens = {{noise ^ 0x80008000, noise ^ 0x01110111}};
    uint32_t integers[kSpinProducts][4] = {};
    float floats[kSpinProducts][4] = {};
    for (int round = 0; a.halves && round < a.rounds; ++round) {
      TILEQ_UNROLLED
      for (auto& sums : floats) mma_halves(weights, tokens, sums);
    }
    for (int round = 0; !a.halves && round < a.rounds; ++round) {
      TILEQ_UNROLLED
      for (auto& sums : integers) mma_int8_k32(weights, tokens, sums);
    }
    uint32_t total = 0;
    TILEQ_UNROLLED
    for (int i = 0; i < kSpinProducts; ++i) total += integers[i][0] + as_bits(floats[i][0]);
    store(a.out + block_x() * kThreads + thread_index(), total);
  }
};

// Its operands arrive by copy_async, in 48 bytes of shared memory for each lane.
struct Probe {
  using Arguments = ProbeArguments;
  static constexpr const char* kName = "probe";
  static constexpr int kThreads = kWarpLanes;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE Words<4> apply(Primitive primitive, const uint8_t* own) {
    const auto a = load<Words<4>>(own);
    const auto b = load<Words<2>>(own + 16);
    auto c = load<Words<4>>(own + 32);
    float floats[4] = {as_float(c.at[0]), as_float(c.at[1]), as_float(c.at[2]), as_float(c.at[3])};
    switch (primitive) {
      case Primitive::kPermute:
        return {{permute(a.at[0], a.at[1], a.at[2])}};
      case Primitive::kDot4:
        return {{static_cast<uint32_t>(dot4(a.at[0], a.at[1], static_cast<int>(a.at[2])))}};
      case Primitive::kHalves:
        return {{add_halves(a.at[0], a.at[1]), fma_halves(a.at[0], a.at[1], a.at[2]),
                 pack_halves(floats[0], floats[1]), as_bits(half_to_float(a.at[3]))}};
      case Primitive::kShuffleAndBallot:
        return {{shuffle_xor(a.at[0], 1), shuffle_xor(a.at[0], 22), ballot(a.at[1] % 2 != 0),
                 static_cast<uint32_t>(uniform(block_x()))}};
      case Primitive::kMmaInt8K16:
        mma_int8_k16({{a.at[0], a.at[1]}}, b.at[0], c.at);
        return c;
      case Primitive::kMmaInt8K32:
        mma_int8_k32(a, b, c.at);
        return c;
      case Primitive::kMmaHalves:
        mma_halves(a, b, floats);
        break;
      case Primitive::kLoadMatrices:
        return load_matrices(own);
      case Primitive::kLoadMatricesTransposed:
        return load_matrices_transposed(own);
      case Primitive::kApproximations:
        floats[0] = reciprocal(floats[0]);
        floats[1] = power_of_two(floats[1]);
        sin_cos_pi(floats[2], floats[2], floats[3]);
    }
    return {{as_bits(floats[0]), as_bits(floats[1]), as_bits(floats[2]), as_bits(floats[3])}};
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    for (int i = 0; i < 3; ++i) {
      const int piece = i * kWarpLanes + lane_index();
      copy_async(shared_memory() + 16 * piece, a.in + 4 * (3 * kWarpLanes * block_x() + piece));
      commit_copies();
    }
    wait_copies<0>();
    sync_block();
    store(a.out + 4 * (kWarpLanes * block_x() + lane_index()),
          apply(a.primitive, shared_memory() + 48 * lane_index()));
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
