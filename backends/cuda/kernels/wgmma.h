// The matmul of sm_90, for any layout and up to 256 tokens at a time.
//
// One warp fetches, with bulk copies. Eight others each unpack one tile of a step into registers,
// and multiply 64 tokens at a time by it. They wait only for the stages, never for each other, so
// one warpgroup unpacks or rescales while the other has the tensor cores.
//
// A step is in int8 if the weights fold and none of its tokens has outliers, and otherwise in fp16.
#pragma once

#include "backends/cuda/kernels/operands.h"
#include "backends/cuda/kernels/output.h"
#include "backends/cuda/kernels/warpgroup.h"

namespace tileq::cuda::TILEQ_TARGET {

// One side's place in the ring of stages.
class StageRing {
 public:
  TILEQ_DEVICE explicit StageRing(const MatmulArguments& a) : a_(a) {}

  static TILEQ_DEVICE WgmmaShared shared(const MatmulArguments& a) {
    return {a.matrix.book_bytes, a.matrix.tile_bytes};
  }
  TILEQ_DEVICE uint8_t* stage() const { return shared_memory() + shared(a_).stage_at(turn_ / 2); }
  TILEQ_DEVICE uint8_t* filled() const { return shared_memory() + shared(a_).filled_at(turn_ / 2); }
  TILEQ_DEVICE uint8_t* emptied() const {
    return shared_memory() + shared(a_).emptied_at(turn_ / 2);
  }

  TILEQ_DEVICE void wait_until_filled() const { wait_for_phase(filled(), turn_ % 2, a_.gives_up); }
  // The first time round, it is so at once.
  TILEQ_DEVICE void wait_until_emptied() const {
    wait_for_phase(emptied(), 1 - turn_ % 2, a_.gives_up);
  }
  TILEQ_DEVICE void advance() {
    turn_ = static_cast<int>(turn_ / 2) + 1 < a_.split.stages ? turn_ + 2 : 1 - turn_ % 2;
  }

 private:
  const MatmulArguments& a_;
  unsigned turn_ = 0;  // Twice the stage, plus the parity of the round.
};

// The swizzle repeats every eight tokens, so a patch starts at a multiple of eight.
TILEQ_DEVICE int lead_of(const Segment& segment) { return segment.first_token % 8; }

inline constexpr int kHalfStageTokens = kWgmmaMostTokens / 2;
inline constexpr int kSecondPlaneAt = kHalfStageTokens * SwizzledRecords::kRowBytes;

class WgmmaFetcher {
 public:
  TILEQ_DEVICE explicit WgmmaFetcher(const MatmulArguments& a) : a_(a), ring_(a) {}

  TILEQ_DEVICE void run(const PatchWork& work) {
    const int first = work.segment.first_token - lead_of(work.segment);
    const int tokens = (lead_of(work.segment) + work.segment.tokens + 7) / 8 * 8;
    TILEQ_ROLLED
    for (int column = work.first_step; column < work.end_step; ++column) {
      const bool as_halves = !a_.folds || has_outliers(work.segment, column);
      const int most = as_halves ? kHalfStageTokens : kWgmmaMostTokens;
      TILEQ_ROLLED
      for (int done = 0; done < tokens; done += most) {
        ring_.wait_until_emptied();
        if (lane_index() == 0) {
          fill(work, column, as_halves, first + done, std::min(most, tokens - done), done == 0);
        }
        ring_.advance();
      }
    }
  }

 private:
  TILEQ_DEVICE bool has_outliers(const Segment& segment, int column) const {
    const uint8_t* scales = a_.swizzled.scale(false, column, segment.first_token);
    uint32_t signs = 0;
    TILEQ_UNROLLED
    for (int first = 0; first < kWgmmaMostTokens; first += kWarpLanes)
      signs |= load<uint32_t>(scales + 4 * std::min(first + lane_index(), segment.tokens - 1));
    return ballot(signs >> 31 != 0) != 0;
  }

