// The delta rule for prompts, 16 tokens at a time on tensor cores.
//
// Let S be a head's matrix before a chunk, and let the rows of Q, K and V be the chunk's tokens. A
// token has the strength b, and g and f are the products of the decays up to it and after it. Then
//
//   E = b (V - g K S)      U = T E      O = g Q S + P U      S = g[last] S + K' (f U)
//
// where U holds the tokens' corrections. T and P are lower triangles: T says how the corrections
// follow from each other, and P how the queries meet them. Neither depends on S, so one kernel
// finds them for all chunks at once, and a second takes S through the chunks in order.
//
// Each operand is the sum of two fp16, which makes three mma nearly as accurate as fp32.
#pragma once

#include "backends/cuda/kernels/recurrent.h"
#include "backends/half_range.h"

namespace tileq::cuda::TILEQ_TARGET::delta {

inline constexpr int kTokens = DeltaChunks::kTokens;
inline constexpr int kKeyTiles = DeltaChunks::kKeySize / 16;
// No value of Q, K, T or P is above 1. They are stored times this, for the sake of their low parts.
inline constexpr float kUnit = 0x1p14F;

// 16 by 16 floats, held as the sums of two mma. A lane has rows g + 8h and four columns.
struct Tile {
  float sums[2][4] = {};

  static TILEQ_DEVICE int row(int h) { return lane_row() + 8 * h; }
  static TILEQ_DEVICE int column(int j) { return j / 2 * 8 + 2 * lane_column() + j % 2; }
  TILEQ_DEVICE float& at(int h, int j) { return sums[j / 2][2 * h + j % 2]; }
  TILEQ_DEVICE float at(int h, int j) const { return sums[j / 2][2 * h + j % 2]; }
};

// Calls visit(h, j) for each of a lane's values of a tile.
template <class Visit>
TILEQ_DEVICE void for_each_value(Visit visit) {
  TILEQ_UNROLLED
  for (int i = 0; i < 8; ++i) visit(i / 4, i % 4);
}

// 16 by 16 values, each the sum of its two fp16.
struct Operand {
  Words<4> high;
  Words<4> low;
};

TILEQ_DEVICE void multiply(const Operand& a, const Operand& b, Tile& out) {
  const auto add = [&](const Words<4>& left, const Words<4>& right) {
    mma_halves(left, {{right.at[0], right.at[1]}}, out.sums[0]);
    mma_halves(left, {{right.at[2], right.at[3]}}, out.sums[1]);
  };
  add(a.low, b.high);
  add(a.high, b.low);
  add(a.high, b.high);
}

// 16 rows of high parts in memory, and then those of the low parts.
template <int kPitch>
struct SplitRows {
  uint8_t* first;

  TILEQ_DEVICE void put(int row, int column, float value) const {
    const float scaled = value * kUnit;
    const uint32_t both = pack_halves(scaled, scaled - half_to_float(pack_halves(scaled, 0)));
    store(first + row * kPitch + 2 * column, static_cast<uint16_t>(both));
    store(first + (kTokens + row) * kPitch + 2 * column, static_cast<uint16_t>(both >> 16));
  }

  // Each gives 16 of the columns, from shared memory, as a product's left or right operand.
  TILEQ_DEVICE Operand left(int tile) const { return both<false>(tile, false); }
  TILEQ_DEVICE Operand right(int tile) const { return both<true>(tile, false); }
  TILEQ_DEVICE Operand right_transposed(int tile) const { return both<false>(tile, true); }

