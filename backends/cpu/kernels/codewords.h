// The slice readers for codewords. codeword_slices.h draws their slices.
#pragma once

#include "backends/cpu/kernels/prelude.h"
#include "backends/cpu/kernels/slice_reader.h"

namespace tileq::cpu {

template <PanelLayout kLayout>
inline constexpr int kCodeVectors = kLayout.code_vectors();

template <class S, PanelLayout kLayout>
struct CodewordSlice : SliceRows<S> {
  using SliceRows<S>::bytes, SliceRows<S>::row, SliceRows<S>::load;
  using Ints = typename S::Ints;

  static constexpr int kHigh = kLayout.high_bits();
  static_assert(!kLayout.has_book || kLayout.code_bits <= BookTables::kMostCodeBits);

  // Nibbles come under whatever lies above them.
  TILEQ_INLINE Ints low(int64_t vector) const {
    const int64_t bit = vector * kLayout.low_bits();
    return move_bit<S>(load(bit / 8 * kVectorBytes), bit % 8, 0);
  }
  TILEQ_INLINE const uint8_t* masks(int vector) const {
    return bytes + kLayout.high_bits_at(vector) + (row * kVectorCodes >> 3);
  }
  TILEQ_INLINE Ints high(int vector) const {
    if (kHigh == 8) return load(kLayout.high_bits_at(vector));
    Ints bits{};
    TILEQ_UNROLL
    for (int64_t bit = 0; bit < kHigh; ++bit)
      bits |= S::where_byte_bits(masks(vector) + bit * kMaskBytes, S::splat(kEachByte << bit));
    return bits;
  }
  // Each lane gets its row's codes 2 * index and the next, in its halves.
  TILEQ_INLINE Ints two_codes(int index) const {
    return S::interleave(low(index / 2), high(index / 2), index % 2);
  }
  TILEQ_INLINE Ints signs() const {
    return kLayout.has_signs ? load(kLayout.sign_plane_at()) : Ints{};
  }
};

// A lane runs its row's generator. The multipliers are the limit: nine uses for each step.
template <class S, PanelLayout kLayout>
class TrellisReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceParts<S, 2 * kCodeVectors<kLayout>>;

  TILEQ_INLINE explicit TrellisReader(const Levels& /*levels*/) {}

  TILEQ_INLINE Parts read(SliceRows<S> rows) const {
    const CodewordSlice<S, kLayout> slice{rows};
    Parts result;
    TILEQ_UNROLL
    for (int i = 0; i < 2 * kCodeVectors<kLayout>; ++i) result.parts[i] = slice.two_codes(i);
    result.signs = slice.signs();
    return result;
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    const int code = step * kStepWeights / kLayout.code_weights;
    const Ints two = slice.parts[code / 2];
    const Ints seeds = (code % 2 == 0 ? two & 0xFFFF : S::shift_right(two, 16)) +
                       static_cast<int32_t>(Trellis::kSeedOffset);
    const int first = step * kStepWeights % kLayout.code_weights;
    const Ints sums = below(below(Ints{}, seeds, first + 2), seeds, first);
    if (!kLayout.has_signs) return sums;
    // A level stays as it is if its sign is the wanted one.
    const Ints is_positive = sums + (128 - Trellis::kMiddle) * kEachByte;
    const Ints negated = S::subtract_bytes(S::splat(each_byte(2 * Trellis::kMiddle)), sums);
    return S::select_bytes(is_positive ^ move_bit<S>(slice.signs, step, 7), 7, negated, sums);
  }

 private:
  static_assert(kLayout.code_weights >= kStepWeights && kLayout.low_bits() == 8);

