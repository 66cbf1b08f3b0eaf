#include "tools/bench/model_bench.h"

#include <random>

#include "pipeline/evaluate/statistics.h"

namespace tileq {

std::string SpeedTest::name() const {
  return concat(prompt > 0 ? concat("pp", prompt) : "", prompt > 0 && generated > 0 ? "+" : "",
                generated > 0 ? concat("tg", generated) : "",
                depth > 0 ? concat(" @ d", depth) : "",
                sequences > 1 ? concat(" x ", sequences) : "");
}

SpeedSamples time_test(Context& model, const SpeedTest& test, int repetitions) {
  std::mt19937 engine(static_cast<uint32_t>(test.context()));
  std::vector<int32_t> tokens(test.context() * test.sequences);
  for (int32_t& token : tokens) token = static_cast<int32_t>(engine() % model.vocabulary());
  std::vector<SequenceTokens> parts(test.sequences);
  const auto run = [&](int64_t position, int64_t count) {
    for (int32_t i = 0; i < test.sequences; ++i)
      parts[i] = {i, position, std::span(tokens).subspan(i * test.context() + position, count), 1};
    model.evaluate(parts);
  };
  // A recurrent state can never go back, so it is saved rather than computed for each repetition.
  std::vector<uint8_t> saved;
  const auto fill_depth = [&] {
    if (saved.empty()) {
      model.evaluate(std::span(tokens).first(test.depth), 0, 1);
      if (test.depth > 0 && model.state().is_recurrent()) saved = model.state().save(0);
    } else {
      model.state().load(0, saved);
    }
    for (int64_t i = 1; test.depth > 0 && i < test.sequences; ++i) model.state().copy(0, i);
  };

  fill_depth();
  run(test.depth, std::clamp<int64_t>(test.prompt, 1, model.limits().batch));
  SpeedSamples samples;
  for (int repetition = 0; repetition < repetitions; ++repetition) {
    // A sliding window may have moved on too far to go back.
    if (model.state().extent(0).earliest > test.depth) fill_depth();
    const int64_t earlier_launches = model.launches();
    const Stopwatch watch;
    run(test.depth, test.prompt);
    for (int64_t position = test.depth + test.prompt; position < test.context(); ++position) {
      run(position, 1);
    }
    samples.seconds.push_back(watch.seconds());
    samples.launches = model.launches() - earlier_launches;
  }
  return samples;
}

}  // namespace tileq
