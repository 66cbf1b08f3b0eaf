#include <algorithm>
#include <bit>

#include "backends/cpu/latent/forms.h"

namespace tileq::cpu {
namespace {

constexpr int64_t kItemBlocks = 2;  // More would not stay in the second-level cache.
constexpr int64_t kLeastLanes = 16;
// A lone token's positions are split among work items, by their number alone.
constexpr int64_t kSplitPositions = 1024;
constexpr int64_t kMostSplits = 16;

struct Workspace {
  Workspace(const LatentSettings& settings, Room& room)
      : sizes{settings.latent_size, settings.turned_size, settings.latent_size},
        tile(sizes, settings.latent_size, room) {
    for (QueryBlock& block : blocks) block = QueryBlock(sizes, room);
  }

  HeadSizes sizes;
  KeyTile tile;
  std::array<QueryBlock, kItemBlocks> blocks;
};

}  // namespace

// Queries are numbered by token, and then by head.
struct AbsorbedForm::Job {
  const Pass& pass;
  const LatentTokens& tokens;
  const int32_t* rows;
  const float* queries;
  float* out;
  int64_t count;  // Of queries.
  int64_t splits;
  int64_t item_queries;

  int64_t block_queries() const { return std::min<int64_t>(item_queries, kBlockLanes); }
};

int64_t AbsorbedForm::room_bytes() const {
  Room room(nullptr, settings_.kernels);
  const Workspace measured(settings_, room);
  return room.used();
}

int64_t AbsorbedForm::common_bytes() const {
  return ceil_div(settings_.heads, kLeastLanes) * kMostSplits * 4 *
         RunningSums::floats(settings_.latent_size);
}

void AbsorbedForm::attend(const Pass& pass, const LatentTokens& tokens, const int32_t* rows,
                          const float* queries, float* out) const {
  Team::Worker& worker = pass.thread.worker;
  const int64_t count = tokens.count() * settings_.heads;
  const int64_t wanted = tokens.count() > 1 ? 1 : tokens.end() / kSplitPositions;
  const auto splits =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(wanted, 1, kMostSplits)));
  // No result depends on which queries share a work item, so this may follow the threads.
  int64_t item_queries = kItemBlocks * kBlockLanes;
  while (item_queries > kLeastLanes && ceil_div(count, item_queries) * splits < worker.count())
    item_queries /= 2;

  const Job job{pass, tokens, rows, queries, out, count, splits, item_queries};
  worker.for_each(ceil_div(count, item_queries) * splits, [&](int64_t item) {
    attend_item(job, item / splits * item_queries, item % splits);
  });
  if (splits == 1) return;
  worker.for_each(ceil_div(count, job.block_queries()), [&](int64_t block) {
    const int64_t first = block * job.block_queries();
    const RunningSums results = shared_results(job, first, 0);
    for (int64_t split = 1; split < splits; ++split)
      results.merge(shared_results(job, first, split), job.block_queries());
    write(job, results, first);
  });
}

void AbsorbedForm::attend_item(const Job& job, int64_t first_query, int64_t split) const {
  const LatentSettings& s = settings_;
  Room room(job.pass.thread.room, s.kernels);
  Workspace own(s, room);
  const int64_t count = std::min(job.item_queries, job.count - first_query);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t token = (first_query + i) / s.heads;
    const int64_t head = (first_query + i) % s.heads;
    own.blocks[i / kBlockLanes].add(
        job.queries + (job.rows[token] * s.heads + head) * s.latent_size,
        job.pass.in[1] + (job.tokens.indices[token] * s.heads + head) * s.turned_size, s.scale,
        job.tokens.position + token);
  }
  const auto blocks = std::span(own.blocks).first(ceil_div(count, kBlockLanes));
  for (int64_t b = 0; b < std::ssize(blocks); ++b) {
    if (job.splits > 1)
      blocks[b].results = shared_results(job, first_query + b * kBlockLanes, split);
    blocks[b].close();
  }

  const int64_t length = round_up(ceil_div(blocks.back().end(), job.splits), 2);
  const int64_t end = std::min(blocks.back().end(), (split + 1) * length);
  for (int64_t first = split * length; first < end; first += kTileSlots) {
    own.tile.load(job.tokens.cache, job.tokens.sequence, first, end);
    for (const QueryBlock& block : blocks) own.tile.attend(block);
  }
  for (int64_t b = 0; job.splits == 1 && b < std::ssize(blocks); ++b)
    write(job, blocks[b].results, first_query + b * kBlockLanes);
}

void AbsorbedForm::write(const Job& job, const RunningSums& results, int64_t first_query) const {
  const int64_t heads = settings_.heads;
  const int64_t end = std::min(job.count, first_query + job.block_queries());
  for (int64_t query = first_query; query < end; ++query) {
    const int64_t index = job.rows[query / heads] * heads + query % heads;
    results.write(query - first_query, job.out + index * settings_.latent_size);
  }
}

RunningSums AbsorbedForm::shared_results(const Job& job, int64_t first_query, int64_t split) const {
  const int64_t index = first_query / job.block_queries() * job.splits + split;
  return {reinterpret_cast<float*>(job.pass.thread.common) +
              index * RunningSums::floats(settings_.latent_size),
          settings_.latent_size};
}

}  // namespace tileq::cpu
