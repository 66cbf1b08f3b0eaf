// What happens to a matmul's sums once the main loop has made them.
#pragma once

#include "backends/cuda/kernels/vectors.h"

namespace tileq::cuda::TILEQ_TARGET {

// What turns a row's complete sums into products. A stack's rows are counted straight through.
struct RowFinish {
  float scale;
  float bias;

  TILEQ_DEVICE RowFinish(const MatrixView& matrix, const Output& output, int row)
      : scale(matrix.row_scales == nullptr ? 1 : load<float>(matrix.row_scales + row)),
        bias(output.bias == nullptr ? 0 : load<float>(output.bias + row)) {}
  TILEQ_DEVICE float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// Unlike fminf and fmaxf, these let a NaN through.
TILEQ_DEVICE float gated(const Gate& gate, float g, float up) {
  g = std::min(g, gate.limit);
  up = std::max(std::min(up, gate.limit), -gate.limit);
  return g * reciprocal(1 + power_of_two(g * fmaf(gate.cubic * g, g, gate.slope))) *
         (up + gate.offset);
}

// One block's share of one patch. It is worked out again where it is needed, from the step at which
// it starts, since the main loops have no registers for it.
struct PatchWork {
  int start;  // Among the steps of all patches.
  int index;
  int first_step;
  int end_step;
  Segment segment;

  TILEQ_DEVICE PatchWork(const MatmulArguments& a, int step) : start(uniform(step)) {
    const WorkSplit& split = a.split;
    index = start / split.patch_steps;
    first_step = start - index * split.patch_steps;
    end_step =
        std::min(split.patch_steps, first_step + split.first_step(uniform(block_x()) + 1) - start);
    const int first_token = split.first_token(index);
    segment = a.segments != nullptr
                  ? load<Segment>(a.segments + index % split.token_patches)
                  : Segment{0, first_token, std::min(split.patch_tokens, a.tokens - first_token)};
  }

  // Blocks of a stack have one patch each, which may have no tokens.
  TILEQ_DEVICE bool exists() const { return end_step > first_step && segment.tokens > 0; }
};

// Calls work(PatchWork) for each of the block's patches.
template <class Work>
TILEQ_DEVICE void for_each_patch(const MatmulArguments& a, const Work& work) {
  TILEQ_ROLLED
  for (PatchWork own(a, a.split.first_step(block_x())); own.exists();) {
    work(own);
    const PatchWork done(a, own.start);
    own = PatchWork(a, done.start + done.end_step - done.first_step);
  }
}

// Brings the block's first weights to the second-level cache, while the launch before it ends.
TILEQ_DEVICE void prefetch_first_steps(const MatmulArguments& a) {
  constexpr int kBytes = 48 << 10;
  if (a.segments != nullptr) return;
  const WorkSplit& split = a.split;
  const int step = split.first_step(block_x());
  const int column = step % split.patch_steps * split.depth_warps;
  const int row = split.first_row(step / split.patch_steps) +
                  thread_index() % split.row_warps * kRowPanelHeight;
  if (row >= a.matrix.rows) return;
  const int64_t left = int64_t{a.matrix.tile_columns - column} * a.matrix.row_panel_bytes();
  const auto bytes = static_cast<int>(std::min<int64_t>(left, kBytes / split.row_warps));
  TILEQ_ROLLED
  for (int at = thread_index() / split.row_warps * 64; at < bytes;
       at += block_threads() / split.row_warps * 64) {
    prefetch(a.matrix.row_panel(row, column) + at);
  }
}

// A warp's sums of a patch, as mma leaves them: for each eight tokens and each of its tiles.
template <int kEights, int kTiles>
class WarpSums {
 public:
  float at[kEights][kTiles][4] = {};

  // `warp` counts those that have rows of their own. The segment starts at token `lead` of the
  // sums.
  TILEQ_DEVICE void finish(const MatmulArguments& a, const PatchWork& work, int warp, int lead) {
    const int first_row = a.split.first_row(work.index) + warp * kTiles * kTileRows;
    if (first_row >= a.matrix.rows) return;
    const bool is_whole = work.end_step - work.first_step == a.split.patch_steps;
    if (!is_whole && !gather_parts(a, work, warp)) return;
    if (a.matrix.row_scales != nullptr || a.output.bias != nullptr)
      finish_rows(a, work.segment.first_row + first_row);
    if (a.output.gate.exists()) apply_gate(a.output.gate);
    write(a, work.segment, first_row, lead);
  }

 private:
  // Calls visit(sums, their place) for all that a slot of the workspace holds.
  template <class Visit>
  TILEQ_DEVICE void for_each_part(float* slot, int tokens, const Visit& visit) {
    TILEQ_UNROLLED
    for (int i = 0; i < kEights * kTiles; ++i) {
      if (i / kTiles * 8 < tokens) visit(at[i / kTiles][i % kTiles], slot + i * 4 * kWarpLanes);
    }
  }

