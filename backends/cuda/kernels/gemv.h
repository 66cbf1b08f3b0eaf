// Everything from a norm to a gate, a residual sum or a route, for one or two tokens, with dp4a.
//
// A block takes the upper or the lower tiles of some row panels. Those lie at even distances, so
// each warp reads one range of them straight from global memory, with a lane for each slice of two
// rows. There is about one block for each multiprocessor, since each rounds the activations itself.
#pragma once

#include "backends/cuda/kernels/codewords.h"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/output.h"
#include "backends/cuda/kernels/records.h"

namespace tileq::cuda::TILEQ_TARGET {

using GemvSums = float[kGemvTokens][2];

// A tile in registers.
template <class L>
class GemvCodes {
 public:
  TILEQ_DEVICE GemvCodes(const MatrixView& matrix, const uint8_t* tile)
      : scales_(tile, lane_column()) {
    if constexpr (L::layout().has_codewords()) {
      Codewords<L, 0>::unpack(tile, scales_, quads_);
    } else {
      Unpacker<L>(matrix).signed_slices(tile, scales_, quads_);
    }
  }

  // The second token's record lies so far on, unless that is 0.
  TILEQ_DEVICE void add(const uint8_t* record, int second_token, GemvSums& sums) const {
    TILEQ_UNROLLED
    for (int token = 0; token < kGemvTokens; ++token, record += second_token) {
      if (token > 0 && second_token == 0) break;
      if (add_one(record, sums[token]))
        add_one(record + record_bytes(Method::kDirect), sums[token]);
    }
  }

 private:
  static constexpr int kGroups = L::layout().slice_groups();

  // Returns whether the record has outliers.
  TILEQ_DEVICE bool add_one(const uint8_t* record, float (&sums)[2]) const {
    const uint8_t* own = record + lane_column() * kSliceColumns;
    const Words<4> x[2] = {load<Words<4>>(own), load<Words<4>>(own + 16)};
    const auto x_scale = load<float>(record + kTileColumns + 4 * lane_column());
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      float slice_sum = 0;
      TILEQ_UNROLLED
      for (int group = 0; group < kGroups; ++group) {
        int product = 0;
        int total = 0;
        TILEQ_UNROLLED
        for (int q = group * 8 / kGroups; q < (group + 1) * 8 / kGroups; ++q) {
          product = dot4(quads_[h][q], x[q / 4].at[q % 4], product);
          if (L::layout().has_minimums) total = dot4(kEachByte, x[q / 4].at[q % 4], total);
        }
        // A zero point can cancel nearly all of the product, so it comes off in integers.
        if (L::layout().has_zeros) product += static_cast<int>(scales_.shifted[h][group]) * total;
        slice_sum = fmaf(static_cast<float>(product), scales_.scale[h][group], slice_sum);
        if (L::layout().has_minimums && !L::layout().has_zeros) {
          slice_sum = fmaf(static_cast<float>(-total), scales_.minimum[h][group], slice_sum);
        }
      }
      sums[h] = fmaf(slice_sum, x_scale, sums[h]);
    }
    return x_scale < 0;
  }

  SliceScales<L> scales_;
  uint32_t quads_[2][8];
};

// A tile of floats does not fit there, so it is read in pieces. Memory leaves time enough to
// multiply two tokens even if they are the same one.
template <class L>
class GemvFloats {
 public:
  TILEQ_DEVICE GemvFloats(const MatrixView& /*matrix*/, const uint8_t* tile) : tile_(tile) {}

  TILEQ_DEVICE void add(const uint8_t* record, int second_token, GemvSums& sums) const {
    constexpr Layout kLayout = L::layout();
    constexpr int kAtOnce = 16 / kLayout.element_bytes();
    TILEQ_UNROLLED_BY_FOUR
    for (int first = 0; first < kSliceColumns; first += kAtOnce) {
      TILEQ_UNROLLED
      for (int h = 0; h < 2; ++h) {
        const auto words = load<Words<4>>(
            tile_ + kLayout.element_at(lane_row() + 8 * h, lane_column() * kSliceColumns) +
            first / kAtOnce * kLayout.element_at(0, kAtOnce));
        TILEQ_UNROLLED
        for (int n = 0; n < kGemvTokens * kAtOnce / 4; ++n) {
          const int token = n % kGemvTokens;
          const int quad = n / kGemvTokens;
          const auto x = load<Words<4>>(record + token * second_token +
                                        float_quad_at(lane_column(), first / 4 + quad));
          TILEQ_UNROLLED
          for (int i = 0; i < 4; ++i)
            sums[token][h] = fmaf(element(words, 4 * quad + i), as_float(x.at[i]), sums[token][h]);
        }
      }
    }
  }

