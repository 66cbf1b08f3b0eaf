// libFuzzer's entry points. scripts/fuzz runs them: TILEQ_FUZZ_TARGET names the target, and the
// first argument is the folder of its corpus, which gets the seeds.
#define DOCTEST_CONFIG_IMPLEMENT  // For the shared helpers.
#include <algorithm>

#include "tests/fuzz/targets.h"
#include "tests/support.h"

namespace {

using namespace tileq::test;

const fuzz::Target& target() {
  static const fuzz::Target* const kChosen = [] {
    const char* name = std::getenv("TILEQ_FUZZ_TARGET");
    const auto found = std::ranges::find(
        fuzz::targets(), std::string_view(name == nullptr ? "" : name), &fuzz::Target::name);
    if (found == fuzz::targets().end()) tileq::fail("TILEQ_FUZZ_TARGET must name a target");
    return &*found;
  }();
  return *kChosen;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

int LLVMFuzzerInitialize(const int* count, char*** words) {
  if (*count < 2 || !fs::is_directory((*words)[1])) return 0;
  int number = 0;
  for (const std::string& seed : target().seeds())
    write_file(fs::path((*words)[1]) / tileq::concat("seed-", number++), seed);
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  std::mt19937 engine(seed);
  if (!target().takes_json || engine() % 4 == 0) return LLVMFuzzerMutate(data, size, room);
  std::string text(data, data + size);
  fuzz::change_a_value(text, engine);
  return text.copy(reinterpret_cast<char*>(data), room);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const fuzz::Target& chosen = target();
  refusal([&] { chosen.run({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
