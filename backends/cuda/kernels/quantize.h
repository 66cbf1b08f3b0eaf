// Prepares the activations of a tensor-core matmul, with a block for each token.
#pragma once

#include "backends/cuda/kernels/records.h"

namespace tileq::cuda::TILEQ_TARGET {

struct Quantize {
  using Arguments = QuantizeArguments;
  static constexpr const char* kName = "quantize";
  static constexpr int kThreads = kQuantizeWarps * kWarpLanes;
  static constexpr int kBlocks = 2;

  // Lane t of a row supplies slice t to wgmma, so a piece of 16 bytes has a word of each slice.
  static TILEQ_DEVICE void swizzle(const Arguments& a, Quads& x, const float* energies) {
    const int token = block_x();
    const auto put = [&](int plane, int piece, const Words<4>& words) {
      if (x.exists())
        store(a.swizzled.row(plane, x.column, token) + SwizzledRecords::piece_at(token, piece),
              words);
    };
    const auto put_scale = [&](bool of_halves, float scale) {
      if (x.exists() && own_quad() == 0) store(a.swizzled.scale(of_halves, x.column, token), scale);
    };
    const RoundedToHalves halves(x);
    put(1 + own_quad() / 4, own_quad() % 4 * 2, halves.pairs[0]);
    put(1 + own_quad() / 4, own_quad() % 4 * 2 + 1, halves.pairs[1]);
    put_scale(true, halves.scale);
    if (a.method == Method::kFloat) return;
    const Verdict verdict(x, energies, true);
    const RoundedToBytes bytes(x, verdict.largest, verdict.has_outliers);
    put(0, own_quad(), bytes.quads);
    put_scale(false, bytes.scales[0]);
  }

  static TILEQ_DEVICE void run(const Arguments& a) {
    for (int i = block_x() * block_threads() + thread_index(); i < a.counter_count;
         i += a.tokens * block_threads()) {
      store(a.counters + i, 0);
    }
    const int pair = a.pairs == nullptr ? block_x() : load<int32_t>(a.pairs + block_x());
    const float* energies = a.energies;
    if (a.x.routes != nullptr && a.method != Method::kFloat)
      energies += static_cast<int64_t>(load<float>(a.x.expert_of(pair))) * a.columns;
    for_each_record(a.x.norm, a.x.vector_of(pair, a.columns), a.columns, shared_memory(),
                    [&](Quads& x) TILEQ_INLINED {
                      if (a.swizzled.start != nullptr) return swizzle(a, x, energies);
                      const int64_t at =
                          (int64_t{x.column} * a.tokens + block_x()) * record_bytes(a.method);
                      if (a.method != Method::kFloat) {
                        return round_to_records(x, energies, a.method == Method::kFolded,
                                                a.records + at, a.outliers + at);
                      }
                      const RoundedToHalves halves(x);
                      if (x.exists()) halves.store_in(a.records + at);
                    });
  }
};

}  // namespace tileq::cuda::TILEQ_TARGET
