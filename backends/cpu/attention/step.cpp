// Causal attention, a tile of 64 positions at a time, with the softmax kept up to date as it goes.
// This file stores a batch's keys and values, and deals out its queries.
#include "backends/cpu/attention/queries.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kAhead = 4;  // How many positions early keys and values are fetched.
constexpr int64_t kMostSharedTokens = FloatAttention::kMostSharedTokens;

class AttentionStep {
 public:
  AttentionStep(const op::Attention& attention, const Node& node, Builder& builder)
      : settings_{.size = attention.head_size,
                  .width = node.width,
                  .key_heads = builder.width(node.inputs[1]) / attention.head_size,
                  .scale = attention.scale != 0
                               ? attention.scale
                               : 1 / std::sqrt(static_cast<float>(attention.head_size)),
                  .soft_cap = attention.soft_cap,
                  .chunked = attention.chunked,
                  .temperature = attention.temperature,
                  .sinks = builder.vector(attention.sinks),
                  .kernels = &kernels_for(builder.options.isa)},
        cache_(builder.named_states.use(attention.cache_name,
                                        [&] {
                                          return builder.add_state<TiledCache>(
                                              CacheShape{settings_.key_heads, attention.head_size,
                                                         attention.window, attention.cache_name});
                                        })),
        may_pack_(PackedAttention::is_allowed(builder.options)) {
    Needs& needs = builder.needs;
    if (may_pack_)
      needs.room_bytes = std::max(needs.room_bytes, PackedAttention::room_bytes(settings_));
    // A context that is split has more than one split, so counting the last at most doubles them.
    const int64_t split_bytes =
        kMostSharedTokens * settings_.heads() * FloatAttention::partial_bytes(settings_.size);
    needs.position_bytes =
        std::max(needs.position_bytes, ceil_div(2 * split_bytes, FloatAttention::kSplitPositions));
  }

  void operator()(const Pass& pass) const {
    const TiledCache& cache = pass.state<TiledCache>(cache_.index);
    if (cache_.is_first) store_batch(pass, cache);
    if (const int64_t splits = splits_to_share(pass); splits > 1)
      return attend_by_splits(pass, cache, splits);

    // No result depends on which queries share a work item, so this may follow the threads.
    int64_t most_packed = PackedAttention::kMostQueries;
    while (most_packed > PackedAttention::kLeastQueries &&
           pass.rows * settings_.heads() < 4 * most_packed * pass.thread.worker.count()) {
      most_packed /= 2;
    }
    const auto size_of = [&](const SequencePart& part) {
      return is_packed(part) ? most_packed : FloatAttention::kMostQueries;
    };
    const auto items_of = [&](const SequencePart& part) {
      return ceil_div(queries_of(part), size_of(part));
    };
    share(pass, items_of, [&](const SequencePart& part, int64_t head, int64_t item) {
      const auto attend = is_packed(part) ? PackedAttention::attend : FloatAttention::attend;
      attend(range(pass, cache, part, head, item, size_of(part)));
    });
  }

 private:
  // For each key head.
  int64_t queries_of(const SequencePart& part) const { return part.count * settings_.sharing(); }
  bool is_packed(const SequencePart& part) const {
    return may_pack_ &&
           PackedAttention::suits(part.count, part.position + part.count, settings_.sharing());
  }
  QueryRange range(const Pass& pass, const TiledCache& cache, const SequencePart& part,
                   int64_t head, int64_t item, int64_t size) const {
    return {settings_,
            pass,
            cache,
            part,
            head,
            item * size,
            std::min(size, queries_of(part) - item * size)};
  }

  // Calls deal(count, f), where f(index) calls body(part, key head, item), so that each item below
  // items_of(part) has an index.
  template <class Count, class Body, class Deal>
  void number_items(const Pass& pass, const Count& items_of, const Body& body,
                    const Deal& deal) const {
    int64_t total = 0;
    for (const SequencePart& part : pass.batch.parts) total += items_of(part);
    // A thread takes items mostly in order, so each search goes on from the one before.
    const SequencePart* part = pass.batch.parts.data();
    int64_t first = 0;
    deal(settings_.key_heads * total, [&](int64_t item) {
      if (item % total < first) {
        part = pass.batch.parts.data();
        first = 0;
      }
      while (item % total >= first + items_of(*part)) first += items_of(*part++);
      body(*part, item / total, item % total - first);
    });
  }
  template <class Count, class Body>
  void share(const Pass& pass, const Count& items_of, const Body& body) const {
    number_items(pass, items_of, body,
                 [&](int64_t count, const auto& f) { pass.thread.worker.for_each(count, f); });
  }

