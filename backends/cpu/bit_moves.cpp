#include "backends/cpu/bit_moves.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "base/arithmetic.h"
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
      : format_(format),
        levels_(format.coding, false),
        count_(count),
        zeros_(terms(Bytes(bytes()))) {}

  int bytes() const {
    return static_cast<int>(format_.row_bytes(count_)) - format_.row_header_bytes();
  }
  Terms terms(Bytes span) const {
    span.insert(span.begin(), format_.row_header_bytes(), 0);
    return format_.read_terms(span.data(), 0, count_);
  }
  // Of two rows, where the other one's bytes are zeros.
  Bytes panel(const Bytes& span, int row) const {
    std::array rows = {zeros_, zeros_};
    rows.at(row) = terms(span);
    Bytes row_panel(levels_.layout.row_panel_bytes(count_, levels_.float_groups.bytes));
    pack_panel(levels_, rows, 0, count_, row_panel.data());
    return {row_panel.begin() + levels_.layout.panels_at(), row_panel.end()};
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
    for (auto left = load_as<uint64_t>(&a[at]) ^ load_as<uint64_t>(&b[at]); left != 0;
         left &= left - 1)
      bits.push_back(static_cast<int>(8 * at) + std::countr_zero(left));
  }
  return bits;
}

struct Place {
  int bits;
  int at;

  // Wide fields come first, since only they care where a window starts.
  bool operator<(const Place& other) const {
    return std::pair(-bits, at) < std::pair(-other.bits, other.at);
  }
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

// A field, whose moves name their sources by the byte.
struct Recipe {
  BitMoves::Field field;
  std::vector<BitMoves::Move> moves{};