  TILEQ_DEVICE void fill(const PatchWork& work, int column, bool as_halves, int first, int tokens,
                         bool with_weights) const {
    const MatrixView& matrix = a_.matrix;
    const int first_row = a_.split.first_row(work.index);
    const int panels = with_weights ? std::min((matrix.padded_rows() - first_row) / kRowPanelHeight,
                                               +kWgmmaRowPanels)
                                    : 0;
    const int plane_bytes = tokens * SwizzledRecords::kRowBytes;
    uint8_t* stage = ring_.stage();
    uint8_t* barrier = ring_.filled();
    store(stage + WgmmaShared::kKindAt, as_halves ? 1 : 0);
    arrive_expecting(barrier, (as_halves ? 2 : 1) * plane_bytes + 4 * tokens +
                                  panels * matrix.row_panel_bytes());
    TILEQ_ROLLED
    for (int panel = 0; panel < panels; ++panel) {
      copy_bulk(
          stage + WgmmaShared::kWeightsAt + panel * matrix.row_panel_bytes(),
          matrix.row_panel(work.segment.first_row + first_row + panel * kRowPanelHeight, column),
          matrix.row_panel_bytes(), barrier);
    }
    copy_bulk(stage, a_.swizzled.row(as_halves ? 1 : 0, column, first), plane_bytes, barrier);
    if (as_halves)
      copy_bulk(stage + kSecondPlaneAt, a_.swizzled.row(2, column, first), plane_bytes, barrier);
    copy_bulk(stage + WgmmaShared::kScalesAt, a_.swizzled.scale(as_halves, column, first),
              4 * tokens, barrier);
  }

  const MatmulArguments& a_;
  StageRing ring_;
};

// A chunk is the tokens of one instruction. Those past the last multiply whatever the stage holds,
// as do rows past the last, and their sums are never written.
class WgmmaPatch {
  static constexpr int kChunks = kWgmmaMostTokens / kWgmmaTokens;
  static constexpr int kChunkBytes = kWgmmaTokens * SwizzledRecords::kRowBytes;

 public:
  TILEQ_DEVICE WgmmaPatch(const MatmulArguments& a, StageRing& ring) : a_(a), ring_(ring) {}

  TILEQ_DEVICE void run(const PatchWork& work) {
    const int chunks =
        uniform((lead_of(work.segment) + work.segment.tokens - 1) / kWgmmaTokens + 1);
    TILEQ_ROLLED
    for (int left = work.end_step - work.first_step; left > 0; --left) {
      ring_.wait_until_filled();
      if (uniform(load<int>(ring_.stage() + WgmmaShared::kKindAt)) != 0) {
        step_in_halves(chunks);
      } else {
        step_in_bytes(chunks);
      }
      leave_stage();
    }
    const PatchWork again(a_, work.start);
    sums_.finish(a_, again, uniform(warp_index()), lead_of(again.segment));
  }

 private:
  template <class Operand>
  TILEQ_DEVICE void unpack(Operand& operand) const {
    const uint8_t* tile =
        ring_.stage() + WgmmaShared::kWeightsAt + warp_index() * a_.matrix.tile_bytes;
    visit_tile_layout<Operand>(a_.matrix.branch, [&](auto layout) TILEQ_INLINED {
      operand.unpack(Tile<decltype(layout)>(a_.matrix, tile));
    });
  }

  TILEQ_DEVICE void leave_stage() {
    sync_warp();
    if (lane_index() == 0) arrive(ring_.emptied());
    ring_.advance();
  }

  // `chunk` counts within the stage. Each instruction takes the next 32 bytes of its rows.
  template <class Operand, class Sum>
  TILEQ_DEVICE void start(Operand& operand, int chunk, Sum (&products)[32]) const {
    const uint64_t first = descriptor_of(uniform(shared_address(ring_.stage())));
    fence_products(operand.values);
    TILEQ_UNROLLED
    for (int k = 0; k < Operand::kSteps; ++k) {
      const int at = chunk * kChunkBytes + k / 4 * kSecondPlaneAt + k % 4 * 32;
      wgmma(operand.values[k], first + at / 16, products, k > 0);
    }
    commit_products();
  }

  static TILEQ_DEVICE float value_of(float product) { return product; }
  static TILEQ_DEVICE float value_of(uint32_t product) {
    return static_cast<float>(static_cast<int>(product));
  }