 private:
  template <bool kTransposes>
  TILEQ_DEVICE Operand both(int tile, bool across_first) const {
    const int matrix = lane_index() / 8;
    const int down = across_first ? matrix / 2 : matrix % 2;
    const int across = across_first ? matrix % 2 : matrix / 2;
    const uint8_t* high = first + (8 * down + lane_index() % 8) * kPitch + 32 * tile + 16 * across;
    const uint8_t* low = high + kTokens * kPitch;
    if constexpr (kTransposes) {
      return {load_matrices_transposed(high), load_matrices_transposed(low)};
    } else {
      return {load_matrices(high), load_matrices(low)};
    }
  }
};

using Vectors = SplitRows<DeltaChunks::kVectorPitch>;
using Triangle = SplitRows<DeltaChunks::kTrianglePitch>;

TILEQ_DEVICE bool is_finite(float value) { return fabsf(value) < INFINITY; }

// Block (x, y) takes one chunk of one part, for key head y and the value heads that share it.
class Preparation {
 public:
  TILEQ_DEVICE explicit Preparation(const DeltaRuleArguments& a)
      : a_(a),
        index_(block_x() / a.chunks.of_longest_part),
        chunk_(block_x() % a.chunks.of_longest_part),
        part_(load<PartView>(a.batch.parts + index_)) {}

  TILEQ_DEVICE void run() const {
    if (part_.count < a_.least_chunked || !exists(0)) return;
    normalize();
    sync_block();
    uint8_t* to = record() + DeltaChunks::vectors_at(block_y());
    for (int at = 16 * thread_index(); at < DeltaChunks::kVectorBytes; at += 16 * block_threads())
      store(to + at, load<Words<4>>(shared_memory() + at));
    if (warp_index() < 2) overlap(warp_index());
    sync_block();
    TILEQ_ROLLED
    for (int first = 2 * warp_index(); first < a_.heads.sharing(); first += 2 * block_warps())
      solve(first + lane_index() / kTokens);
  }

 private:
  static constexpr int kKeys = 0;
  static constexpr int kQueries = 1;

  TILEQ_DEVICE bool exists(int t) const { return chunk_ * kTokens + t < part_.count; }
  // The last token stands in for those that are missing.
  TILEQ_DEVICE int64_t token(int t) const {
    return load<int32_t>(a_.batch.order + part_.first +
                         std::min(chunk_ * kTokens + t, part_.count - 1));
  }
  TILEQ_DEVICE uint8_t* record() const { return a_.chunks.record(a_.heads, part_, index_, chunk_); }
  static TILEQ_DEVICE Vectors vectors(int kind) {
    return {shared_memory() + kind * DeltaChunks::kVectorBytes / 2};
  }
  // Of token t's key or query with token s's key.
  static TILEQ_DEVICE uint8_t* overlap_at(int kind, int t, int s) {
    return shared_memory() + DeltaChunks::kVectorBytes + 4 * ((kind * kTokens + t) * kTokens + s);
  }

  // A warp fetches all its vectors before it needs the first.
  TILEQ_DEVICE void normalize() const {
    constexpr int kEach = DeltaChunks::kKeySize / kWarpLanes;
    constexpr int kOwn = kTokens / DeltaChunks::kWarps;
    const DeltaHeads& heads = a_.heads;
    float x[2 * kOwn][kEach];
    TILEQ_UNROLLED
    for (int v = 0; v < 2 * kOwn; ++v) {
      const int t = warp_index() * kOwn + v / 2;
      const float* from = a_.x + token(t) * heads.width() + block_y() * heads.key_size +
                          (v % 2 == kKeys ? heads.key_width() : 0);
      TILEQ_UNROLLED
      for (int i = 0; i < kEach; ++i) {
        const int j = i * kWarpLanes + lane_index();
        x[v][i] = exists(t) && j < heads.key_size ? load<float>(from + j) : 0;
      }
    }
    TILEQ_UNROLLED
    for (int v = 0; v < 2 * kOwn; ++v) {
      float square = 0;
      TILEQ_UNROLLED
      for (const float value : x[v]) square = fmaf(value, value, square);
      const float scale = 1 / sqrtf(sum_of_lanes(square, kWarpLanes) + kDeltaEpsilon);
      TILEQ_UNROLLED
      for (int i = 0; i < kEach; ++i) {
        vectors(v % 2).put(warp_index() * kOwn + v / 2, i * kWarpLanes + lane_index(),
                           x[v][i] * scale);
      }
    }
  }

