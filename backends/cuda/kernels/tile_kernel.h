// The matmul with mma, for any product and up to kTokens tokens at a time.
//
// A block works on a patch of the output. In each step, a warp unpacks one tile column of its row
// panel into registers and sweeps it over all the patch's tokens, while later steps' bytes arrive
// in shared memory. With many tokens all warps take different row panels, so that they share
// activations. With few they also split the columns, as Marlin's do, so that a matrix yields enough
// patches.
#pragma once

#include "backends/cuda/kernels/output.h"
#include "backends/cuda/kernels/products.h"

namespace tileq::cuda::TILEQ_TARGET {

template <class Product, int kTokens>
class Patch {
  static constexpr Method kMethod = Product::kMethod;
  static constexpr int kRecordBytes = record_bytes(kMethod);
  static constexpr int kStride = token_stride(kTokens);
  static constexpr int kSweep = std::min(kStride, Product::kSweep);
  static_assert(kRecordBytes % 32 == 16 && kTokens % kStride == 0);

 public:
  TILEQ_DEVICE Patch(const MatmulArguments& a, const PatchWork& work)
      : a_(a),
        row_panel_(uniform(warp_index()) % a.split.row_warps),
        depth_(uniform(warp_index()) / a.split.row_warps),
        first_row_(a.split.first_row(work.index) + row_panel_ * kRowPanelHeight),
        first_in_stack_(uniform(work.segment.first_row) + first_row_),
        first_token_(uniform(work.segment.first_token)),
        tokens_(uniform(work.segment.tokens)) {}

  TILEQ_DEVICE void run(const PatchWork& work) {
    accumulate(work.first_step, work.end_step);
    if (a_.split.depth_warps > 1) gather_depths();
    if (depth_ == 0) sums_.finish(a_, PatchWork(a_, work.start), row_panel_, 0);
  }

 private:
  TILEQ_DEVICE void accumulate(int first_step, int end_step) {
    const int stages = a_.split.stages;
    int filling = 0;
    int reading = 0;
    TILEQ_ROLLED
    for (int step = first_step - (stages - 1); step < end_step; ++step) {
      if (step >= first_step) {
        if (stages == 2) wait_copies<0>();
        if (stages == 3) wait_copies<1>();
        if (stages == 4) wait_copies<2>();
        // This step's bytes are here, and every warp has left the stage that is filled next.
        sync_block();
      }
      if (step + stages - 1 < end_step) fetch(column(step + stages - 1), stage(filling));
      commit_copies();
      filling = filling + 1 == stages ? 0 : filling + 1;
      if (step < first_step) continue;
      if (column(step) < a_.matrix.tile_columns && has_rows()) {
        multiply(column(step), stage(reading));
      }
      reading = reading + 1 == stages ? 0 : reading + 1;
    }
    sync_block();  // The stages are free again.
  }

  TILEQ_DEVICE int row_panel_bytes() const { return a_.matrix.row_panel_bytes(); }
  TILEQ_DEVICE uint8_t* stages_start() const { return shared_memory() + a_.matrix.book_bytes; }
  TILEQ_DEVICE bool has_rows() const { return first_row_ < a_.matrix.rows; }
  TILEQ_DEVICE int column(int step) const { return step * a_.split.depth_warps + depth_; }
  TILEQ_DEVICE int64_t records_at(int column) const {
    return (int64_t{column} * a_.tokens + first_token_) * kRecordBytes;
  }
  // The part of a stage for this warp's tile column: all the row panels, and then the records.
  TILEQ_DEVICE uint8_t* stage(int index) const {
    return stages_start() + (index * a_.split.depth_warps + depth_) *
                                a_.split.column_bytes(row_panel_bytes(), kMethod);
  }

  TILEQ_DEVICE void fetch(int column, uint8_t* to) const {
    constexpr int kWarpBytes = 16 * kWarpLanes;
    if (column >= a_.matrix.tile_columns) return;
    const int own = 16 * lane_index();
    if (has_rows()) {
      const uint8_t* row_panel = a_.matrix.row_panel(first_in_stack_, column);
      TILEQ_ROLLED
      for (int at = own; at < row_panel_bytes(); at += kWarpBytes) {
        copy_async(to + row_panel_ * row_panel_bytes() + at, row_panel + at);
      }
    }
    const uint8_t* records = a_.records + records_at(column);
    TILEQ_ROLLED
    for (int at = row_panel_ * kWarpBytes + own; at < tokens_ * kRecordBytes;
         at += a_.split.row_warps * kWarpBytes) {
      copy_async(to + a_.split.row_warps * row_panel_bytes() + at, records + at);
    }
  }

