#include "backends/cpu/codeword_slices.h"

#include <algorithm>
#include <set>
#include <vector>

#include "backends/cpu/panel.h"
#include "base/half.h"

namespace tileq::cpu {
namespace {

using CodeVector = std::array<uint8_t, kVectorBytes>;

constexpr uint64_t kLowestBits = 0x0101010101010101;

constexpr int64_t place_of(int64_t row, int64_t code) {
  return row / 4 * 16 + code / 2 * 8 + row % 4 * 2 + code % 2;
}

// Of the bytes of Terms::codes from `first` on.
CodeVector code_vector(std::span<const Terms> rows, int64_t first) {
  CodeVector vector{};
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (int code = 0; code < kVectorCodes; code += 2)
      store_as(&vector[place_of(row, code)], load_as<uint16_t>(&rows[row].codes[first + code]));
  }
  return vector;
}

// The product collects the lowest bits of eight bytes in its highest byte.
void store_mask(const CodeVector& vector, int bit, uint8_t* mask) {
  for (size_t i = 0; i < kMaskBytes; ++i) {
    const uint64_t bits = load_as<uint64_t>(&vector[8 * i]) >> bit & kLowestBits;
    mask[i] = static_cast<uint8_t>(bits * 0x0102040810204080 >> 56);
  }
}

// From bit 4 * step + j of a slice's signs, to bit `step` of byte j.
uint32_t sign_lane(uint32_t signs) {
  uint32_t lane = 0;
  for (int j = 0; j < kStepWeights; ++j) {
    uint32_t bits = signs >> j & 0x11111111;
    bits = (bits | bits >> 3) & 0x03030303;
    bits = (bits | bits >> 6) & 0x000F000F;
    lane |= ((bits | bits >> 12) & 0xFF) << (8 * j);
  }
  return lane;
}

uint32_t slice_signs(uint32_t lane) {
  uint32_t signs = 0;
  for (int i = 0; i < kSliceWeights; ++i)
    signs |= (lane >> (i % kStepWeights * 8 + i / kStepWeights) & 1) << i;
  return signs;
}

void renumber(const BookTables& book, CodeVector& low, CodeVector& high) {
  std::array<uint16_t, kVectorBytes> codes;
  for (int i = 0; i < kVectorBytes; ++i) codes[i] = book.panel_codes[low[i] | high[i] << 8];
  for (int i = 0; i < kVectorBytes; ++i) {
    low[i] = static_cast<uint8_t>(codes[i]);
    high[i] = static_cast<uint8_t>(codes[i] >> 8);
  }
}

void pack_code_vector(const Levels& levels, std::span<const Terms> rows, int64_t first_code,
                      int64_t index, uint8_t* slice) {
  const PanelLayout layout = levels.layout;
  const bool has_nibbles = layout.low_bits() == 4;
  CodeVector low = code_vector(rows, first_code);
  CodeVector high = layout.code_bits > 8 ? code_vector(rows, Terms::kHighBytes + first_code) : low;
  if (layout.has_buckets) renumber(*levels.book, low, high);
  if (has_nibbles) {
    uint8_t* both = slice + index / 2 * kVectorBytes;
    for (int i = 0; i < kVectorBytes; ++i)
      both[i] = static_cast<uint8_t>(index % 2 == 0 ? low[i] & 15 : both[i] | low[i] << 4);
  } else {
    store_as(slice + index * kVectorBytes, low);
  }
  uint8_t* to = slice + layout.high_bits_at(index);
  if (layout.high_bits() == 8) return store_as(to, high);
  for (int bit = 0; bit < layout.high_bits(); ++bit, to += kMaskBytes)
    store_mask(high, layout.low_bits() % 8 + bit, to);
}

int read_code(const PanelLayout& layout, const uint8_t* slice, int64_t index, int64_t place) {
  const int bits = layout.low_bits();
  int code = slice[index * bits / 8 * kVectorBytes + place] >> (index * bits % 8);
  code &= (1 << bits) - 1;
  const uint8_t* high = slice + layout.high_bits_at(index);
  if (layout.high_bits() == 8) return code | high[place] << 8;
  for (int bit = 0; bit < layout.high_bits(); ++bit, high += kMaskBytes)
    code |= (high[place / 8] >> (place % 8) & 1) << (bits + bit);
  return code;
}

// In ascending order.
std::vector<uint8_t> distinct(std::span<const uint8_t> bytes) {
  const std::set<uint8_t> set(bytes.begin(), bytes.end());
  return {set.begin(), set.end()};
}

int64_t place_in(const std::vector<uint8_t>& sorted, uint8_t byte) {
  return std::ranges::lower_bound(sorted, byte) - sorted.begin();
}

}  // namespace

