#pragma once

#include "ggml/backend.h"
#include "pipeline/sweep/batches.h"
#include "pipeline/sweep/text_rows.h"

namespace tileq {

// A head, and the rows that it is given.
struct Ending {
  Program& head;
  const TextRows& rows;
};

// What such a head is compiled for. Only the second half of each chunk counts, where a token has
// some context.
Limits ending_limits(const TextBatches& probe);

// The mean KL divergence of each from the base. `input` is the node that the heads take.
std::vector<double> divergences_of(const std::vector<Ending>& endings, const Ending& base,
                                   NodeId input, const TextBatches& probe, int threads);

}  // namespace tileq
