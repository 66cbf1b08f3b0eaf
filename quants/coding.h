// What a quantized format's numbers mean. Every format is a case of
//
//   weight = scale * level[code] + offset
//
// and its Coding names the width of its codes, and one kind each of levels, scales and offsets.
// A code may also name a codeword, which is the levels of several weights in a row.
// Decoding, encoding and every backend work from that and from a span's Terms alone.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <span>
#include <tuple>
#include <type_traits>
#include <variant>

namespace tileq {

// Rows are handled a span at a time. Only the last span of a row may be shorter.
inline constexpr int kSpanWeights = 256;
inline constexpr int kMaxSpanGroups = 16;
// Kernels take a row this many weights at a time.
inline constexpr int kSliceWeights = 32;
inline constexpr int kSpanSlices = kSpanWeights / kSliceWeights;
// An octet is the weights whose signs share a byte. No codeword is longer.
inline constexpr int kOctetWeights = 8;
inline constexpr int kSpanOctets = kSpanWeights / kOctetWeights;

enum class Element { kCoded, kFloat32, kFloat16, kBfloat16, kFloat8 };  // The last is E4M3.

constexpr int element_bytes(Element type) {
  return type == Element::kFloat32 ? 4 : type == Element::kFloat8 ? 1 : 2;
}

// The numbers that one span stores. Those that a coding lacks keep these values.
struct Terms {
  float scale = 1;
  float minimum_scale = 0;
  std::array<float, kMaxSpanGroups> float_scales{};
  std::array<float, kMaxSpanGroups> float_minimums{};
  std::array<uint8_t, kMaxSpanGroups> scale_codes{};  // See IntegerScales.
  std::array<uint8_t, kMaxSpanGroups> minimums{};
  std::array<uint8_t, kMaxSpanGroups> zeros{};  // Under all FloatScales.
  std::array<uint8_t, kSpanOctets> shifted{};   // 0 or 1, for each group or else each octet.
  std::array<uint8_t, kSpanOctets> signs{};     // Bit j negates weight j of the octet.
  // Codes of codewords have their low bytes in the first half, and their high bytes in the second.
  std::array<uint8_t, kSpanWeights> codes{};

  static constexpr int kHighBytes = kSpanWeights / 2;

  constexpr int wide_code(int index) const { return codes[index] | codes[kHighBytes + index] << 8; }
  constexpr void set_wide_code(int index, int code) {
    codes[index] = static_cast<uint8_t>(code);
    codes[kHighBytes + index] = static_cast<uint8_t>(code >> 8);
  }
};

// Whether each weight has a sign bit beside the code, which then gives only its size. With kEven,
// an even number of an octet's are set, so the file holds seven.
enum class Signs { kNone, kFree, kEven };

struct Codes {
  int bits = 0;
  int weights = 1;  // That one code stands for: 1, or a codeword of 2, 4 or 8.
  Signs signs = Signs::kNone;
};

// Levels. As integers they fit an int8, with any shift too.

// step * code - zero_code. The step is 2 for codes of one bit, and otherwise 1.
struct UniformLevels {
  int zero_code = 0;
  int step = 1;
};

// In ascending order, which the scale search needs.
struct LevelTable {
  std::span<const int8_t> entries{};
};

// A table that no int8 holds. Integer kernels take it times a scale, rounded.
struct RealLevels {
  std::span<const float> exact{};
  std::span<const int8_t> rounded{};  // By `scale`.
  float scale = 1;
  float narrow_scale = 1;  // For kernels that want levels within +-63.
};

// A list of codewords. Each is 16 bits, cut into a digit for each weight, the first lowest. A digit
// names one of the ascending `letters`.
struct Codebook {
  std::span<const int8_t> letters{};
  std::span<const uint16_t> codewords{};

  static constexpr int digit(int codeword, int weights, int j) {
    return codeword >> (16 / weights * j) & ((1 << (16 / weights)) - 1);
  }
};

// A codebook that is computed: the code seeds a generator, whose every state gives one level. A
// level is the sum of four 6-bit numbers, so it is nearly Gaussian.
struct Trellis {
  static constexpr uint32_t kSeedOffset = 4096;
  static constexpr uint32_t kMultiplier = 0xCBAC1FED;
  static constexpr uint32_t kMask = 0x3F3F3F3F;
  static constexpr int kMiddle = 126;