  static TILEQ_DEVICE void overlap(int kind) {
    Tile products;
    TILEQ_UNROLLED
    for (int i = 0; i < kKeyTiles; ++i)
      multiply(vectors(kind).left(i), vectors(kKeys).right_transposed(i), products);
    for_each_value([&](int h, int j) {
      store(overlap_at(kind, Tile::row(h), Tile::column(j)), products.at(h, j) / (kUnit * kUnit));
    });
  }

  // Half a warp takes a value head, and its lane s column s of T and of P. Entry (t, s) of either
  // is what it would be without decay, times the decays after s and up to t. Those are multiplied
  // up, since a quotient could be 0 / 0.
  TILEQ_DEVICE void solve(int sharer) const {
    const DeltaHeads& heads = a_.heads;
    const bool writes = sharer < heads.sharing();
    const int head = heads.value_head(block_y(), writes ? sharer : 0);
    const int s = lane_index() % kTokens;
    const DeltaGates own = exists(s) ? delta_gates(a_, token(s), head) : DeltaGates{1, 0};
    const auto of_token = [&](int t, float value) {
      return as_float(shuffle_xor(as_bits(value), s ^ t));
    };
    uint8_t* to = record() + DeltaChunks::factors_at(heads, head);
    float undecayed[kTokens];
    float since_start = 1;
    float fade = 1;
    TILEQ_UNROLLED
    for (int t = 0; t < kTokens; ++t) {
      const float decay = of_token(t, own.decay);
      const float strength = of_token(t, own.strength);
      since_start *= t <= s ? decay : 1;
      fade *= t <= s ? 1 : decay;
      float sum = 0;
      TILEQ_UNROLLED
      for (int r = 0; r < t; ++r)
        sum = fmaf(load<float>(overlap_at(kKeys, t, r)), undecayed[r], sum);
      undecayed[t] = t == s ? 1 : -strength * sum;
      if (!writes) continue;
      // Whatever makes this NaN spoils E too, where it is dealt with.
      const float entry = undecayed[t] * fade;
      Triangle{to}.put(t, s, is_finite(entry) ? entry : 0);
      Triangle{to + DeltaChunks::kTriangleBytes}.put(
          t, s, t < s ? 0 : load<float>(overlap_at(kQueries, t, s)) * fade);
    }
    if (!writes) return;
    store(to + DeltaChunks::token_at(s),
          DeltaToken{since_start, fade, own.strength,
                     exists(s) ? static_cast<int32_t>(token(s)) : DeltaToken::kMissing});
  }

  const DeltaRuleArguments& a_;
  int index_;
  int chunk_;
  PartView part_;
};

// Scales each row of some tiles by a power of two, so that 16 times its largest is within fp16.
class RowScales {
 public:
  TILEQ_DEVICE RowScales(const Tile* tiles, int count) {
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h) {
      float largest = 0x1p-96F;
      TILEQ_UNROLLED
      for (int i = 0; i < 4 * count; ++i)
        largest = fmaxf(largest, fabsf(tiles[i / 4].at(h, i % 4)));
      exponents_[h] = static_cast<int>(as_bits(max_of_lanes(largest, 4)) >> 23) - 127 - 10;
    }
  }

  // Two tiles of sums are laid out like one left operand.
  TILEQ_DEVICE Operand left(const Tile& tile) const {
    Operand out;
    TILEQ_UNROLLED
    for (int r = 0; r < 4; ++r) {
      const float scale = as_float(power_of_two_bits(-exponents_[r % 2]));
      const float even = tile.at(r % 2, r / 2 * 2) * scale;
      const float odd = tile.at(r % 2, r / 2 * 2 + 1) * scale;
      const uint32_t high = out.high.at[r] = pack_halves(even, odd);
      out.low.at[r] = pack_halves(even - half_to_float(high), odd - half_to_float(high >> 16));
    }
    return out;
  }

  // What row g + 8h of its product with a stored operand is to be multiplied by.
  TILEQ_DEVICE float undo(int h) const {
    return as_float(power_of_two_bits(exponents_[h])) / kUnit;
  }

 private:
  int exponents_[2];
};

