// The kernels for AMX. Both take 32 tokens by 32 rows at a time, in eight tiles:
//
//                 weights 6   weights 7
//   tokens 4       sums 0      sums 1
//   tokens 5       sums 2      sums 3
//
// A Tile and a BfloatTile already have the layout of the right operand, and spans of activations
// that of the left. `Tiles` is AmxTiles or its plain twin, and S does the vector work beside it.
#pragma once

#include "backends/cpu/kernels/bfloat_packing.h"
#include "backends/cpu/kernels/prelude.h"

namespace tileq::cpu {

template <class S, class Tiles>
class MatrixUnit {
 public:
  static void multiply_tile(const TileProduct& product) {
    sweep(product.tokens, [&]<bool kTall>(Tiles& tiles, int64_t first, int64_t end) {
      ByteSweep<kTall>(product, tiles).run(first, end);
    });
  }

  static void multiply_bfloats(const BfloatProduct& product) {
    sweep(product.tokens, [&]<bool kTall>(Tiles& tiles, int64_t first, int64_t end) {
      // Half of the rows fit the first-level cache, beside the activations that stream by.
      for (int row = 0; row < kBlockRows; row += kSide) {
        for (int64_t token = first; token < end; token += kSide)
          multiply_square<kTall>(product, tiles, token, row);
      }
    });
  }

  // The ceilings. Each returns its multiply-adds.
  static int64_t spin_bytes(int64_t rounds) { return spin<Bytes>(rounds); }
  static int64_t spin_bfloats(int64_t rounds) { return spin<Bfloats>(rounds); }

 private:
  static constexpr int kHalf = simd::kTileRows;
  static constexpr int kSide = 2 * kHalf;
  static constexpr int64_t kBlockRowBytes = int64_t{4} * kBlockRows;  // A word for each row.

  struct Bytes {
    static constexpr int kWordValues = 4;
    template <int kSums, int kA, int kB>
    TILEQ_INLINE static void dot(Tiles& tiles) {
      tiles.template dot_bytes<kSums, kA, kB>();
    }
  };
  struct Bfloats {
    static constexpr int kWordValues = 2;
    template <int kSums, int kA, int kB>
    TILEQ_INLINE static void dot(Tiles& tiles) {
      tiles.template dot_bfloats<kSums, kA, kB>();
    }
  };

  static simd::TileRows rows_for(int64_t tokens) {
    const auto upper = static_cast<uint8_t>(std::min<int64_t>(tokens, kHalf));
    const auto lower = static_cast<uint8_t>(tokens - upper);
    return {upper, upper, lower, lower, upper, lower, kHalf, kHalf};
  }

  // body<kTall>(tiles, first token, end), where kTall says if tiles 2, 3 and 5 have any rows. The
  // last tokens get shorter tiles, so nothing beyond them is read or written.
  template <class Body>
  TILEQ_INLINE static void sweep(int64_t tokens, const Body& body) {
    const int64_t whole = tokens - tokens % kSide;
    if (whole > 0) {
      Tiles tiles(rows_for(kSide));
      body.template operator()<true>(tiles, 0, whole);
    }
    if (whole == tokens) return;
    Tiles tiles(rows_for(tokens - whole));
    if (tokens - whole > kHalf) return body.template operator()<true>(tiles, whole, tokens);
    body.template operator()<false>(tiles, whole, tokens);
  }

  // Adds one product of 16 words. A null operand is the one that its tiles hold already. Tiles are
  // not renamed, so each is loaded as late as it can be, while the others are in use.
  template <class Kind, bool kTall, class Span>
  TILEQ_INLINE static void add_product(Tiles& tiles, const void* x, const void* w) {
    const auto load_x = [&]<int kTile>() {
      const auto* own = static_cast<const uint8_t*>(x);
      if (x == nullptr) return;
      tiles.template stream<kTile>(own + sizeof(Span) * (kTile - 4) * kHalf, sizeof(Span));
    };
    if (w != nullptr) tiles.template load<6>(w, kBlockRowBytes);
    load_x.template operator()<4>();
    Kind::template dot<0, 4, 6>(tiles);
    if (w != nullptr)
      tiles.template load<7>(static_cast<const uint8_t*>(w) + simd::kTileRowBytes, kBlockRowBytes);
    Kind::template dot<1, 4, 7>(tiles);
    if constexpr (kTall) {
      load_x.template operator()<5>();
      Kind::template dot<2, 5, 6>(tiles);
      Kind::template dot<3, 5, 7>(tiles);
    }
  }

  template <bool kTall, class Word>
  TILEQ_INLINE static void store_sums(const Tiles& tiles, Word* to, int64_t stride) {
    tiles.template store<0>(to, 4 * stride);
    tiles.template store<1>(to + kHalf, 4 * stride);
    if constexpr (kTall) {
      tiles.template store<2>(to + kHalf * stride, 4 * stride);
      tiles.template store<3>(to + kHalf * stride + kHalf, 4 * stride);
    }
  }

  // The sums stay in the tiles for a whole span.
  template <bool kTall>
  static void multiply_square(const BfloatProduct& p, Tiles& tiles, int64_t token, int row) {
    float* sums = p.sums + token * kBlockRows + row;
    tiles.template load<0>(sums, kBlockRowBytes);
    tiles.template load<1>(sums + kHalf, kBlockRowBytes);
    if constexpr (kTall) {
      tiles.template load<2>(sums + int64_t{kHalf} * kBlockRows, kBlockRowBytes);
      tiles.template load<3>(sums + int64_t{kHalf} * kBlockRows + kHalf, kBlockRowBytes);
    }
    for (int64_t word = 0; word < int64_t{p.slices} * kSliceWords; word += kSliceWords) {
      const float* x = &p.x[token].values[word];
      const float* w = &p.tile.parts[0][word * kBlockRows + row];
      if (p.activation_parts == 2) {
        add_product<Bfloats, kTall, FloatSpan>(tiles, x + kSpanWords, w);
        add_product<Bfloats, kTall, FloatSpan>(tiles, x, nullptr);
      } else {
        add_product<Bfloats, kTall, FloatSpan>(tiles, x, w);
      }
      if (p.weight_parts == 2)
        add_product<Bfloats, kTall, FloatSpan>(tiles, nullptr,
                                               &p.tile.parts[1][word * kBlockRows + row]);
    }
    store_sums<kTall>(tiles, sums, kBlockRows);
  }

