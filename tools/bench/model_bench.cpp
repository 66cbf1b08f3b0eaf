#include "tools/bench/model_bench.h"

#include <random>

#include "pipeline/evaluate/statistics.h"

namespace tileq {

std::string SpeedTest::name() const {
  return concat(prompt > 0 ? concat("pp", prompt) : "", prompt > 0 && generated > 0 ? "+" : "",
                generated > 0 ? concat("tg", generated) : "",
                depth > 0 ? concat(" @ d", depth) : "");
}

std::vector<double> time_test(Context& model, const SpeedTest& test, int repetitions) {
  std::mt19937 engine(static_cast<uint32_t>(test.context()));
  std::vector<int32_t> tokens(test.context());
  for (int32_t& token : tokens) token = static_cast<int32_t>(engine() % model.vocabulary());
  const auto run = [&](int64_t position, int64_t count) {
    model.evaluate(std::span(tokens).subspan(position, count), position, 1);
  };

  run(0, test.depth);
  run(test.depth, std::clamp<int64_t>(test.prompt, 1, model.limits().batch));
  std::vector<double> seconds;
  for (int repetition = 0; repetition < repetitions; ++repetition) {
    const Stopwatch watch;
    run(test.depth, test.prompt);
    for (int64_t position = test.depth + test.prompt; position < test.context(); ++position) {
      run(position, 1);
    }
    seconds.push_back(watch.seconds());
  }
  return seconds;
}

}  // namespace tileq