// Block (x, y, z) takes part x's chunks in order, for value head y. Each warp has 16 columns of S,
// in fp32 registers throughout. It works on the transposes of the formulas, so that each result is
// the next left operand as it stands, and the warps share nothing but the records that they fetch.
class Scan {
 public:
  TILEQ_DEVICE explicit Scan(const DeltaRuleArguments& a)
      : a_(a), part_(load<PartView>(a.batch.parts + block_x())) {}

  TILEQ_DEVICE void run() {
    if (part_.count < a_.least_chunked) return;
    const int chunks = (part_.count + kTokens - 1) / kTokens;
    fetch(0);
    if (part_.position > 0)
      for_each_stored([](const float* place, float& value) { value = load<float>(place); });
    TILEQ_ROLLED
    for (int chunk = 0; chunk < chunks; ++chunk) {
      wait_copies<0>();
      sync_block();
      if (chunk + 1 < chunks) fetch(chunk + 1);
      if (first_column() < a_.heads.value_size) advance(stage(chunk));
    }
    for_each_stored([](float* place, float value) { store(place, value); });
  }

 private:
  static TILEQ_DEVICE int first_column() {
    return 16 * (block_z() * DeltaChunks::kWarps + warp_index());
  }
  TILEQ_DEVICE bool has_column(int h) const {
    return first_column() + Tile::row(h) < a_.heads.value_size;
  }
  // Among all heads' values.
  TILEQ_DEVICE int value_index(int h) const {
    return block_y() * a_.heads.value_size + first_column() + Tile::row(h);
  }
  static TILEQ_DEVICE uint8_t* stage(int chunk) {
    return shared_memory() + chunk % 2 * DeltaChunks::kStageBytes;
  }

  template <class Visit>
  TILEQ_DEVICE void for_each_stored(Visit visit) {
    // Behind uniform(), the compiler cannot keep these addresses through the whole scan.
    float* first = delta_column(a_, uniform(part_.sequence), block_y(), uniform(first_column()));
    TILEQ_UNROLLED
    for (int i = 0; i < kKeyTiles; ++i) {
      for_each_value([&](int h, int j) {
        const int row = 16 * i + Tile::column(j);
        if (row < a_.heads.key_size && has_column(h))
          visit(first + row * DeltaHeads::kBandColumns + Tile::row(h), matrix_[i].at(h, j));
      });
    }
  }

  TILEQ_DEVICE void fetch(int chunk) const {
    const DeltaHeads& heads = a_.heads;
    const uint8_t* record = a_.chunks.record(heads, part_, block_x(), chunk);
    const auto copy = [](uint8_t* to, const uint8_t* from, int bytes) {
      TILEQ_UNROLLED
      for (int first = 0; first < bytes; first += 16 * DeltaChunks::kThreads) {
        if (const int at = first + 16 * thread_index(); at < bytes) copy_async(to + at, from + at);
      }
    };
    copy(stage(chunk), record + DeltaChunks::vectors_at(heads.key_head(block_y())),
         DeltaChunks::kVectorBytes);
    copy(stage(chunk) + DeltaChunks::kVectorBytes,
         record + DeltaChunks::factors_at(heads, block_y()), DeltaChunks::kFactorBytes);
    commit_copies();
  }

  // A triangle's zeros would not keep a NaN from earlier tokens. So it is taken out of E, and this
  // gives the first token that each row's results must be NaN from, or kTokens.
  static TILEQ_DEVICE void take_out_nans(Tile& errors, int (&first_spoilt)[2]) {
    float spoilt[2] = {};
    for_each_value([&](int h, int j) {
      if (is_finite(errors.at(h, j))) return;
      errors.at(h, j) = 0;
      spoilt[h] = fmaxf(spoilt[h], static_cast<float>(kTokens - Tile::column(j)));
    });
    TILEQ_UNROLLED
    for (int h = 0; h < 2; ++h)
      first_spoilt[h] = kTokens - static_cast<int>(max_of_lanes(spoilt[h], 4));
  }