  static constexpr int32_t each_byte(uint32_t byte) {
    return static_cast<int32_t>(byte * kEachByte);
  }
  // The four terms of level j, times 2^bits.
  TILEQ_INLINE static Ints terms(Ints seeds, int j, int bits) {
    constexpr auto kMultipliers = [] {
      std::array<uint32_t, kOctetWeights> all{};
      for (int i = 0; i < kOctetWeights; ++i) all[i] = Trellis::multiplier(i);
      return all;
    }();
    return S::multiply(seeds, S::splat(static_cast<int32_t>(kMultipliers[j] << bits))) &
           static_cast<int32_t>(Trellis::kMask << bits);
  }
  // Moves `above` up by two bytes, and puts values j and j + 1 there.
  TILEQ_INLINE static Ints below(Ints above, Ints seeds, int j) {
    const Ints ones = S::splat(kEachByte);
    if constexpr (S::kSignedDots) {
      const Ints upper = S::dot_step(S::shift_left(above, 8), ones, terms(seeds, j + 1, 0));
      return S::dot_step(S::shift_left(upper, 8), ones, terms(seeds, j, 0));
    } else {
      // Doubled terms, times 128, add up in the second byte.
      const Ints moved = S::shift_left(above, 16);
      const Ints lower = S::dot_step(S::kSplitSums ? Ints{} : moved, ones, terms(seeds, j, 0));
      const Ints both = S::dot_step(lower, S::splat(each_byte(128)), terms(seeds, j + 1, 1));
      return S::kSplitSums ? S::widen(both) | moved : both;
    }
  }
};

// A book of 32 pairs is two small tables of values.
template <class S, PanelLayout kLayout>
class PairReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceParts<S, kSliceSteps>;

  TILEQ_INLINE explicit PairReader(const Levels& levels) {
    TILEQ_UNROLL
    for (int i = 0; i < 2 * kTables; ++i)
      tables_[i] = S::load_table(&levels.book->bytes[i / kTables][i % kTables * S::kTableBytes]);
  }

  TILEQ_INLINE Parts read(SliceRows<S> rows) const {
    const CodewordSlice<S, kLayout> slice{rows};
    Parts result{};
    TILEQ_UNROLL
    for (int v = 0; v < kCodeVectors<kLayout>; ++v) {
      const Ints low = slice.low(v) & 15 * kEachByte;
      const Ints high =
          S::where_byte_bits(slice.masks(v), S::splat(kTables == 1 ? 0x10101010 : -1));
      TILEQ_UNROLL
      for (int j = 0; j < 2; ++j) {
        if constexpr (kTables == 1) {
          result.parts[2 * v + j] = S::look_up(tables_[j], low | high);
        } else {
          result.parts[2 * v + j] = S::select_bytes(high, 7, S::look_up(tables_[2 * j], low),
                                                    S::look_up(tables_[2 * j + 1], low));
        }
      }
    }
    return result;
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    return S::interleave(slice.parts[step & ~1], slice.parts[step | 1], step % 2);
  }

 private:
  static_assert(kLayout.code_bits == 5 && !kLayout.has_signs);
  static constexpr int kTables = S::kTableBytes == 64 ? 1 : 2;

  Ints tables_[2 * kTables];
};

// Looks up 64 codewords at once, a byte at a time, by permuting the whole book.
template <class S, PanelLayout kLayout>
class PermutingReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceParts<S, 2 * kCodeVectors<kLayout>>;

  TILEQ_INLINE explicit PermutingReader(const Levels& levels)
      : values_{S::load_table(levels.book->nibble_values[0].data()),
                S::load_table(levels.book->nibble_values[1].data())},
        book_(levels.book.get()) {}

  TILEQ_INLINE Parts read(SliceRows<S> rows) const {
    const CodewordSlice<S, kLayout> slice{rows};
    constexpr int kBits = kLayout.code_bits;
    const BookTables* book = book_;
    // A large book outgrows the registers, and GCC would copy it to the stack for each span.
    if constexpr (kBits > (kLayout.has_buckets ? 10 : 9)) asm volatile("" : "+r"(book));
    Parts result;
    TILEQ_UNROLL
    for (int v = 0; v < kCodeVectors<kLayout>; ++v) {
      const Ints codes = slice.low(v);
      Ints low = S::template look_up_wide<kBits>(book->bytes[0].data(), codes, slice.masks(v));
      Ints high;
      if constexpr (kLayout.has_buckets) {
        const Ints places = S::select_bits(S::splat(127 * kEachByte), low, codes);
        high = S::template look_up_wide<8>(book_->bytes[1].data(), places, nullptr);
        low = S::template look_up_wide<7>(book_->first_bytes.data(), low, nullptr);
      } else {
        high = S::template look_up_wide<kBits>(book->bytes[1].data(), codes, slice.masks(v));
      }
      result.parts[2 * v] = S::interleave(low, high, 0);
      result.parts[2 * v + 1] = S::interleave(low, high, 1);
    }
    result.signs = slice.signs();
    return result;
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    const int code = step * kStepWeights / kLayout.code_weights;
    Ints index = S::spread_nibbles(slice.parts[code / 2], code % 2);
    if (kLayout.has_signs)
      index =
          S::select_bits(S::splat(15 * kEachByte), move_bit<S>(slice.signs, step & ~1, 4), index);
    return S::look_up(step % 2 == 0 ? values_[0] : values_[1], index);
  }

 private:
  Ints values_[2];
  const BookTables* book_;
};

