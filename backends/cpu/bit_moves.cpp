#include "backends/cpu/bit_moves.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "base/half.h"
#include "quants/decode.h"

namespace tileq::cpu {
namespace {

using Bytes = std::vector<uint8_t>;

uint32_t low_bits(int count) { return count == 32 ? ~0U : (1U << count) - 1; }

// Of the first row.
uint32_t field_value(const Bytes& panel, int at, int bits) {
  uint32_t value = 0;
  std::memcpy(&value, &panel[at], (bits + 7) / 8);
  return value & low_bits(bits);
}

// What the plain packer makes of a span's bytes.
class Oracle {
 public:
  Oracle(const Format& format, int count)
      : format_(format), levels_(format.coding, false), count_(count), zeros_(terms(Bytes(bytes()))) {}

  int bytes() const { return static_cast<int>(format_.row_bytes(count_)) - format_.row_header_bytes(); }
  Terms terms(Bytes span) const {
    span.insert(span.begin(), format_.row_header_bytes(), 0);
    return format_.read_terms(span.data(), 0, count_);
  }
  // Of two rows, where the other one's bytes are zeros.
  Bytes panel(const Bytes& span, int row) const {
    std::array rows = {zeros_, zeros_};
    rows.at(row) = terms(span);
    const int at = levels_.layout.row_panels_at();
    Bytes block(at + levels_.layout.row_panel_bytes(count_, levels_.float_groups.bytes));
    pack_panel(levels_, rows, 0, 0, count_, block.data());
    return {block.begin() + at, block.end()};
  }

 private:
  const Format& format_;
  Levels levels_;
  int count_;
  Terms zeros_;
};

std::vector<int> differing_bits(const Bytes& a, const Bytes& b) {
  std::vector<int> bits;
  for (size_t at = 0; at < a.size(); at += 8) {
    for (auto left = load_as<uint64_t>(&a[at]) ^ load_as<uint64_t>(&b[at]); left != 0; left &= left - 1)
      bits.push_back(static_cast<int>(8 * at) + std::countr_zero(left));
  }
  return bits;
}

struct Place {
  int bits;
  int at;

