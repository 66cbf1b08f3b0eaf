#include "quants/formats/grouped.h"

#include <cmath>

#include "base/arithmetic.h"
#include "base/half.h"
#include "quants/decode.h"
#include "quants/encode.h"

namespace tileq {
namespace {

// Eight fields are kBits bytes. Halving three times moves each to a byte of its own, or back.
template <int kBits>
struct Octet {
  static constexpr uint64_t kFours = (uint64_t{1} << (4 * kBits)) - 1;
  static constexpr uint64_t kPairs = ((uint64_t{1} << (2 * kBits)) - 1) * 0x0000000100000001;
  static constexpr uint64_t kOnes = ((uint64_t{1} << kBits) - 1) * 0x0001000100010001;

  static uint64_t spread(uint64_t word) {
    word = (word & kFours) | (word >> (4 * kBits) & kFours) << 32;
    word = (word & kPairs) | (word >> (2 * kBits) & kPairs) << 16;
    return (word & kOnes) | (word >> kBits & kOnes) << 8;
  }
  static uint64_t squeeze(uint64_t word) {
    word = (word & kOnes) | (word >> 8 & kOnes) << kBits;
    word = (word & kPairs) | (word >> 16 & kPairs) << (2 * kBits);
    return (word & kFours) | (word >> 32 & kFours) << (4 * kBits);
  }
};

template <int kBits, bool kPack>
void move_fields(const uint8_t* from, size_t count, uint8_t* to) {
  const auto move = [&](size_t fields) {
    const size_t packed = (fields * kBits + 7) / 8;
    uint64_t word = 0;
    std::memcpy(&word, from, kPack ? fields : packed);
    word = kPack ? Octet<kBits>::squeeze(word) : Octet<kBits>::spread(word);
    std::memcpy(to, &word, kPack ? packed : fields);
    from += kPack ? fields : packed;
    to += kPack ? packed : fields;
  };
  for (; count >= 8; count -= 8) move(8);
  if (count > 0) move(count);
}

template <bool kPack>
void move_fields(const uint8_t* from, int bits, size_t count, uint8_t* to) {
  if (bits == 2) move_fields<2, kPack>(from, count, to);
  if (bits == 3) move_fields<3, kPack>(from, count, to);
  if (bits == 4) move_fields<4, kPack>(from, count, to);
  if (bits == 8) std::memcpy(to, from, count);
}

// The part of a row that is group g.
template <class Span>
auto group_of(const Format& format, Span&& row, size_t g) {
  const auto rest = std::span(row).subspan(g * format.block_weights);
  return rest.first(std::min<size_t>(format.block_weights, rest.size()));
}

uint8_t nearest_code(const Coding& coding, float level, int zero) {
  const std::span<const float> levels = coding.get<RealLevels>().exact;
  if (levels.empty()) {
    return static_cast<uint8_t>(
        std::clamp<int64_t>(std::lrint(level) + zero, 0, coding.last_code()));
  }
  const auto distance = [&](float candidate) { return std::fabs(candidate - level); };
  return static_cast<uint8_t>(std::ranges::min_element(levels, {}, distance) - levels.begin());
}

}  // namespace

void unpack_fields(const uint8_t* bytes, int bits, std::span<uint8_t> fields) {
  move_fields<false>(bytes, bits, fields.size(), fields.data());
}

void pack_fields(std::span<const uint8_t> fields, int bits, uint8_t* bytes) {
  move_fields<true>(fields.data(), bits, fields.size(), bytes);
}

GroupedRow::GroupedRow(const Format& format, int64_t row_weights)
    : codes(row_weights),
      scales(ceil_div(row_weights, format.block_weights)),
      zeros(scales.size(), static_cast<uint8_t>(format.coding.zero_code())) {}

void GroupedRow::read(const Format& format, const uint8_t* row) {
  const Coding& coding = format.coding;
  const int header = format.group_header_bytes();
  for (size_t g = 0; g < scales.size(); ++g) {
    const uint8_t* block = row + g * format.block_bytes;
    scales[g] = load_float(coding.get<FloatScales>().type, block);
    if (coding.has<ZeroPoints>()) zeros[g] = block[header - 1] & coding.last_code();
    unpack_fields(block + header, coding.code_bits(), group_of(format, codes, g));
  }
}

void GroupedRow::write(const Format& format, uint8_t* row) const {
  const Coding& coding = format.coding;
  const int header = format.group_header_bytes();
  for (size_t g = 0; g < scales.size(); ++g) {
    uint8_t* block = row + g * format.block_bytes;
    store_float(coding.get<FloatScales>().type, scales[g], block);
    if (coding.has<ZeroPoints>()) block[header - 1] = zeros[g];
    pack_fields(group_of(format, codes, g), coding.code_bits(), block + header);
  }
}

void GroupedRow::decode(const Format& format, std::span<float> out) const {
  for (size_t g = 0; g < scales.size(); ++g) {
    decode_group(format.coding, scales[g], zeros[g], group_of(format, codes, g).data(),
                 group_of(format, out, g));
  }
}

void GroupedRow::round(const Format& format, std::span<const float> weights) {
  const Coding& coding = format.coding;
  for (size_t g = 0; g < scales.size(); ++g) {
    const auto group = group_of(format, weights, g);
    const float low = std::min(std::ranges::min(group), 0.0F);
    const float high = std::max(std::ranges::max(group), 0.0F);
    const auto steps = static_cast<float>(coding.last_code());
    const float largest = std::max(high, -low);
    const float range = coding.has<ZeroPoints>() ? high - low : 2 * largest;
    scales[g] =
        rounded_to(coding.get<FloatScales>().type, coding.has_table() ? largest : range / steps);
    const float inverse = std::isnormal(scales[g]) ? 1 / scales[g] : 0;
    if (coding.has<ZeroPoints>()) zeros[g] = nearest_code(coding, -low * inverse, 0);
    std::ranges::transform(group, group_of(format, codes, g).begin(), [&](float weight) {
      return nearest_code(coding, weight * inverse, zeros[g]);
    });
  }
}

Terms formats::read_grouped_terms(const Format& format, const uint8_t* row, int64_t first,
                                  int count) {
  const Coding& coding = format.coding;
  const auto scales = coding.get<FloatScales>();
  const int header = format.group_header_bytes();
  Terms terms;
  for (int j = 0; j < count; j += scales.weights) {
    const uint8_t* block = row + (first + j) / format.block_weights * format.block_bytes;
    const int length = std::min(scales.weights, count - j);
    const int slices = length / kSliceWeights;
    std::fill_n(&terms.float_scales[j / kSliceWeights], slices, load_float(scales.type, block));
    std::fill_n(
        &terms.zeros[j / kSliceWeights], slices,
        coding.has<ZeroPoints>() ? block[header - 1] & coding.last_code() : coding.zero_code());
    unpack_fields(block + header + (first + j) % format.block_weights * coding.code_bits() / 8,
                  coding.code_bits(), std::span(terms.codes).subspan(j, length));
  }
  return terms;
}

}  // namespace tileq