// Loads each lane's codeword on its own. Gathers are microcode on AMD's CPUs, and on those of
// Intel's that are patched against Downfall.
template <class S, PanelLayout kLayout>
class LoadingReader {
 public:
  using Ints = typename S::Ints;
  using Parts = SliceParts<S, kVectorCodes * kCodeVectors<kLayout>>;

  TILEQ_INLINE explicit LoadingReader(const Levels& levels)
      : values_(S::load_table(levels.book->digit_values.data())),
        words_(levels.book->words.data()) {}

  TILEQ_INLINE Parts read(SliceRows<S> rows) const {
    const CodewordSlice<S, kLayout> slice{rows};
    constexpr int kPairs = 2 * kCodeVectors<kLayout>;
    Ints pairs[kPairs];
    TILEQ_UNROLL
    for (int i = 0; i < kPairs; ++i) pairs[i] = slice.two_codes(i);
    uint32_t codes[kPairs][S::kLanes];
    TILEQ_UNROLL
    for (int i = 0; i < kPairs; ++i) S::store_ints(codes[i], pairs[i]);
    // Loading them again is faster than taking them out of a vector.
    asm("" : "+m"(codes));
    Parts result;
    TILEQ_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i)
      result.parts[i] = load_each(codes[i / 2], i % 2, std::make_index_sequence<S::kLanes>());
    result.signs = slice.signs();
    return result;
  }

  TILEQ_INLINE Ints values(const Parts& slice, int step) const {
    Ints index = slice.parts[step * kStepWeights / kLayout.code_weights];
    if (kLayout.code_weights == kOctetWeights)
      index = move_bit<S>(index, step % 2 * 4, 0) & 15 * kEachByte;
    if (kLayout.has_signs) index |= move_bit<S>(slice.signs, step, 3) & 8 * kEachByte;
    return S::look_up(values_, index);
  }

 private:
  static_assert(BookTables::kMostLetters == 8);

  TILEQ_INLINE int32_t word(uint32_t two_codes, int half) const {
    return words_[half == 0 ? two_codes & 0xFFFF : two_codes >> 16];
  }
  template <size_t... kLane>
  TILEQ_INLINE Ints load_each(const uint32_t* codes, int half,
                              std::index_sequence<kLane...> /*lanes*/) const {
    if constexpr (S::kLanes == 8) {
      // Broadcasting loads and blends leave the shuffle units free: 8% on Zen 3.
      const auto all = [&](int lane) { return S::splat(word(codes[lane], half)); };
      const auto two = [&](int lane) {
        return S::template blend_lanes<0xAA>(all(lane), all(lane + 1));
      };
      const auto four = [&](int lane) {
        return S::template blend_lanes<0xCC>(two(lane), two(lane + 2));
      };
      return S::template blend_lanes<0xF0>(four(0), four(4));
    } else {
      return Ints{word(codes[kLane], half)...};
    }
  }

  Ints values_;
  const int32_t* words_;
};

template <class S, PanelLayout kLayout>
using BookReader =
    std::conditional_t<kLayout.code_weights == 2, PairReader<S, kLayout>,
                       std::conditional_t<S::kTableBytes == 64, PermutingReader<S, kLayout>,
                                          LoadingReader<S, kLayout>>>;

template <class S, PanelLayout kLayout>
using CodewordReader =
    std::conditional_t<kLayout.has_book, BookReader<S, kLayout>, TrellisReader<S, kLayout>>;

}  // namespace tileq::cpu