  // Tokens past the last multiply whatever the stage holds. Their sums are never written.
  TILEQ_DEVICE void multiply(int column, const uint8_t* from) {
    const uint8_t* records = from + a_.split.row_warps * row_panel_bytes();
    const uint8_t* row_panel = from + row_panel_ * row_panel_bytes();
    uint32_t marked = kMethod == Method::kFloat ? 0 : marked_eights(records, 0);
    if constexpr (kMethod == Method::kFolded) {
      if (ballot(marked != 0) != 0 && ballot(marked_eights(records, 1) != 0) != 0) {
        SliceProduct exact;
        unpack(row_panel, exact);
        add_outliers(exact, column, marked);
        marked = 0;
      }
    }
    Product product;
    unpack(row_panel, product);
    if constexpr (kMethod != Method::kFloat) {
      if (ballot(marked != 0) != 0) add_outliers(product, column, marked);
    }
    TILEQ_UNROLLED
    for (int first = 0; first < kTokens; first += kSweep) {
      if (first > 0 && first >= tokens_) break;
      TILEQ_UNROLLED for (int token = first; token < first + kSweep; token += 8) {
        product.template add<true>(records + token * kRecordBytes, sums_.at[token / 8]);
      }
    }
  }

  template <class AnyProduct>
  TILEQ_DEVICE void unpack(const uint8_t* row_panel, AnyProduct& product) const {
    visit_tile_layout<AnyProduct>(a_.matrix.branch, [&](auto layout) TILEQ_INLINED {
      TILEQ_UNROLLED
      for (int index = 0; index < kRowPanelTiles; ++index) {
        product.unpack(Tile<decltype(layout)>(a_.matrix, row_panel + index * a_.matrix.tile_bytes),
                       index);
      }
    });
  }

  // A bit for each eight tokens, set if the scale of that slice is negative for one of them. Each
  // lane knows only of its own tokens.
  TILEQ_DEVICE uint32_t marked_eights(const uint8_t* records, int slice) const {
    uint32_t marked = 0;
    TILEQ_UNROLLED
    for (int first = 0; first < kTokens; first += kWarpLanes) {
      const int token = first + lane_index();
      const uint32_t scale = load<uint32_t>(records + std::min(token, tokens_ - 1) * kRecordBytes +
                                            record_values_bytes(kMethod) + 4 * slice);
      marked |= scale >> 31 << (token / 8);
    }
    return marked;
  }

  // They are rare, so they come straight from global memory, through one copy of the code.
  template <class AnyProduct>
  TILEQ_DEVICE void add_outliers(const AnyProduct& product, int column, uint32_t marked) {
    TILEQ_ROLLED
    for (int eight = 0; 8 * eight < tokens_; ++eight) {
      if (ballot((marked >> eight & 1) != 0) == 0) continue;
      RowPanelSums extra = {};
      product.template add<false>(a_.outliers + records_at(column) + 8 * eight * kRecordBytes,
                                  extra);
      TILEQ_UNROLLED
      for (int i = 0; i < kSums; ++i) sum(i) += i / 8 == eight ? extra[i / 4 % 2][i % 4] : 0;
    }
  }

  // Warps that split the columns hand their sums to the first, in order.
  TILEQ_DEVICE void gather_depths() {
    const int sums = a_.split.patch_tokens;
    const auto place = [&](int depth, int i) {
      return stages_start() +
             4 * ((((depth - 1) * a_.split.row_warps + row_panel_) * sums + i) * kWarpLanes +
                  lane_index());
    };
    if (depth_ != 0) {
      TILEQ_UNROLLED
      for (int i = 0; i < kSums; ++i) {
        if (i / kStride * kStride < sums) store(place(depth_, i), sum(i));
      }
    }
    sync_block();
    TILEQ_ROLLED
    for (int depth = 1; depth_ == 0 && depth < a_.split.depth_warps; ++depth) {
      TILEQ_UNROLLED
      for (int i = 0; i < kSums; ++i) {
        if (i / kStride * kStride < sums) sum(i) += load<float>(place(depth, i));
      }
    }
    sync_block();  // Before the next patch is fetched over them.
  }

  static constexpr int kSums = kTokens * kRowPanelHeight / kWarpLanes;
  TILEQ_DEVICE float& sum(int i) { return sums_.at[i / 8][i / 4 % 2][i % 4]; }

  const MatmulArguments& a_;
  int row_panel_;
  int depth_;
  int first_row_;
  int first_in_stack_;
  int first_token_;
  int tokens_;
  WarpSums<kTokens / 8, kRowPanelTiles> sums_;
};

template <class Product, int kTokens>
struct TileKernel {
  using Arguments = MatmulArguments;
  static constexpr const char* kName = Product::kName;
  static constexpr int kThreads = kTileKernelWarps * kWarpLanes;
  static constexpr int kBlocks = 1;
  static constexpr bool kFetchesEarly = true;

  static TILEQ_DEVICE void run(const Arguments& a) {
    prefetch_first_steps(a);
    fetch_book(a.matrix);
    await_earlier_launch();
    for_each_patch(a, [&](const PatchWork& work)
                          TILEQ_INLINED { Patch<Product, kTokens>(a, work).run(work); });
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