 private:
  static TILEQ_DEVICE float element(const Words<4>& words, int i) {
    if constexpr (L::layout().element == Element::kFloat32) return as_float(words.at[i]);
    const uint32_t pair = words.at[i / 2];
    if constexpr (L::layout().element == Element::kFloat16)
      return half_to_float(pair >> (i % 2 * 16));
    return as_float(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
  }

  const uint8_t* tile_;
};

// One warp's range of a block's tiles, in which each tile column counts as one.
struct GemvRange {
  // So many tiles on, for each warp, keep memory busy on an H100 even at 2 bits.
  static constexpr int kAhead = 5;

  const uint8_t* tile;
  int left;
  int column;
  int columns;
  int second_token;  // How far on its records are, or 0.
  int records;       // These two are places in shared memory.
  int sums;

  static TILEQ_DEVICE void prefetch_tile(const uint8_t* tile, int bytes) {
    for (int first = 0; first < bytes; first += 64 * kWarpLanes) {
      if (first + 64 * lane_index() < bytes) prefetch(tile + first + 64 * lane_index());
    }
  }

  template <class L>
  TILEQ_DEVICE void multiply(const MatrixView& in_memory) {
    const MatrixView matrix = in_memory;  // Or its table would be loaded for every tile.
    constexpr Layout kLayout = L::layout();
    constexpr int kColumnBytes = GemvShared{0, 0, 0, kLayout.is_coded()}.column_bytes();
    TILEQ_ROLLED
    for (; left > 0; column = 0, sums += GemvShared::kSumsBytes) {
      const int left_after = std::max(0, left - (columns - column));
      const uint8_t* record = shared_memory() + records + column * kColumnBytes;
      GemvSums own = {};
      TILEQ_ROLLED
      for (; left > left_after; --left, tile += kLayout.row_panel_bytes(), record += kColumnBytes) {
        if (left > kAhead)
          prefetch_tile(tile + kAhead * kLayout.row_panel_bytes(), kLayout.tile_bytes());
        const std::conditional_t<kLayout.is_coded(), GemvCodes<L>, GemvFloats<L>> weights(matrix,
                                                                                          tile);
        weights.add(record, second_token, own);
      }
      TILEQ_UNROLLED
      for (int i = 0; i < 2 * kGemvTokens; ++i) {
        const float sum = sum_of_lanes(own[i / 2][i % 2], kTileSlices);
        if (lane_column() == 0) store(shared_memory() + sums + 4 * (8 * i + lane_row()), sum);
      }
    }
  }
};

// Inlined, this would have the rest of the kernel hold values for it, and run out of registers.
TILEQ_APART void multiply_range(GemvRange range, const MatrixView& matrix, int branch) {
  visit_layout<EveryLayout, 0, kLayoutCount>(
      branch, [&](auto layout) TILEQ_INLINED { range.multiply<decltype(layout)>(matrix); });
}

class GemvBlock {
 public:
  TILEQ_DEVICE explicit GemvBlock(const GemvArguments& a) : a_(a), part_(a.parts[part_index(a)]) {}

  TILEQ_DEVICE void run() const {
    if (!is_routed()) prefetch_start(0);
    request_book(part_.matrix);
    await_earlier_launch();
    if (is_routed()) prefetch_start(expert());
    TILEQ_ROLLED
    for (int token = 0; token < tokens(); ++token) prepare(token);
    wait_copies<0>();
    sync_block();
    multiply();
    sync_block();
    write();
    if (a_.counter != nullptr) route_if_last();
  }

 private:
  static TILEQ_DEVICE int part_index(const GemvArguments& a) {
    int index = 0;
    TILEQ_UNROLLED
    for (int i = 1; i < kGemvParts; ++i) index += block_x() >= a.parts[i].first_block ? 1 : 0;
    return index;
  }

  TILEQ_DEVICE bool is_routed() const { return a_.x.routes != nullptr; }
  TILEQ_DEVICE int expert() const {
    return is_routed() ? static_cast<int>(load<float>(a_.x.expert_of(block_y()))) : 0;
  }
  // For a stack, a block has one pair.
  TILEQ_DEVICE int first_token() const { return block_y() * (is_routed() ? 1 : kGemvTokens); }
  TILEQ_DEVICE int tokens() const {
    return is_routed() ? 1 : std::min(a_.tokens - first_token(), +kGemvTokens);
  }
  TILEQ_DEVICE int columns() const { return part_.matrix.tile_columns; }
  TILEQ_DEVICE int first_row() const {
    const int block = block_x() - part_.first_block;
    return block / 2 * a_.tiles * kRowPanelHeight + block % 2 * kTileRows;
  }
  TILEQ_DEVICE int tiles() const {
    const int rows = std::max(0, part_.matrix.rows - first_row());
    return std::min(a_.tiles, (rows + kRowPanelHeight - 1) / kRowPanelHeight);
  }
  // These count every tile column of those tiles. There are at least as many as warps.
  TILEQ_DEVICE int start_of(int warp) const { return warp * a_.tiles * columns() / block_warps(); }
  TILEQ_DEVICE int owner_of(int index) const {
    return ((index + 1) * block_warps() - 1) / (a_.tiles * columns());
  }
  TILEQ_DEVICE int warp_end() const {
    return std::min(start_of(warp_index() + 1), tiles() * columns());
  }
  TILEQ_DEVICE const uint8_t* tile_at(int expert, int index) const {
    const MatrixView& matrix = part_.matrix;
    return matrix.row_panel(expert * matrix.padded_rows() + first_row(), index) +
           first_row() / kTileRows % 2 * matrix.tile_bytes;
  }
  TILEQ_DEVICE GemvShared shared() const {
    return {part_.matrix.book_bytes, a_.tiles, columns(), part_.matrix.energies != nullptr};
  }