BookTables::BookTables(const Coding& coding, int offset) {
  const auto book = coding.get<Codebook>();
  const int weights = coding.code_weights();
  for (size_t digit = 0; digit < book.letters.size(); ++digit) {
    digit_values[digit] = static_cast<uint8_t>(offset + book.letters[digit]);
    digit_values[kMostLetters + digit] =
        static_cast<uint8_t>(offset + (coding.has_signs() ? -1 : 1) * book.letters[digit]);
  }
  for (int odd = 0; odd < 2; ++odd) {
    for (int i = 0; i < 64; ++i) {
      const int digit = weights == kOctetWeights ? i >> (2 * odd) & 3 : i % kMostLetters;
      nibble_values[odd][i] = digit_values[digit + kMostLetters * (i >> (4 + odd) & 1)];
    }
  }
  for (int code = 0; code <= std::max(63, coding.last_code()); ++code) {
    const int codeword = book.codewords[code & coding.last_code()];
    for (int j = 0; j < weights; ++j) {
      const int digit = Codebook::digit(codeword, weights, j);
      if (weights == 2) {
        bytes[j][code] = digit_values[digit];
        continue;
      }
      bytes[j / 2 % 2][code] |= digit << (j % 2 * 4 + j / 4 * 2);
      words[code] |= digit << (j % 4 * 8 + j / 4 * 4);
    }
  }
  if (has_buckets(coding)) fill_buckets(coding.last_code() + 1);
}

void BookTables::fill_buckets(int count) {
  const auto file_bytes = bytes;
  const auto file_words = words;
  const auto firsts = distinct(std::span(file_bytes[0]).first(count));
  const auto seconds = distinct(std::span(file_bytes[1]).first(count));
  std::ranges::copy(firsts, first_bytes.begin());
  std::vector<std::vector<uint16_t>> heaps(kBuckets);  // Of the codes with one second byte.
  for (int code = 0; code < count; ++code)
    heaps[place_in(seconds, file_bytes[1][code])].push_back(static_cast<uint16_t>(code));

  // There are as many heaps as buckets left, so the smallest fits one, and the largest fills it up.
  const auto size = [](const std::vector<uint16_t>& heap) { return heap.size(); };
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    const auto [smallest, largest] = std::ranges::minmax_element(heaps, {}, size);
    for (int code = bucket; code < count; code += kBuckets) {
      const int alias = smallest->empty() ? kBuckets : 0;
      std::vector<uint16_t>& heap = alias == 0 ? *smallest : *largest;
      const uint16_t file_code = heap.back();
      heap.pop_back();
      file_codes[code] = file_code;
      panel_codes[file_code] = static_cast<uint16_t>(code);
      words[code] = file_words[file_code];
      bytes[0][code] = static_cast<uint8_t>(alias + place_in(firsts, file_bytes[0][file_code]));
      bytes[1][alias + bucket] = file_bytes[1][file_code];
    }
    heaps.erase(smallest);
  }
}

void pack_codewords(const Levels& levels, std::span<const Terms> rows, int slices, uint8_t* slice) {
  const PanelLayout layout = levels.layout;
  const int64_t vectors = layout.code_vectors();
  for (int64_t u = 0; u < slices; ++u, slice += layout.slice_bytes()) {
    for (int64_t v = 0; v < vectors; ++v)
      pack_code_vector(levels, rows, (u * vectors + v) * kVectorCodes, v, slice);
    if (!layout.has_signs) continue;
    std::array<uint32_t, kPanelRows> lanes{};
    for (size_t row = 0; row < rows.size(); ++row)
      lanes[row] = load_as<uint32_t>(&rows[row].signs[4 * u]);
    for (uint32_t& lane : lanes) lane = sign_lane(lane);
    store_as(slice + layout.sign_plane_at(), lanes);
  }
}

void unpack_codewords(const Levels& levels, const uint8_t* slice, int slices, int64_t row,
                      Terms& terms) {
  const PanelLayout layout = levels.layout;
  const int codes = kSliceWeights / layout.code_weights;
  for (int u = 0; u < slices; ++u, slice += layout.slice_bytes()) {
    for (int i = 0; i < codes; ++i) {
      const int code = read_code(layout, slice, i / kVectorCodes, place_of(row, i % kVectorCodes));
      terms.set_wide_code(u * codes + i, layout.has_buckets ? levels.book->file_codes[code] : code);
    }
    if (!layout.has_signs) continue;
    store_as(&terms.signs[size_t{4} * u],
             slice_signs(load_as<uint32_t>(slice + layout.sign_plane_at() + 4 * row)));
  }
}

}  // namespace tileq::cpu