  // Wide fields come first, since only they care where a window starts.
  bool operator<(const Place& other) const { return std::pair(-bits, at) < std::pair(-other.bits, other.at); }
};

// For each field, its value when one bit of the span is set, by that bit. A field's width is the
// distance from the first row's to the second's.
using Responses = std::map<Place, std::map<int, uint32_t>>;

std::optional<Responses> probe(const Oracle& oracle, const Bytes& blank) {
  Responses responses;
  for (int source = 0; source < 8 * oracle.bytes(); ++source) {
    Bytes span(oracle.bytes());
    span[source / 8] = static_cast<uint8_t>(1 << source % 8);
    const Bytes panel = oracle.panel(span, 0);
    const std::vector<int> first = differing_bits(panel, blank);
    const std::vector<int> second = differing_bits(oracle.panel(span, 1), blank);
    if (first.size() != second.size()) return {};
    for (size_t i = 0; i < first.size(); ++i) {
      const int bits = second[i] - first[i];
      if (bits != 1 && bits != 8 && bits != 16 && bits != 32) return {};
      const int at = first[i] / bits * bits / 8;
      responses[{bits, at}][source] = field_value(panel, at, bits);
    }
  }
  return responses;
}

int byte_of_word(const BitMoves& moves, int word) {
  return moves.windows[word / BitMoves::kWindowWords] + 4 * (word % BitMoves::kWindowWords);
}

// One that has the span's byte `first`, and if it can, all up to `last`.
int word_for(BitMoves& moves, int first, int last, int span_bytes) {
  const int words = BitMoves::kWindowWords * static_cast<int>(moves.windows.size());
  for (int word = 0; word < words; ++word) {
    const int byte = byte_of_word(moves, word);
    if (byte <= first && std::min(last, first + 3) < byte + 4) return word;
  }
  const int latest = span_bytes - 4 * BitMoves::kWindowWords;
  int start = first;
  while (start > latest) start -= 4;
  if (start < 0 || start + 4 * BitMoves::kWindowWords <= first) start = std::min(first, latest);
  moves.windows.push_back(start);
  return words + (first - start) / 4;
}

// Bits that travel the same distance share a move, if one word has them.
void add_field(BitMoves& moves, Place place, uint32_t blank,
               const std::map<int, uint32_t>& responses, int span_bytes) {
  const auto added = [&](uint32_t value) { return (value - blank) & low_bits(place.bits); };
  const bool adds = std::ranges::all_of(
      responses, [&](const auto& each) { return std::has_single_bit(added(each.second)); });
  std::map<int, std::vector<int>> sources_by_distance;
  for (const auto& [source, value] : responses) {
    for (uint32_t left = adds ? added(value) : value ^ blank; left != 0; left &= left - 1)
      sources_by_distance[std::countr_zero(left) - source].push_back(source);
  }
  const size_t before = moves.moves.size();
  for (const auto& [distance, sources] : sources_by_distance) {
    for (auto next = sources.begin(); next != sources.end();) {
      const int word = word_for(moves, *next / 8, sources.back() / 8, span_bytes);
      const int first_bit = 8 * byte_of_word(moves, word);
      uint32_t mask = 0;
      for (; next != sources.end() && *next < first_bit + 32; ++next) mask |= 1U << (*next + distance);
      moves.moves.push_back({word, distance + first_bit, mask});
    }
  }
  moves.fields.push_back({place.at, place.bits, static_cast<int32_t>(moves.moves.size() - before),
                          adds ? 0 : blank, adds ? blank : 0});
}

bool reproduces(const BitMoves& moves, const Bytes& span, const Bytes& panel) {
  const BitMoves::Move* move = moves.moves.data();
  int64_t covered = 0;
  for (const BitMoves::Field& field : moves.fields) {
    uint32_t value = field.flip;
    for (const auto* end = move + field.moves; move != end; ++move) {
      const auto word = load_as<uint32_t>(&span[byte_of_word(moves, move->word)]);
      value ^= (move->shift >= 0 ? word << move->shift : word >> -move->shift) & move->mask;
    }
    if (((value + field.addend) & low_bits(field.bits)) != field_value(panel, field.at, field.bits))
      return false;
    covered += field.bits * kPanelRows / 8;
  }
  return covered == std::ssize(panel);
}

std::optional<BitMoves> derive(const Format& format, int count) {
  if (!format.is_coded() || format.coding.has_codewords() ||
      kSpanWeights % format.block_weights != 0 || count % format.block_weights != 0) {
    return {};
  }
  const Oracle oracle(format, count);
  if (oracle.bytes() < 4 * BitMoves::kWindowWords) return {};
  const Bytes blank = oracle.panel(Bytes(oracle.bytes()), 0);
  const std::optional<Responses> responses = probe(oracle, blank);
  if (!responses) return {};
  BitMoves moves;
  for (const auto& [place, own] : *responses)
    add_field(moves, place, field_value(blank, place.at, place.bits), own, oracle.bytes());
  if (moves.windows.size() > BitMoves::kMostWindows) return {};

  constexpr int kTrials = 200;
  std::minstd_rand random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every process must agree.
  Bytes span(oracle.bytes());
  for (int trial = 0; trial < kTrials; ++trial) {
    for (uint8_t& byte : span) byte = static_cast<uint8_t>(random() >> 8);
    if (is_finite(oracle.terms(span)) && !reproduces(moves, span, oracle.panel(span, 0))) return {};
  }
  return moves;
}

}  // namespace

const BitMoves* find_bit_moves(const Format& format, int count) {
  static std::mutex mutex;
  static std::map<std::pair<const Format*, int>, std::optional<BitMoves>> known;
  const std::lock_guard lock(mutex);
  const std::pair key(&format, count);
  if (!known.contains(key)) known.emplace(key, derive(format, count));
  const std::optional<BitMoves>& moves = known.at(key);
  return moves ? &*moves : nullptr;
}

}  // namespace tileq::cpu
