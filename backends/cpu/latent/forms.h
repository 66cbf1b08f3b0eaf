// The two ways to compute latent attention. All threads call their `attend` together.
#pragma once

#include "backends/cpu/latent/tiles.h"
#include "backends/cpu/step.h"

namespace tileq::cpu {

struct LatentSettings {
  int64_t heads;
  int64_t latent_size;
  int64_t turned_size;
  float scale;
  PackedKernels kernels;
};

// Consecutive tokens of one sequence. Their turned queries are the node's second input.
struct LatentTokens {
  const HostLatentCache& cache;
  int64_t sequence;
  int64_t position;                  // Of the first.
  std::span<const int32_t> indices;  // In the batch.

  int64_t count() const { return std::ssize(indices); }
  int64_t end() const { return position + count(); }
};

// All heads attend to the latents themselves, so they share one pass over the cache.
class AbsorbedForm {
 public:
  explicit AbsorbedForm(const LatentSettings& settings) : settings_(settings) {}

  // What it takes of Thread::room, and from the start of Thread::common.
  int64_t room_bytes() const;
  int64_t common_bytes() const;

  // Token i has row rows[i] of `queries` and of `out`, which may be the same array.
  void attend(const Pass& pass, const LatentTokens& tokens, const int32_t* rows,
              const float* queries, float* out) const;

 private:
  struct Job;

  void attend_item(const Job& job, int64_t first_query, int64_t split) const;
  void write(const Job& job, const RunningSums& results, int64_t first_query) const;
  RunningSums shared_results(const Job& job, int64_t first_query, int64_t split) const;

  LatentSettings settings_;
};

// Each head makes its own keys and values of the latents, a tile at a time. They are shorter than a
// latent, which repays the making once enough queries meet them.
class ExpandedForm {
 public:
  // The stacks are those of op::LatentAttention.
  ExpandedForm(const LatentSettings& settings, std::shared_ptr<const Matrix> keys,
               std::shared_ptr<const Matrix> values, const Kernels& kernels);

  int64_t room_bytes() const;
  bool is_faster(const SequencePart& part) const;

  // From the node's inputs to its output.
  void attend(const Pass& pass, const LatentTokens& tokens) const;

 private:
  struct Workspace;

  void decode(const Matrix& stack, int64_t block, uint8_t* room, float* out) const;
  void pack_matrices(int64_t head, Workspace& own) const;
  void attend_item(const Pass& pass, const LatentTokens& tokens, int64_t head) const;

  LatentSettings settings_;
  HeadSizes sizes_;
  std::shared_ptr<const Matrix> keys_;
  std::shared_ptr<const Matrix> values_;
  const Kernels* kernels_;
};

}  // namespace tileq::cpu