  TILEQ_DEVICE void advance(uint8_t* record) {
    const DeltaHeads& heads = a_.heads;
    const Vectors keys{record};
    const Vectors queries{record + DeltaChunks::kVectorBytes / 2};
    uint8_t* factors = record + DeltaChunks::kVectorBytes;
    // Loaded for each use, since there are no registers to keep them in.
    const auto token = [&](int j) {
      return load<DeltaToken>(factors + DeltaChunks::token_at(Tile::column(j)));
    };
    const auto exists = [&](int h, int j) {
      return has_column(h) && token(j).index != DeltaToken::kMissing;
    };
    // V is on its way during the longest products.
    Tile values;
    for_each_value([&](int h, int j) {
      if (!exists(h, j)) return;
      values.at(h, j) = load<float>(a_.x + int64_t{token(j).index} * heads.width() +
                                    2 * heads.key_width() + value_index(h));
    });

    const RowScales of_matrix(matrix_, kKeyTiles);
    Tile by_key;
    Tile by_query;
    TILEQ_UNROLLED
    for (int i = 0; i < kKeyTiles; ++i) {
      const Operand part = of_matrix.left(matrix_[i]);
      multiply(part, keys.right_transposed(i), by_key);
      multiply(part, queries.right_transposed(i), by_query);
    }

    Tile errors;
    for_each_value([&](int h, int j) {
      const float recalled = by_key.at(h, j) * of_matrix.undo(h) * token(j).since_start;
      errors.at(h, j) = (values.at(h, j) - recalled) * token(j).strength;
    });
    int first_spoilt[2];
    take_out_nans(errors, first_spoilt);
    // U is at most 16 times E, so these serve it too.
    const RowScales of_errors(&errors, 1);
    Tile corrections;
    multiply(of_errors.left(errors), Triangle{factors}.right_transposed(0), corrections);
    for_each_value([&](int h, int j) { corrections.at(h, j) *= of_errors.undo(h); });

    const float query_scale = 1 / sqrtf(static_cast<float>(uniform(heads.key_size)));
    Tile within;
    multiply(of_errors.left(corrections),
             Triangle{factors + DeltaChunks::kTriangleBytes}.right_transposed(0), within);
    for_each_value([&](int h, int j) {
      const float out = fmaf(by_query.at(h, j) * of_matrix.undo(h), token(j).since_start,
                             within.at(h, j) * of_errors.undo(h));
      if (exists(h, j)) {
        store(a_.out + int64_t{token(j).index} * heads.value_width() + value_index(h),
              Tile::column(j) < first_spoilt[h] ? out * query_scale : NAN);
      }
      corrections.at(h, j) *= token(j).until_end;
    });

    const float fade = load<DeltaToken>(factors + DeltaChunks::token_at(kTokens - 1)).since_start;
    const Operand faded = of_errors.left(corrections);
    TILEQ_UNROLLED
    for (int i = 0; i < kKeyTiles; ++i) {
      // Summed apart, since tensor cores round towards zero, which would wear S away.
      Tile change;
      multiply(faded, keys.right(i), change);
      for_each_value([&](int h, int j) {
        float& value = matrix_[i].at(h, j);
        value = fmaf(change.at(h, j), of_errors.undo(h),
                     value * (first_spoilt[h] < kTokens ? NAN : fade));
      });
    }
  }

  const DeltaRuleArguments& a_;
  PartView part_;
  Tile matrix_[kKeyTiles];
};

struct PrepareChunks {
  using Arguments = DeltaRuleArguments;
  static constexpr const char* kName = "prepare delta chunks";
  static constexpr int kThreads = DeltaChunks::kThreads;
  static constexpr int kBlocks = 4;

  static TILEQ_DEVICE void run(const Arguments& a) { Preparation(a).run(); }
};

struct ScanChunks {
  using Arguments = DeltaRuleArguments;
  static constexpr const char* kName = "scan delta chunks";
  static constexpr int kThreads = DeltaChunks::kThreads;
  static constexpr int kBlocks = 1;

  static TILEQ_DEVICE void run(const Arguments& a) { Scan(a).run(); }
};

}  // namespace tileq::cuda::TILEQ_TARGET::delta