  // State j is the seed times this.
  static constexpr uint32_t multiplier(int j) {
    return j == 0 ? kMultiplier : kMultiplier * multiplier(j - 1);
  }
  // The four bytes add up in the highest, without a carry.
  static constexpr int level(uint32_t state) {
    return static_cast<int>((state & kMask) * 0x01010101U >> 24) - kMiddle;
  }
};

// Scales. A group is the weights under one.

// For kernels, which are compiled for each.
enum class ScaleKind {
  kHalfPerGroup,
  kHalfPerSpan,
  kFloatPerRow,
  kFloatPerGroup,
  kPowerPerGroup,
  kE4m3PerGroup
};

constexpr bool has_integer_scales(ScaleKind kind) {
  return kind == ScaleKind::kHalfPerSpan || kind == ScaleKind::kFloatPerRow;
}

// An fp16 for each slice.
struct HalfScales {
  static constexpr ScaleKind kKind = ScaleKind::kHalfPerGroup;
};

// A power of two for each slice, from 2^-128 to 2^127.
struct PowerScales {
  static constexpr ScaleKind kKind = ScaleKind::kPowerPerGroup;
};

// An unsigned 8-bit float, times kUnit, for each 16 weights.
struct E4m3Scales {
  static constexpr ScaleKind kKind = ScaleKind::kE4m3PerGroup;
  static constexpr int kGroupWeights = 16;
  static constexpr float kUnit = 0.5F;
};

// first + step * code, or else an entry of an ascending table, for each group of 16 or 32. They all
// fit an int8.
struct IntegerScales {
  int group_weights = 0;
  int first = 0;
  int step = 1;
  int count = 0;
  const int8_t* table = nullptr;
  bool has_table = false;
  float unit = 1;  // What every one is multiplied by.

  static constexpr IntegerScales tabled(int group_weights, std::span<const int8_t> entries,
                                        float unit = 1) {
    return {group_weights,  entries[0], 0,   static_cast<int>(entries.size()),
            entries.data(), true,       unit};
  }

  constexpr int value(int code) const { return has_table ? table[code] : first + step * code; }
  constexpr int code(int value) const {
    if (has_table) return static_cast<int>(std::find(table, table + count, value) - table);
    return (value - first) / step;
  }
  constexpr int last() const { return value(count - 1); }
};

// Integers, times an fp16 for the span.
struct SpanScales : IntegerScales {
  static constexpr ScaleKind kKind = ScaleKind::kHalfPerSpan;
};

// Integers, times a float for the row. Backends hold it as an fp32.
struct RowScales : IntegerScales {
  static constexpr ScaleKind kKind = ScaleKind::kFloatPerRow;
  Element type = Element::kFloat32;
};

// A float for each block of any size, as in the grouped formats of grouped.h. Terms repeat one for
// each slice that it serves.
struct FloatScales {
  static constexpr ScaleKind kKind = ScaleKind::kFloatPerGroup;
  Element type = Element::kFloat16;
  int weights = 0;  // Each aligned range of this many, up to a span, has the same terms.
};

// Offsets, one for each group.

struct NoOffsets {};

// A bit says whether `amount` is added to the group's levels.
struct GroupShift {
  int amount = 0;
};

// The same, with a bit for each octet.
struct OctetShift {
  int amount = 0;
};

// An fp16 comes off the group's weights.
struct HalfMinimums {};

// An integer up to `largest`, times an fp16 for the span, comes off the group's weights.
struct IntegerMinimums {
  int largest = 0;
};

// The group has its own zero code.
struct ZeroPoints {};

template <class Part, class... Kinds>
concept OneOf = (std::same_as<Part, Kinds> || ...);

// The parts that go together. No other Coding compiles.
// clang-format off
template <class L, class S, class O>
concept Combination =
    (OneOf<L, UniformLevels> && OneOf<S, HalfScales> && OneOf<O, NoOffsets, HalfMinimums>) ||
    (OneOf<L, UniformLevels> && OneOf<S, SpanScales> && OneOf<O, NoOffsets, IntegerMinimums>) ||
    (OneOf<L, UniformLevels> && OneOf<S, RowScales> && OneOf<O, NoOffsets>) ||
    (OneOf<L, UniformLevels> && OneOf<S, FloatScales> && OneOf<O, NoOffsets, ZeroPoints>) ||
    (OneOf<L, LevelTable> && OneOf<S, HalfScales, PowerScales, E4m3Scales> && OneOf<O, NoOffsets>) ||
    (OneOf<L, LevelTable> && OneOf<S, SpanScales, RowScales> && OneOf<O, NoOffsets, GroupShift>) ||
    (OneOf<L, Codebook> && OneOf<S, SpanScales, RowScales> && OneOf<O, NoOffsets, GroupShift, OctetShift>) ||
    (OneOf<L, Trellis> && OneOf<S, RowScales> && OneOf<O, NoOffsets>) ||
    (OneOf<L, RealLevels> && OneOf<S, FloatScales> && OneOf<O, NoOffsets>);
// clang-format on

class Coding {
 public:
  // That of a format of plain floats, which has no codes and no groups.
  constexpr Coding() = default;