  // Returns whether this warp now has the whole sums. They are added in the order of their columns,
  // whichever block ends last. The first two commute, so those need not go through memory, and the
  // first usually does end last.
  TILEQ_DEVICE bool gather_parts(const MatmulArguments& a, const PatchWork& work, int warp) {
    const WorkSplit& split = a.split;
    const int first = split.owner(work.index * split.patch_steps);
    const int count = split.owner((work.index + 1) * split.patch_steps - 1) + 1 - first;
    int32_t* counter = a.counters + first * kTileKernelWarps + warp;
    const auto slot = [&](int block) {
      return a.workspace + split.slot_at(block, work.index) +
             warp * kTiles * kTileRows * split.patch_tokens + 4 * lane_index();
    };
    const int tokens = work.segment.tokens;
    const bool keeps = block_x() < first + 2;
    if (!keeps || arrivals(counter) < count - 1) {
      for_each_part(slot(block_x()), tokens, [](const float(&sums)[4], float* to) {
        store(to,
              Words<4>{{as_bits(sums[0]), as_bits(sums[1]), as_bits(sums[2]), as_bits(sums[3])}});
      });
    }
    if (!is_last_to_arrive(counter, count)) return false;
    if (!keeps) *this = {};
    TILEQ_ROLLED
    for (int block = first; block < first + count; ++block) {
      if (keeps && block == block_x()) continue;
      for_each_part(slot(block), tokens, [](float(&sums)[4], const float* from) {
        const auto words = load<Words<4>>(from);
        TILEQ_UNROLLED
        for (int i = 0; i < 4; ++i) sums[i] += as_float(words.at[i]);
      });
    }
    return true;
  }

  TILEQ_DEVICE void finish_rows(const MatmulArguments& a, int first_in_stack) {
    TILEQ_UNROLLED
    for (int eighth = 0; eighth < 2 * kTiles; ++eighth) {
      const RowFinish row(a.matrix, a.output, first_in_stack + 8 * eighth + lane_row());
      TILEQ_UNROLLED
      for (int i = 0; i < 2 * kEights; ++i) {
        float& sum = at[i / 2][eighth / 2][eighth % 2 * 2 + i % 2];
        sum = row(sum);
      }
    }
  }

  TILEQ_DEVICE void apply_gate(const Gate& gate) {
    TILEQ_UNROLLED
    for (int i = 0; i < 2 * kEights * kTiles; ++i) {
      float(&sums)[4] = at[i / 2 / kTiles][i / 2 % kTiles];
      sums[i % 2] = gated(gate, sums[i % 2], sums[2 + i % 2]);
    }
  }

  // All of an addend is read before anything is stored, or each load would wait for a store.
  TILEQ_DEVICE void write(const MatmulArguments& a, const Segment& segment, int first_row,
                          int lead) {
    const Output& output = a.output;
    const bool is_gated = output.gate.exists();
    const int first = (is_gated ? first_row / 2 : first_row) + lane_row();
    const auto for_each_result = [&](auto* rows, int row_stride, const int32_t* places,
                                     const auto& visit) TILEQ_INLINED {
      // Behind uniform(), the compiler cannot keep one pass's addresses for the next.
      const auto tokens = static_cast<unsigned>(uniform(segment.tokens));
      const int own = 2 * lane_column() - uniform(lead);
      const int64_t stride = uniform(row_stride);
      TILEQ_UNROLLED
      for (int i = 0; i < 2 * kEights; ++i) {
        const int token = own + i / 2 * 8 + i % 2;
        if (static_cast<unsigned>(token) >= tokens) continue;
        const int place = segment.first_token + token;
        auto* row =
            rows + first + (places == nullptr ? place : load<int32_t>(places + place)) * stride;
        TILEQ_UNROLLED
        for (int eighth = 0; eighth < 2 * kTiles; ++eighth) {
          const int column = (is_gated ? 4 : 8) * eighth;
          if (first + column < output.width && !(is_gated && eighth % 2 != 0))
            visit(at[i / 2][eighth / 2][eighth % 2 * 2 + i % 2], row + column);
        }
      }
    };
    TILEQ_ROLLED
    for (int i = 0; i < 2; ++i) {
      const float* addend = i == 0 ? output.addends.first : output.addends.second;
      if (addend == nullptr) break;
      for_each_result(addend, output.width, nullptr,
                      [](float& sum, const float* from) { sum += load<float>(from); });
    }
    for_each_result(output.out, output.stride, a.pairs,
                    [](float sum, float* to) { store(to, sum); });
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