  // Integer sums leave the tiles after each piece. Vectors scale one square's sums, a few tokens at
  // a time, between the tile instructions of the next.
  template <bool kTall>
  class ByteSweep {
   public:
    ByteSweep(const TileProduct& product, Tiles& tiles)
        : p_(product), tiles_(tiles), lookahead_(product.lookahead) {}

    void run(int64_t first, int64_t end) {
      const int piece_weights = p_.spec.chain_weights;
      const int64_t products =
          ceil_div(end - first, kSide) * 2 * ceil_div(p_.count, simd::kTileRowBytes);
      // Only the first sweep of a tile looks ahead.
      fetch_lines_ =
          first > 0 ? 0
                    : ceil_div((lookahead_.end - lookahead_.next) / lookahead_.step + 1, products);
      for (int64_t token = first; token < end; token += kSide) {
        for (int row = 0; row < kBlockRows; row += kSide) {
          for (int piece = 0; piece * piece_weights < p_.count; ++piece) {
            multiply({token, std::min(end, token + kSide), row, piece});
          }
        }
      }
      scale(kSide);
    }

   private:
    struct Square {
      int64_t token = 0;
      int64_t end = 0;
      int row = 0;
      int piece = 0;
    };

    // A short span's activations are padded with zeros, so what lies beyond it in the tile is idle.
    TILEQ_INLINE void multiply(const Square& square) {
      tiles_.template zero<0>();
      tiles_.template zero<1>();
      if constexpr (kTall) {
        tiles_.template zero<2>();
        tiles_.template zero<3>();
      }
      const int size = p_.spec.chain_weights;
      const int end = std::min(p_.count, (square.piece + 1) * size);
      for (int column = square.piece * size; column < end; column += simd::kTileRowBytes) {
        add_product<Bytes, kTall, ActivationSpan>(
            tiles_, &p_.x[square.token].values[column],
            &p_.tile.values[column / kStepWeights][int64_t{square.row} * kStepWeights]);
        prefetch(square, column);
        scale(kSide * simd::kTileRowBytes / size);
      }
      scale(kSide);
      store_sums<kTall>(tiles_, totals_, kSide);
      waiting_ = square;
      next_totals_ = totals_;
    }

    // The next square's activations, and a part of the next span's panels.
    TILEQ_INLINE void prefetch(const Square& square, int column) {
      const auto* next = reinterpret_cast<const uint8_t*>(p_.x + square.token) + column +
                         sizeof(ActivationSpan) * (kSide + square.row / 2);
      TILEQ_UNROLL
      for (size_t t = 0; t < kHalf; ++t) __builtin_prefetch(next + t * sizeof(ActivationSpan));
      for (int64_t i = 0; i < fetch_lines_ && lookahead_.next < lookahead_.end; ++i)
        lookahead_.fetch_line();
    }

    // Of up to so many of the tokens that are waiting.
    TILEQ_INLINE void scale(int64_t tokens) {
      const int piece = waiting_.piece;
      const int32_t bias = p_.spec.biased ? kSumBias : 0;
      const float* scales = &p_.tile.scales[piece][waiting_.row];
      const int32_t* totals = next_totals_;
      const int64_t end = std::min(waiting_.end, waiting_.token + tokens);
      for (int64_t token = waiting_.token; token < end; ++token, totals += kSide) {
        const int32_t start = p_.x[token].starts[piece] - bias;
        const auto own_scale = S::splat(p_.x[token].scales[piece]);
        float* sums = p_.sums + token * kBlockRows + waiting_.row;
        for (int i = 0; i < kSide; i += S::kLanes) {
          const auto total = S::to_floats(S::load_ints(totals + i) + start) * S::load(scales + i);
          S::store(sums + i, S::fma(total, own_scale, S::load(sums + i)));
        }
      }
      waiting_.token = end;
      next_totals_ = totals;
    }

    alignas(64) int32_t totals_[kSide * kSide];
    const TileProduct
        p_;  // A copy, or each tile instruction would make the compiler read it again.
    Tiles& tiles_;
    Lookahead lookahead_;
    int64_t fetch_lines_ = 0;
    Square waiting_;  // Whose totals have yet to be scaled.
    const int32_t* next_totals_ = totals_;
  };

  template <class Kind>
  static int64_t spin(int64_t rounds) {
    Tiles tiles(rows_for(kSide));
    // As long as that many rounds take vectors.
    const int64_t squares = rounds / 16;
    for (int64_t i = 0; i < squares; ++i)
      add_product<Kind, true, FloatSpan>(tiles, nullptr, nullptr);
    return squares * kSide * kSide * kHalf * Kind::kWordValues;
  }
};

template <class S, class Tiles>
inline constexpr MatrixUnitKernels kMatrixUnitKernels = {
    MatrixUnit<S, Tiles>::multiply_tile, MatrixUnit<S, Tiles>::spin_bytes,
    BfloatPacking<S>::with(MatrixUnit<S, Tiles>::multiply_bfloats,
                           MatrixUnit<S, Tiles>::spin_bfloats)};

}  // namespace tileq::cpu