  template <class L, class S, class O = NoOffsets>
  requires Combination<L, S, O>
  constexpr Coding(Codes codes, L levels, S scales, O offsets = {})
      : codes_(codes),
        group_weights_(kSliceWeights),
        scale_kind_(S::kKind),
        parts_(levels, scales, offsets) {
    if constexpr (std::derived_from<S, IntegerScales>) group_weights_ = scales.group_weights;
    if constexpr (std::same_as<S, E4m3Scales>) group_weights_ = S::kGroupWeights;
  }

  template <class Part>
  constexpr bool has() const {
    return std::holds_alternative<Part>(std::get<Holder<Part>>(parts_));
  }
  // A part that it lacks comes back with its defaults, which have no effect: a shift of 0, say.
  template <class Part>
  constexpr Part get() const {
    return has<Part>() ? std::get<Part>(std::get<Holder<Part>>(parts_)) : Part{};
  }

  constexpr int code_bits() const { return codes_.bits; }
  constexpr int last_code() const { return (1 << codes_.bits) - 1; }
  constexpr int code_weights() const { return codes_.weights; }
  constexpr bool has_codewords() const { return codes_.weights > 1; }
  constexpr Signs signs() const { return codes_.signs; }
  constexpr bool has_signs() const { return codes_.signs != Signs::kNone; }
  // What the codes and signs take, without the scales.
  constexpr double code_bits_per_weight() const {
    const double sign_bits = signs() == Signs::kEven ? 7.0 / 8 : has_signs() ? 1 : 0;
    return static_cast<double>(codes_.bits) / codes_.weights + sign_bits;
  }

  // These five are for codes that name one level each.
  constexpr bool has_table() const { return has<LevelTable>() || has<RealLevels>(); }
  // The levels as integers. Empty if they are uniform.
  constexpr std::span<const int8_t> table() const {
    return has<RealLevels>() ? get<RealLevels>().rounded : get<LevelTable>().entries;
  }
  constexpr int zero_code() const { return get<UniformLevels>().zero_code; }
  constexpr int level_step() const { return get<UniformLevels>().step; }
  constexpr int level(int code) const {
    return has_table() ? table()[code] : level_step() * code - zero_code();
  }

  // In size, with any shift.
  constexpr int largest_level() const {
    if (has<Trellis>()) return Trellis::kMiddle;
    if (has<UniformLevels>()) return std::max(zero_code(), level(last_code()));
    const std::span<const int8_t> levels = has<Codebook>() ? get<Codebook>().letters : table();
    return std::max(-std::ranges::min(levels), std::ranges::max(levels) + shift());
  }

  // Of the groups that Terms have.
  constexpr int group_weights() const { return group_weights_; }
  constexpr ScaleKind scale_kind() const { return scale_kind_; }
  constexpr bool has_integer_scales() const { return tileq::has_integer_scales(scale_kind_); }
  constexpr IntegerScales integer_scales() const {
    if (has<RowScales>()) return get<RowScales>();
    return get<SpanScales>();
  }
  // Without Terms::scale.
  constexpr float group_scale(const Terms& terms, int group) const {
    if (!has_integer_scales()) return terms.float_scales[group];
    const IntegerScales scales = integer_scales();
    return scales.unit * static_cast<float>(scales.value(terms.scale_codes[group]));
  }

  constexpr int shift() const { return get<GroupShift>().amount + get<OctetShift>().amount; }
  // How many weights each of Terms::shifted serves.
  constexpr int shift_weights() const { return has<OctetShift>() ? kOctetWeights : group_weights_; }
  constexpr bool has_minimums() const { return has<HalfMinimums>() || has<IntegerMinimums>(); }
  constexpr float minimum(const Terms& terms, int group) const {
    if (has<HalfMinimums>()) return terms.float_minimums[group];
    return terms.minimum_scale * static_cast<float>(terms.minimums[group]);
  }

 private:
  using Levels = std::variant<UniformLevels, LevelTable, RealLevels, Codebook, Trellis>;
  using Scales =
      std::variant<HalfScales, PowerScales, E4m3Scales, SpanScales, RowScales, FloatScales>;
  using Offsets =
      std::variant<NoOffsets, GroupShift, OctetShift, HalfMinimums, IntegerMinimums, ZeroPoints>;

  template <class Part>
  using Holder = std::conditional_t<
      std::is_constructible_v<Levels, Part>, Levels,
      std::conditional_t<std::is_constructible_v<Scales, Part>, Scales, Offsets>>;

  Codes codes_{};
  // These two follow from the scales, and inner loops read them.
  int group_weights_ = 0;
  ScaleKind scale_kind_ = ScaleKind::kHalfPerGroup;
  std::tuple<Levels, Scales, Offsets> parts_{};
};

}  // namespace tileq