  int source_bytes() const { return field.bits <= 8 ? 1 : 4; }
};

// Bits that travel the same distance share a move, if one source has them. Words start where a
// field's sources do, so that one mostly serves several moves.
Recipe recipe_of(Place place, uint32_t blank, const std::map<int, uint32_t>& responses) {
  const auto added = [&](uint32_t value) { return (value - blank) & low_bits(place.bits); };
  const bool adds = place.bits == 8 && std::ranges::all_of(responses, [&](const auto& each) {
                      return std::has_single_bit(added(each.second));
                    });
  Recipe recipe{{place.at, place.bits, 0, adds ? 0 : blank, adds ? blank : 0}};
  std::map<std::pair<int, int>, uint32_t> masks;  // By source and shift.
  int from = -recipe.source_bytes();
  for (const auto& [source, value] : responses) {
    if (source / 8 >= from + recipe.source_bytes()) from = source / 8;
    for (uint32_t left = adds ? added(value) : value ^ blank; left != 0; left &= left - 1)
      masks[{from, std::countr_zero(left) - (source - 8 * from)}] |= left & -left;
  }
  for (const auto& [key, mask] : masks) recipe.moves.push_back({key.first, key.second, mask});
  recipe.field.moves = static_cast<int32_t>(masks.size());
  return recipe;
}

bool reproduces(const Recipe& recipe, const Bytes& span, const Bytes& panel) {
  const BitMoves::Field& field = recipe.field;
  uint32_t value = field.flip;
  for (const BitMoves::Move& move : recipe.moves) {
    uint32_t word = 0;
    std::memcpy(&word, &span[move.from], std::min<size_t>(4, span.size() - move.from));
    value ^= (move.shift >= 0 ? word << move.shift : word >> -move.shift) & move.mask;
  }
  return ((value + field.addend) & low_bits(field.bits)) ==
         field_value(panel, field.at, field.bits);
}

// If the first four of the recipes are one.
std::optional<BitMoves::Quad> quad_of(std::span<const Recipe> recipes, int span_bytes) {
  const Recipe& first = recipes[0];
  if (recipes.size() < 4 || recipes[3].field.bits != 32 || first.moves.size() > 2) return {};
  for (int i = 1; i < 4; ++i) {
    const auto follows = [&](const BitMoves::Move& a, const BitMoves::Move& b) {
      return b.from == a.from + 4 * i && b.from + 4 <= span_bytes && b.shift == a.shift &&
             b.mask == a.mask;
    };
    const BitMoves::Field& field = recipes[i].field;
    if (field.at != first.field.at + i * kVectorBytes || field.flip != first.field.flip ||
        !std::ranges::equal(first.moves, recipes[i].moves, follows)) {
      return {};
    }
  }
  const auto [low, high] = std::ranges::minmax(first.moves, {}, &BitMoves::Move::shift);
  const BitMoves::Quad quad{first.field.at, first.field.flip, low, high};
  if (first.moves.size() == 1 ? !quad.is_copy() : low.shift > 0 || high.shift < 0) return {};
  return quad;
}

// Gives the recipes windows, from the lowest source up, and has their moves name places in those.
std::optional<BitMoves::Program> program_of(std::span<const Recipe> recipes, int size,
                                            int span_bytes) {
  BitMoves::Program program;
  std::map<int, int> sources;  // By their first bytes.
  for (const Recipe& recipe : recipes) {
    program.fields.push_back(recipe.field);
    for (const BitMoves::Move& move : recipe.moves) {
      // A short field at the end of the span lies higher in an earlier word.
      const int excess = std::max(0, move.from + size - span_bytes);
      program.moves.push_back({move.from - excess, move.shift - 8 * excess, move.mask});
      sources[move.from - excess] = 0;
    }
  }
  std::vector<int32_t>& windows = program.windows;
  for (auto& [from, source] : sources) {
    auto window = std::ranges::find_if(windows, [size, from = from](int start) {
      return start <= from && from < start + BitMoves::kWindowBytes && (from - start) % size == 0;
    });
    if (window == windows.end()) {
      const int back = std::max(0, from + BitMoves::kWindowBytes - span_bytes);
      window = windows.insert(window, from - static_cast<int>(round_up(back, size)));
    }
    if (*window < 0 || windows.size() > BitMoves::kMostWindows) return {};
    source =
        (static_cast<int>(window - windows.begin()) * BitMoves::kWindowBytes + from - *window) /
        size;
  }
  for (BitMoves::Move& move : program.moves) move.from = sources.at(move.from);
  return program;
}

std::optional<BitMoves> arrange(std::span<const Recipe> recipes, int span_bytes) {
  std::vector<BitMoves::Quad> quads;
  std::vector<Recipe> wide;
  std::vector<Recipe> narrow;
  while (!recipes.empty()) {
    const auto quad = quad_of(recipes, span_bytes);
    if (quad) quads.push_back(*quad);
    if (!quad) (recipes[0].source_bytes() == 1 ? narrow : wide).push_back(recipes[0]);
    recipes = recipes.subspan(quad ? 4 : 1);
  }
  const auto words = program_of(wide, 4, span_bytes);
  const auto bytes = program_of(narrow, 1, span_bytes);
  if (!words || !bytes) return {};
  return BitMoves{quads, *words, *bytes};
}

std::optional<BitMoves> derive(const Format& format, int count) {
  if (!format.is_coded() || format.coding.has_codewords() ||
      kSpanWeights % format.block_weights != 0 || count % format.block_weights != 0) {
    return {};
  }
  const Oracle oracle(format, count);
  if (oracle.bytes() < BitMoves::kWindowBytes) return {};
  const Bytes blank = oracle.panel(Bytes(oracle.bytes()), 0);
  const std::optional<Responses> responses = probe(oracle, blank);
  if (!responses) return {};
  std::vector<Recipe> recipes;
  int64_t covered = 0;
  for (const auto& [place, own] : *responses) {
    recipes.push_back(recipe_of(place, field_value(blank, place.at, place.bits), own));
    covered += place.bits * kPanelRows / 8;
  }
  // A short span may leave the places of its missing scales alone.
  if (count == kSpanWeights && covered != std::ssize(blank)) return {};

  constexpr int kTrials = 100;
  std::minstd_rand random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every process must agree.
  Bytes span(oracle.bytes());
  for (int trial = 0; trial < kTrials; ++trial) {
    for (uint8_t& byte : span) byte = static_cast<uint8_t>(random() >> 8);
    if (!is_finite(oracle.terms(span))) continue;
    const Bytes panel = oracle.panel(span, 0);
    if (!std::ranges::all_of(recipes,
                             [&](const Recipe& each) { return reproduces(each, span, panel); }))
      return {};
  }
  return arrange(recipes, oracle.bytes());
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