  // Those of the longest sequence, if the key heads alone would leave threads idle.
  int64_t splits_to_share(const Pass& pass) const {
    const int64_t threads = pass.thread.worker.count();
    const int64_t items = settings_.key_heads * std::ssize(pass.batch.parts);
    if (pass.rows > kMostSharedTokens || items % threads == 0 || items >= 4 * threads) return 1;
    int64_t end = 0;
    for (const SequencePart& part : pass.batch.parts)
      end = std::max<int64_t>(end, part.position + part.count);
    return ceil_div(end, FloatAttention::kSplitPositions);
  }

  void attend_by_splits(const Pass& pass, const TiledCache& cache, int64_t splits) const {
    constexpr int64_t kSize = FloatAttention::kMostQueries;
    pass.thread.prepared_node = -1;
    const FloatAttention::Partials partials{pass.thread.common, splits};
    const auto first_split = [&](const SequencePart& part) {
      return std::max<int64_t>(0, part.position + 1 - cache.window()) /
             FloatAttention::kSplitPositions;
    };
    const auto splits_of = [&](const SequencePart& part) {
      return ceil_div(part.position + part.count, FloatAttention::kSplitPositions) -
             first_split(part);
    };
    share(
        pass,
        [&](const SequencePart& part) {
          return ceil_div(queries_of(part), kSize) * splits_of(part);
        },
        [&](const SequencePart& part, int64_t head, int64_t item) {
          FloatAttention::attend_split(
              range(pass, cache, part, head, item / splits_of(part), kSize),
              first_split(part) + item % splits_of(part), partials);
        });
    share(
        pass, [&](const SequencePart& part) { return queries_of(part); },
        [&](const SequencePart& part, int64_t head, int64_t item) {
          FloatAttention::merge_splits(range(pass, cache, part, head, item, 1), partials);
        });
  }

  void store_batch(const Pass& pass, const TiledCache& cache) const {
    // A batch may come round the ring to the tile that it began in, which one thread must write.
    const auto tiles_of = [&](const SequencePart& part) {
      return std::min(cache.tiles(), ceil_div(part.position % kScoreTile + part.count, kScoreTile));
    };
    const auto store_tiles = [&](const SequencePart& part, int64_t head, int64_t item) {
      for (int64_t index = part.position / kScoreTile + item;
           index * kScoreTile < part.position + part.count; index += cache.tiles()) {
        store(pass, cache, part, head, index);
      }
    };
    number_items(pass, tiles_of, store_tiles,
                 [&](int64_t count, const auto& f) { for_each_light_item(pass, count, f); });
  }

  void store(const Pass& pass, const TiledCache& cache, const SequencePart& part, int64_t head,
             int64_t index) const {
    const int64_t size = settings_.size;
    const TiledCache::Tile tile = cache.tile(part.sequence, head, index);
    const auto source_of = [&](int64_t position) {
      const int64_t token = pass.batch.order[part.first + position - part.position];
      return (token * settings_.key_heads + head) * size;
    };
    const int64_t end = std::min<int64_t>(part.position + part.count, (index + 1) * kScoreTile);
    for (int64_t position = std::max<int64_t>(part.position, index * kScoreTile); position < end;
         ++position) {
      if (position + kAhead < end) {
        prefetch_vector(pass.in[1] + source_of(position + kAhead), size);
        prefetch_vector(pass.in[2] + source_of(position + kAhead), size);
      }
      cache.store(settings_.kernels->floats, pass.in[1] + source_of(position),
                  pass.in[2] + source_of(position), tile, position % kScoreTile);
    }
  }

  AttentionSettings settings_;
  NamedStates::Use cache_;
  bool may_pack_;
};

}  // namespace

Query QueryRange::operator[](int64_t q) const {
  const int64_t sharing = settings.sharing();
  const int64_t token = (first + q) / sharing;
  const int64_t head = key_head * sharing + (first + q) % sharing;
  const int64_t position = part.position + token;
  const int64_t window = cache.window();
  const Temperature temperature = settings.temperature;
  float scale = settings.scale;
  if (temperature.weight != 0) {
    const int64_t periods = (position + 1) / temperature.period;
    scale *= 1 + temperature.weight * std::log1p(static_cast<float>(periods));
  }
  return {.index = pass.batch.order[part.first + token] * settings.heads() + head,
          .from = settings.chunked ? position - position % window
                                   : std::max<int64_t>(0, position + 1 - window),
          .to = position + 1,
          .scale = scale,
          .start = settings.sinks.empty() ? kEmptySoftmax : Softmax{settings.sinks[head], 1}};
}

Step make_step(const op::Attention& attention, const Node& node, Builder& builder) {
  return AttentionStep(attention, node, builder);
}

}  // namespace tileq::cpu
