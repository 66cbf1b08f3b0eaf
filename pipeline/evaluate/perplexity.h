// Perplexity and KL divergence, by llama-perplexity's method.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/context.h"
#include "pipeline/evaluate/chunks.h"
#include "pipeline/evaluate/logits_file.h"
#include "pipeline/evaluate/statistics.h"

namespace tileq {

// Keeps at most `max_chunks`, if that is positive.
Chunks cut_chunks(std::vector<int32_t> tokens, int64_t context, int64_t max_chunks);

struct TokenScore {
  double loss = 0;
  double base_loss = 0;
  double divergence = 0;
  bool same_top = false;
  bool clipped = false;
};

struct Scores {
  Mean loss;  // -ln p of the true token.

  // The rest need a base.
  Mean base_loss;
  Mean extra_loss;
  Mean divergence;
  Mean same_top;
  std::vector<double> divergences;
  std::vector<double> probability_changes;  // Of the true token.
  int64_t clipped = 0;  // True tokens whose base probability was below what the file holds.

  void add(std::span<const TokenScore> tokens, bool has_base);
};

// The figures that are reported of those. Scores that have no base are taken as their own.
struct Summary {
  int64_t scored_tokens = 0;
  double perplexity = 0;
  double perplexity_error = 0;
  double kld = 0;
  double kld_error = 0;
  double kld_p99 = 0;
  double same_top = 1;
};
Summary summarize(const Scores& scores);

// Hands over the logits of a chunk's scored tokens, a batch at a time.
using ChunkLogits = std::function<void(const Context::OnLogits& on_logits)>;

struct Scorer {
  int64_t vocabulary;
  int threads = 1;
  // Any thread may call it, with what logits_record() makes.
  std::function<void(int64_t record, std::string_view bytes)> save{};
  const Baseline* base = nullptr;

  // Refuses logits that are not finite.
  std::vector<TokenScore> score(const Chunks& chunks, int64_t index,
                                const ChunkLogits& logits_of) const;
};

}  // namespace tileq