  TILEQ_DEVICE void prefetch_start(int expert) const {
    const int first = start_of(warp_index());
    TILEQ_ROLLED
    for (int index = first; index < std::min(warp_end(), first + GemvRange::kAhead); ++index)
      GemvRange::prefetch_tile(tile_at(expert, index), part_.matrix.tile_bytes);
  }

  TILEQ_DEVICE void prepare(int token) const {
    const MatrixView& matrix = part_.matrix;
    const int64_t energies = int64_t{uniform(expert())} * matrix.columns;
    for_each_record(
        a_.x.norm, a_.x.vector_of(first_token() + token, matrix.columns), matrix.columns,
        shared_memory() + shared().norm_at(token), [&](Quads& x) TILEQ_INLINED {
          uint8_t* record = shared_memory() + shared().record_at(token, x.column);
          if (shared().is_coded) {
            return round_to_records(x, matrix.energies + energies, false, record,
                                    record + record_bytes(Method::kDirect));
          }
          TILEQ_UNROLLED
          for (int slice = 0; slice < kTileSlices; ++slice) {
            const float* quad = x.at[slice];
            if (!x.exists()) break;
            store(
                record + float_quad_at(slice, own_quad()),
                Words<4>{{as_bits(quad[0]), as_bits(quad[1]), as_bits(quad[2]), as_bits(quad[3])}});
          }
        });
  }

  TILEQ_DEVICE void multiply() const {
    const int first = uniform(start_of(warp_index()));
    const GemvRange range{tile_at(uniform(expert()), first),
                          uniform(warp_end()) - first,
                          first % columns(),
                          columns(),
                          tokens() > 1 ? columns() * shared().column_bytes() : 0,
                          shared().record_at(0, 0),
                          uniform(shared().sums_at(first / columns(), warp_index()))};
    multiply_range(range, part_.matrix, part_.matrix.branch);
  }

  // A warp takes a tile, with a lane for each token and row.
  TILEQ_DEVICE void write() const {
    const Output& output = part_.output;
    const int token = lane_index() / kTileRows;
    const int within = lane_index() % kTileRows;
    TILEQ_ROLLED
    for (int tile = warp_index(); tile < tiles(); tile += block_warps()) {
      const int row = first_row() + tile * kRowPanelHeight;
      const RowFinish finish(part_.matrix, output,
                             expert() * part_.matrix.padded_rows() + row + within);
      float sum = 0;
      const int last = owner_of((tile + 1) * columns() - 1);
      for (int warp = owner_of(tile * columns()); warp <= last; ++warp)
        sum += load<float>(shared_memory() + shared().sums_at(tile, warp) + 4 * lane_index());
      float value = finish(sum);
      int column = row + within;
      if (output.gate.exists()) {
        value = gated(output.gate, value, as_float(shuffle_xor(as_bits(value), 8)));
        column = within < 8 ? row / 2 + within : output.width;
      }
      if (token >= tokens() || column >= output.width) continue;
      const int64_t index = first_token() + token;
      if (a_.blend.x != nullptr) value += Blend::value(a_.blend, index, column);
      store(output.out + index * output.stride + column,
            with_addends(output.addends, index * output.width + column, value));
    }
  }

  TILEQ_DEVICE void route_if_last() const {
    sync_block();
    if (warp_index() != 0 || !is_last_to_arrive(a_.counter, a_.blocks)) return;
    TILEQ_ROLLED
    for (int token = 0; token < a_.tokens; ++token) {
      Route::route(a_.route, token);
      sync_warp();
    }
  }

  const GemvArguments& a_;
  const GemvArguments::Part& part_;
};

struct Gemv {
  using Arguments = GemvArguments;
  static constexpr const char* kName = "gemv";
  static constexpr int kThreads = kGemvWarps * kWarpLanes;
  static constexpr int kBlocks = 2;  // So that the next launch has room beside this one.
  static constexpr bool kFetchesEarly = true;

  static TILEQ_DEVICE void run(const Arguments& a) { GemvBlock(a).run(); }
};

}  // namespace tileq::cuda::TILEQ_TARGET
