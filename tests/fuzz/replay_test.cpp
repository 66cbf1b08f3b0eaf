#include "tests/fuzz/targets.h"
#include "tests/support.h"

namespace tileq::test::fuzz {
namespace {

TEST_SUITE_BEGIN("replay");

std::string outcome(const Target& target, std::string_view input) {
  return refusal([&] { target.run(input); });
}

TEST_CASE("every seed is accepted, and a changed one is at worst refused") {
  std::mt19937 engine(1);
  for (const Target& target : targets()) {
    CAPTURE(std::string(target.name));
    const std::vector<std::string> seeds = target.seeds();
    for (const std::string& seed : seeds) CHECK(outcome(target, seed) == "accepted");
    int refused = 0;
    for (size_t round = 0; round < 60; ++round) {
      std::string input = seeds[round % seeds.size()];
      if (target.takes_json) {
        change_a_value(input, engine);
      } else {
        input[engine() % input.size()] = static_cast<char>(engine());
      }
      refused += outcome(target, input) == "accepted" ? 0 : 1;
    }
    CHECK(refused > 0);
  }
}

TEST_CASE("what the fuzzer has found ends in a result or a refusal") {
  int replayed = 0;
  for (const Target& target : targets()) {
    for (const auto& entry : fs::directory_iterator(data_path("findings"))) {
      if (!entry.path().filename().string().starts_with(concat(target.name, '-'))) continue;
      CAPTURE(entry.path());
      CHECK_NOTHROW(outcome(target, read_file(entry.path())));
      ++replayed;
    }
  }
  CHECK(replayed == std::distance(fs::directory_iterator(data_path("findings")), {}));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test::fuzz
