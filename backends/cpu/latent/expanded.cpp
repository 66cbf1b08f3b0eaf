#include <algorithm>

#include "backends/cpu/latent/forms.h"

namespace tileq::cpu {
namespace {

static_assert(kBlockRows == kBlockLanes);

constexpr int64_t kItemBlocks = 16;  // Of queries.
constexpr int64_t kMatrixBlocks = kMaxHeadSize / kBlockLanes;

// A matrix that makes a key or a value of a latent, with a lane for each of its results.
class Expander {
 public:
  Expander(int64_t size, int64_t latent_size, Room& room) : size_(size) {
    for (int64_t b = 0; b * kBlockLanes < size; ++b) blocks_[b] = PackedLanes(latent_size, room);
  }

  // They come in order.
  void put(int64_t row, const float* weights, int64_t stride) const {
    const PackedLanes& block = blocks_[row / kBlockLanes];
    const int64_t lane = row % kBlockLanes;
    block.put(lane, weights, stride);
    if (row == size_ - 1) block.clear(lane + 1, padded(lane + 1));
  }

  void apply(const PackedRows& latents, KeyTile& tile, float* out, int64_t stride) const {
    for (int64_t first = 0; first < size_; first += kBlockLanes) {
      latents.multiply(tile.slots(), blocks_[first / kBlockLanes],
                       std::min<int64_t>(kBlockLanes, padded(size_) - first), out + first, stride,
                       false, tile.upcoming());
    }
  }

 private:
  int64_t size_;
  std::array<PackedLanes, kMatrixBlocks> blocks_{};
};

}  // namespace

struct ExpandedForm::Workspace {
  Workspace(const ExpandedForm& form, Room& room)
      : latents(form.settings_.latent_size, room),
        keys(form.sizes_.plain, form.settings_.latent_size, room),
        values(form.sizes_.value, form.settings_.latent_size, room),
        tile(form.sizes_, form.settings_.latent_size, room),
        stride(padded(std::max(form.sizes_.plain, form.sizes_.value))),
        key_rows(room.take(kTileSlots * stride)),
        value_rows(room.take(kTileSlots * stride)),
        block_room(room.take_bytes(std::max(form.keys_->span_bytes(), form.values_->span_bytes()))),
        decoded(room.take(std::max(form.keys_->blocks() * form.sizes_.plain, latents.size) *
                          kBlockRows)),
        weights(room.take(form.keys_->blocks() * kBlockRows)) {
    for (QueryBlock& block : blocks) block = QueryBlock(form.sizes_, room);
  }

