#include "ggml/state.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/half.h"
#include "ggml/checksums.h"

namespace tileq {
namespace {

constexpr std::array kMagic = {'T', 'Q', 'S', 'Q'};
constexpr uint32_t kVersion = 1;

// A saved sequence is this, each layer's bytes, and then the XXH3 hash of all that.
struct Header {
  std::array<char, 4> magic;
  uint32_t version;
  uint64_t model;
  CacheType keys;
  CacheType values;
  Extent extent;
};
static_assert(sizeof(Header) == 40);

constexpr int64_t kHashBytes = sizeof(uint64_t);

uint64_t hash_of(const uint8_t* bytes, int64_t count) {
  Hasher hasher;
  hasher.add(bytes, count);
  return hasher.hash();
}

Header read_header(std::span<const uint8_t> bytes) {
  const int64_t hashed = std::ssize(bytes) - kHashBytes;
  if (hashed < int64_t{sizeof(Header)} || load_as<Header>(bytes.data()).magic != kMagic) {
    fail("these ", bytes.size(), " bytes are not a saved sequence");
  }
  const auto header = load_as<Header>(bytes.data());
  if (header.version != kVersion) {
    fail("the sequence was saved in form ", header.version, ", but this tileq reads ", kVersion);
  }
  if (load_as<uint64_t>(&bytes[hashed]) != hash_of(bytes.data(), hashed)) {
    fail("the saved sequence is cut short or damaged: it does not match its checksum");
  }
  return header;
}

}  // namespace

State::State(LayerStates layers, const Limits& limits, uint64_t model)
    : layers_(std::move(layers)), limits_(limits), model_(model), extents_(limits.sequences) {}

Extent State::extent(int64_t sequence) const {
  if (sequence < 0 || sequence >= limits_.sequences) {
    fail("sequence ", sequence, " is not one of ", limits_.sequences);
  }
  return extents_[sequence];
}

bool State::is_recurrent() const { return std::ranges::any_of(layers_, &LayerState::is_recurrent); }

void State::check_return(int64_t sequence, int64_t length) const {
  if (const int64_t earliest = extent(sequence).earliest; length > 0 && length < earliest) {
    if (is_recurrent()) {
      fail("sequence ", sequence, " cannot go back to position ", length,
           ", since recurrent layers keep only their latest state; it can go on from ", earliest,
           ", or start again from 0");
    }
    fail("sequence ", sequence, " cannot go back to position ", length,
         ", since a sliding window has forgotten what came before; it can go back to ", earliest,
         ", or start again from 0");
  }
}

Extent State::grown(Extent extent, int64_t length) const {
  extent.length = length;
  for (const auto& layer : layers_)
    extent.earliest = std::max(extent.earliest, layer->earliest(length));
  return extent;
}

void State::cut(int64_t sequence, int64_t length) {
  const Extent old = extent(sequence);
  if (length < 0 || length > old.length) {
    fail("sequence ", sequence, " has ", old.length, " tokens, so it cannot be cut to ", length);
  }
  check_return(sequence, length);
  extents_[sequence] = {length, length == 0 ? 0 : old.earliest};
}

void State::advance(std::span<const SequencePart> parts) {
  if (layers_.empty()) return;
  for (const SequencePart& part : parts) {
    if (const int64_t length = extents_[part.sequence].length; part.position > length) {
      fail("a batch at position ", part.position, " leaves a gap, since ",
           limits_.sequences == 1 ? "the sequence" : concat("sequence ", part.sequence),
           " so far has ", length, " tokens");
    }
    check_return(part.sequence, part.position);
  }
  for (const SequencePart& part : parts) {
    cut(part.sequence, part.position);
    extents_[part.sequence] = grown(extents_[part.sequence], part.position + part.count);
  }
}

void State::copy(int64_t from, int64_t to) {
  const Extent source = extent(from);
  if (from == to) return;
  cut(to, 0);  // In case a device fails half way.
  for (const auto& layer : layers_) layer->copy(from, to, source);
  extents_[to] = source;
}

int64_t State::saved_bytes(Extent extent) const {
  int64_t bytes = int64_t{sizeof(Header)} + kHashBytes;
  for (const auto& layer : layers_) bytes += layer->saved_bytes(extent);
  return bytes;
}

int64_t State::saved_bytes(int64_t sequence) const { return saved_bytes(extent(sequence)); }

void State::save(int64_t sequence, uint8_t* out) const {
  const Extent own = extent(sequence);
  store_as(out, Header{kMagic, kVersion, model_, limits_.keys, limits_.values, own});
  int64_t at = sizeof(Header);
  for (const auto& layer : layers_) {
    layer->save(sequence, own, out + at);
    at += layer->saved_bytes(own);
  }
  store_as(out + at, hash_of(out, at));
}

std::vector<uint8_t> State::save(int64_t sequence) const {
  std::vector<uint8_t> bytes(saved_bytes(sequence));
  save(sequence, bytes.data());
  return bytes;
}

void State::load(int64_t sequence, std::span<const uint8_t> bytes) {
  const Header header = read_header(bytes);
  const Extent saved = header.extent;
  if (header.model != model_) fail("the sequence was saved by another model");
  if (header.keys != limits_.keys || header.values != limits_.values) {
    fail("the sequence was saved with ", cache_type_name(header.keys), " keys and ",
         cache_type_name(header.values), " values, but this cache has ",
         cache_type_name(limits_.keys), " and ", cache_type_name(limits_.values));
  }
  if (saved.length > limits_.context) {
    fail("the saved sequence has ", saved.length, " tokens, but the context is ", limits_.context);
  }
  if (saved.earliest < 0 || saved.earliest > saved.length ||
      saved_bytes(saved) != std::ssize(bytes)) {
    fail("the saved sequence is damaged: ", bytes.size(), " bytes are not ", saved.length,
         " tokens of this model");
  }
  cut(sequence, 0);
  int64_t at = sizeof(Header);
  for (const auto& layer : layers_) {
    layer->load(sequence, saved, &bytes[at]);
    at += layer->saved_bytes(saved);
  }
  extents_[sequence] = grown(saved, saved.length);
}

}  // namespace tileq