  template <class Operand, class Sum>
  TILEQ_DEVICE void add(const Operand& operand, int chunk, int in_stage,
                        const Sum (&products)[32]) {
    const uint8_t* scales = ring_.stage() + WgmmaShared::kScalesAt + 8 * lane_column();
    TILEQ_UNROLLED
    for (int eight = 0; eight < kWgmmaTokens / 8; ++eight) {
      const auto x_scale = load<Words<2>>(scales + 4 * (in_stage * kWgmmaTokens + 8 * eight));
      TILEQ_UNROLLED
      for (int i = 0; i < 4; ++i) {
        float& sum = sums_.at[chunk * kWgmmaTokens / 8 + eight][0][i];
        sum = fmaf(value_of(products[4 * eight + i]) * as_float(x_scale.at[i % 2]),
                   operand.scales[i / 2], sum);
      }
    }
  }

  // Rescaling a chunk takes as long as multiplying it, so the next is started first. The compiler
  // allows that only in code without branches.
  template <int kCount>
  TILEQ_DEVICE void sweep(ByteOperand& operand) {
    uint32_t products[2][32];
    start(operand, 0, products[0]);
    TILEQ_UNROLLED
    for (int chunk = 0; chunk + 1 < kCount; ++chunk) {
      start(operand, chunk + 1, products[(chunk + 1) % 2]);
      wait_products<1>(products[chunk % 2]);
      add(operand, chunk, chunk, products[chunk % 2]);
    }
    wait_products<0>(products[(kCount - 1) % 2]);
    add(operand, kCount - 1, kCount - 1, products[(kCount - 1) % 2]);
  }

  TILEQ_DEVICE void step_in_bytes(int chunks) {
    ByteOperand operand;
    unpack(operand);
    if (chunks == 4) return sweep<4>(operand);
    if (chunks == 3) return sweep<3>(operand);
    if (chunks == 2) return sweep<2>(operand);
    sweep<1>(operand);
  }

  // The larger operand leaves no registers for a second chunk, but the other warpgroup has twice as
  // long to fill the gap.
  TILEQ_DEVICE void step_in_halves(int chunks) {
    constexpr int kInStage = kHalfStageTokens / kWgmmaTokens;
    HalfOperand operand;
    unpack(operand);
    TILEQ_UNROLLED
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk > 0 && chunk >= chunks) break;
      if (chunk == kInStage) {
        leave_stage();
        ring_.wait_until_filled();
      }
      float products[32];
      start(operand, chunk % kInStage, products);
      wait_products<0>(products);
      add(operand, chunk, chunk % kInStage, products);
    }
  }

  const MatmulArguments& a_;
  StageRing& ring_;
  WarpSums<kWgmmaMostTokens / 8, 1> sums_;
};

struct WgmmaKernel {
  using Arguments = MatmulArguments;
  static constexpr const char* kName = "wgmma";
  static constexpr int kThreads = kWgmmaThreads;
  static constexpr int kBlocks = 1;
  static constexpr bool kFetchesEarly = true;

  static TILEQ_DEVICE void run(const Arguments& a) {
    prefetch_first_steps(a);
    fetch_book(a.matrix);
    if (thread_index() < a.split.stages) {
      init_barrier(shared_memory() + StageRing::shared(a).filled_at(thread_index()), 1);
      init_barrier(shared_memory() + StageRing::shared(a).emptied_at(thread_index()),
                   kTileKernelWarps);
      fence_for_async();
    }
    sync_block();
    await_earlier_launch();

    // Three warps share each quarter of the registers: 40 + 2 * 232 is 3 * 168.
    const int warp = uniform(warp_index());
    if (warp >= kTileKernelWarps) {
      give_up_registers<40>();
      WgmmaFetcher fetcher(a);
      if (warp == kTileKernelWarps)
        for_each_patch(a, [&](const PatchWork& work) TILEQ_INLINED { fetcher.run(work); });
    } else {
      take_registers<232>();
      StageRing ring(a);
      for_each_patch(a,
                     [&](const PatchWork& work) TILEQ_INLINED { WgmmaPatch(a, ring).run(work); });
    }
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
