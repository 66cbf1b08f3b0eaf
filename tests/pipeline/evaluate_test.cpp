#include <algorithm>
#include <cmath>
#include <set>

#include "backends/cpu/backend.h"
#include "ggml/bytes.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/json_file.h"
#include "models/sampler.h"
#include "pipeline/evaluate/perplexity.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("evaluate");

std::vector<double> log_softmax(std::span<const float> logits) {
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  std::vector<double> result;
  for (const float logit : logits) result.push_back(logit - std::log(total));
  return result;
}

Context checkpoint_model(const std::string& name) {
  return {open_model(data_path("checkpoints") / name, Need::kWeights),
          *cpu::make_backend({}),
          {3, 2, 16}};
}

// For the prediction that follows the first `count` tokens.
std::vector<double> predict(Context& model, std::span<const int32_t> tokens, int64_t count) {
  std::vector<double> result;
  model.evaluate(tokens.first(count), 0, 1, [&](int64_t /*first*/, std::span<const float> logits) {
    result = log_softmax(logits);
  });
  return result;
}

void add_chunk(const Scorer& scorer, Context& model, const Chunks& chunks, int64_t index,
               std::optional<int32_t> bos, Scores& scores) {
  const auto logits = [&](const Context::OnLogits& take) {
    model.evaluate(chunks.inputs(index, bos), 0, chunks.scored(), take);
  };
  scores.add(scorer.score(chunks, index, logits), scorer.base != nullptr);
}

TEST_CASE(
    "loss and divergence cover the second half of each chunk, after BOS replaces its first token") {
  const Folder folder;
  Context base = checkpoint_model("llama");
  Context other = checkpoint_model("qwen3");
  const Chunks chunks{9, {5, 4, 3, 2, 1, 9, 8, 7, 6, 15, 14, 13, 12, 11, 19, 18, 17, 16}};
  Mean loss;
  Mean divergence;
  for (int64_t c = 0; c < 2; ++c) {
    std::vector<int32_t> tokens(chunks.chunk(c).begin(), chunks.chunk(c).end());
    tokens[0] = 77;
    for (int64_t count = 5; count < 9; ++count) {
      const auto p = predict(base, tokens, count);
      const auto q = predict(other, tokens, count);
      double sum = 0;
      for (size_t i = 0; i < p.size(); ++i) sum += std::exp(p[i]) * (p[i] - q[i]);
      loss.add(-p[tokens[count]]);
      divergence.add(sum);
    }
  }

  LogitsWriter writer(folder / "base", chunks, base.vocabulary(), {});
  Scores saved;
  const auto save = [&](int64_t record, std::string_view bytes) { writer.write(record, bytes); };
  for (int64_t c = 0; c < 2; ++c)
    add_chunk({base.vocabulary(), 2, save}, base, chunks, c, 77, saved);
  writer.commit();
  CHECK(saved.loss.count() == 8);
  CHECK(saved.loss.value() == doctest::Approx(loss.value()));

  const LogitsReader reader(folder / "base");
  CHECK(reader.chunks().tokens == chunks.tokens);
  Scores compared;
  for (int64_t c = 0; c < 2; ++c) {
    add_chunk({other.vocabulary(), 2, {}, &reader}, other, chunks, c, 77, compared);
  }
  CHECK(compared.base_loss.value() == doctest::Approx(loss.value()).epsilon(1e-4));
  CHECK(compared.divergence.value() == doctest::Approx(divergence.value()).epsilon(1e-4));
  CHECK(compared.clipped == 0);
}

TEST_CASE(
    "top-p and min-p keep the likeliest tokens, by their probabilities before the temperature") {
  const std::vector<float> logits = {std::log(0.05F), std::log(0.5F), std::log(0.15F),
                                     std::log(0.3F)};
  const auto picked = [&](double top_p, double min_p) {
    Sampler sampler({.temperature = 50, .top_p = top_p, .min_p = min_p});
    std::set<int32_t> ids;
    for (int i = 0; i < 200; ++i) ids.insert(sampler.pick(logits));
    return ids;
  };
  CHECK(picked(1, 0) == std::set{0, 1, 2, 3});
  CHECK(picked(0.79, 0) == std::set{1, 3});
  CHECK(picked(0, 1) == std::set{1});
  CHECK(picked(1, 0.2) == std::set{1, 2, 3});
}

TEST_CASE("the base file holds a token 20 nats down, and reports one that is further") {
  const Folder folder;
  Context model = checkpoint_model("llama");
  const Chunks chunks{3, {0, 0, 1, 0, 0, 2}};
  std::vector<float> logits(model.vocabulary(), -40);
  logits[0] = 0;
  logits[1] = -20;
  LogitsWriter writer(folder / "base", chunks, model.vocabulary(), {});
  writer.write(0, logits_record(logits, 0));
  writer.write(1, logits_record(logits, 0));
  writer.commit();
  CHECK(fs::file_size(folder / "base") == 20 + 6 * 4 + 2 * (8 + 384 * 2));

  const LogitsReader reader(folder / "base");
  const Scorer scorer{model.vocabulary(), 1, {}, &reader};
  Scores scores;
  add_chunk(scorer, model, chunks, 0, {}, scores);
  CHECK(scores.base_loss.value() == doctest::Approx(20));
  CHECK(scores.clipped == 0);
  add_chunk(scorer, model, chunks, 1, {}, scores);
  CHECK(scores.clipped == 1);

  write_file(folder / "cut", read_file(folder / "base").substr(0, 1000));
  check_refused("cut short", [&] { const LogitsReader cut(folder / "cut"); });
  check_refused("not a KL divergence base file",
                [&] { const LogitsReader wrong(data_path("formats.gguf")); });
}

TEST_CASE("statistics") {
  Mean mean;
  for (const double sample : {2, 4, 4, 4, 5, 5, 7, 9}) mean.add(sample);
  CHECK(mean.value() == 5);
  CHECK(mean.standard_error() == doctest::Approx(std::sqrt(32.0 / 7 / 8)));
  CHECK(median({4, 1, 3, 2}) == 2.5);
}

TEST_CASE("sampling follows the temperature, among the top tokens only") {
  const std::vector<float> logits = {0, 2 * std::log(3.0F), -0.1F};
  CHECK(Sampler({}).pick(logits) == 1);
  Sampler sampler({.temperature = 2, .top_k = 2, .seed = 1});
  std::array<int, 3> counts{};
  for (int i = 0; i < 4000; ++i) ++counts.at(sampler.pick(logits));
  CHECK(std::abs(counts[1] - 3000) < 120);
  CHECK(counts[2] == 0);
  check_refused("not finite", [&] { sampler.pick(std::vector<float>{1, NAN}); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