  PackedRows latents;
  Expander keys;
  Expander values;
  KeyTile tile;
  int64_t stride;
  float* key_rows;
  float* value_rows;
  uint8_t* block_room;
  float* decoded;
  float* weights;  // Those that make one value of a key.
  std::array<QueryBlock, kItemBlocks> blocks;
};

ExpandedForm::ExpandedForm(const LatentSettings& settings, std::shared_ptr<const Matrix> keys,
                           std::shared_ptr<const Matrix> values, const Kernels& kernels)
    : settings_(settings),
      sizes_{keys->columns(), settings.turned_size, values->rows()},
      keys_(std::move(keys)),
      values_(std::move(values)),
      kernels_(&kernels) {}

int64_t ExpandedForm::room_bytes() const {
  Room room(nullptr, settings_.kernels);
  const Workspace measured(*this, room);
  return room.used();
}

// It counts multiply-adds for each head. With DeepSeek's sizes, 130 to 170 tokens are enough.
bool ExpandedForm::is_faster(const SequencePart& part) const {
  constexpr double kPackingPositions = 128;  // Packing the matrices costs as much as these.
  constexpr double kAbsorbing = 1.5;         // Of an expansion, with the queries' longer journey.
  const auto latent = static_cast<double>(settings_.latent_size);
  const auto expanded = static_cast<double>(sizes_.plain + sizes_.value);
  const double seen = part.position + part.count / 2.0;
  return part.count * (seen * (2 * latent - expanded) + kAbsorbing * latent * expanded) >
         (part.position + part.count + kPackingPositions) * latent * expanded;
}

void ExpandedForm::attend(const Pass& pass, const LatentTokens& tokens) const {
  const int64_t most = round_up(even_part(tokens.count(), kItemBlocks * kBlockLanes), kBlockLanes);
  const int64_t ranges = ceil_div(tokens.count(), most);
  pass.thread.worker.for_each(settings_.heads * ranges, [&](int64_t item) {
    const int64_t first = item % ranges * most;
    attend_item(pass,
                {tokens.cache, tokens.sequence, tokens.position + first,
                 tokens.indices.subspan(first, std::min(most, tokens.count() - first))},
                item / ranges);
  });
}

// As kBlockRows floats for each column.
void ExpandedForm::decode(const Matrix& stack, int64_t block, uint8_t* room, float* out) const {
  for (int64_t first = 0; first < stack.columns(); first += kSpanWeights) {
    const PackedSpan span = stack.span(block, first, room);
    float* to = out + first * kBlockRows;
    if (stack.format().is_coded()) {
      kernels_->unpackers(span.block.levels->layout).to_floats(span.block, span.first, to);
    } else {
      span.block.visit_floats(stack.format().element, [&](const auto& block_floats) {
        kernels_->floats.widen(block_floats.from(span.first), span.count(), to);
      });
    }
  }
}

// The keys' matrix is stored transposed, for queries, so its columns make a key.
void ExpandedForm::pack_matrices(int64_t head, Workspace& own) const {
  const int64_t block_floats = sizes_.plain * kBlockRows;
  for (int64_t b = 0; b < keys_->blocks(); ++b)
    decode(*keys_, head * keys_->blocks() + b, own.block_room, own.decoded + b * block_floats);
  for (int64_t column = 0; column < sizes_.plain; ++column) {
    for (int64_t b = 0; b < keys_->blocks(); ++b) {
      std::copy_n(own.decoded + b * block_floats + column * kBlockRows, kBlockRows,
                  own.weights + b * kBlockRows);
    }
    own.keys.put(column, own.weights, 1);
  }
  for (int64_t row = 0; row < sizes_.value; ++row) {
    if (row % kBlockRows == 0)
      decode(*values_, head * values_->blocks() + row / kBlockRows, own.block_room, own.decoded);
    own.values.put(row, own.decoded + row % kBlockRows, kBlockRows);
  }
}

void ExpandedForm::attend_item(const Pass& pass, const LatentTokens& tokens, int64_t head) const {
  Room room(pass.thread.room, settings_.kernels);
  Workspace own(*this, room);
  pack_matrices(head, own);
  const auto index_of = [&](int64_t token) {
    return tokens.indices[std::min(token, tokens.count() - 1)] * settings_.heads + head;
  };
  // One head's vectors lie a whole row apart, further than the hardware looks ahead.
  const auto fetch = [&](const float* rows, int64_t size, int64_t token) {
    constexpr int64_t kAhead = 4;
    for (int64_t i = 0; i < size; i += 16)
      __builtin_prefetch(rows + index_of(token + kAhead) * size + i);
    return index_of(token) * size;
  };
  for (int64_t token = 0; token < tokens.count(); ++token) {
    own.blocks[token / kBlockLanes].add(pass.in[0] + fetch(pass.in[0], sizes_.plain, token),
                                        pass.in[1] + fetch(pass.in[1], sizes_.turned, token),
                                        settings_.scale, tokens.position + token);
  }
  const auto blocks = std::span(own.blocks).first(ceil_div(tokens.count(), kBlockLanes));
  for (QueryBlock& block : blocks) block.close();

  for (int64_t first = 0; first < tokens.end(); first += kTileSlots) {
    own.tile.load(tokens.cache, tokens.sequence, first, tokens.end(), own.latents);
    own.keys.apply(own.latents, own.tile, own.key_rows, own.stride);
    own.values.apply(own.latents, own.tile, own.value_rows, own.stride);
    own.tile.expand(own.key_rows, own.value_rows, own.stride);
    for (const QueryBlock& block : blocks) own.tile.attend(block);
  }
  for (int64_t token = 0; token < tokens.count(); ++token) {
    blocks[token / kBlockLanes].results.write(token % kBlockLanes,
                                              pass.out + fetch(pass.out, sizes_.value, token));
  }
}

}  // namespace tileq::cpu
