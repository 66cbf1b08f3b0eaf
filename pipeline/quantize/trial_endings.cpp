#include "pipeline/quantize/trial_endings.h"

#include "base/parallel.h"
#include "pipeline/evaluate/baseline.h"

namespace tileq {

Limits ending_limits(const TextBatches& probe) {
  const int64_t count = probe.chunk_tokens() / 2;
  return {count, 1, count};
}

std::vector<double> divergences_of(const std::vector<Ending>& endings, const Ending& base,
                                   NodeId input, const TextBatches& probe, int threads) {
  const int64_t count = ending_limits(probe).batch;
  std::vector<double> sums(endings.size());
  for (int64_t chunk = 0; chunk < probe.chunks(); ++chunk) {
    const auto logits_of = [&](const Ending& ending) {
      const std::vector<float> rows = ending.rows.get(input, chunk);
      return ending.head.run(
          {.count = count,
           .rows = std::span(rows).last(rows.size() / probe.chunk_tokens() * count)});
    };
    const auto base_logits = logits_of(base);
    const size_t vocabulary = base_logits.size() / count;
    std::vector<std::vector<float>> expected(count);
    parallel_for(threads, count, [&](int64_t t) {
      expected[t] = log_softmax(base_logits.subspan(t * vocabulary, vocabulary));
    });
    for (size_t i = 0; i < endings.size(); ++i) {
      const auto logits = logits_of(endings[i]);
      std::vector<double> each(count);
      parallel_for(threads, count, [&](int64_t t) {
        each[t] = small_divergence(expected[t], logits.subspan(t * vocabulary, vocabulary));
      });
      for (const double divergence : each) sums[i] += divergence;
      if (!std::isfinite(sums[i])) fail("the model's logits are not finite");
    }
  }
  for (double& sum : sums) sum /= static_cast<double>(count * probe.chunks());
  return sums;
}

}  // namespace tileq
