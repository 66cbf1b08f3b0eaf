// The optional paths' self-checks and variables, and measuring thresholds.
#include <cstdlib>

#include "backends/cuda/backend.h"
#include "backends/cuda/emulator/emulator.h"
#include "backends/cuda/plan.h"
#include "backends/cuda/program.h"
#include "backends/cuda/thresholds.h"
#include "tests/support.h"
#include "tools/bench/matmul_bench.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("self-checks");

using namespace cuda;
using emulator::as_sm_90;

struct Outcome {
  Paths paths;
  std::vector<std::string> warnings;
  std::string activity;
};

// Two formats are loaded one after the other, and have to give the right products whatever happens.
Outcome outcome_on(const emulator::Options& gpu) {
  Outcome outcome;
  const Options options{.warn = [&](const std::string& text) { outcome.warnings.push_back(text); }};
  const auto backend = make_backend(emulator::open(gpu), options);
  for (const char* type : {"IQ4_K", "Q4_0"}) {
    const Tensor matrix = gaussian_matrix(format_named(type), 512, 256, 1);
    Graph graph;
    graph.matmul({&matrix}, graph.input(256));
    const auto program = backend->compile(graph, {80, 1, 80});
    for (const int64_t tokens : {1, 80}) CHECK(relative_error(*program, matrix, tokens) < 0.012);
    outcome.activity += program->activity();
  }
  Preparation prepared(emulator::open(gpu), {});
  prepared.add(&format_named("F16"), Use::kPlain);
  outcome.paths = prepared.choices().paths;
  return outcome;
}

void check_paths(const Outcome& outcome, const Paths& expected) {
  CHECK(outcome.paths == expected);
  CHECK((outcome.activity.find("wgmma") != std::string::npos) == expected.wgmma);
  CHECK((outcome.activity.find("which 0 replayed") == std::string::npos) == expected.graphs);
}

TEST_CASE("a device takes the optional paths that it has, and says nothing") {
  for (const bool is_new : {false, true}) {
    const Outcome outcome = outcome_on(is_new ? as_sm_90() : emulator::Options());
    check_paths(outcome, {is_new, is_new, true});
    CHECK(outcome.warnings.empty());
  }
}

TEST_CASE("a path that fails its check gets one warning, and a variable skips both") {
  struct Case {
    emulator::Faults faults;
    const char* path;
    const char* variable;
    Paths left;
  };
  for (const Case& each : {Case{{.descriptor_error = uint64_t{3} << 62},
                                "wgmma failed",
                                "TILEQ_CUDA_WGMMA",
                                {false, true, true}},
                           Case{{.ignores_awaits = true},
                                "dependent launch failed",
                                "TILEQ_CUDA_DEPENDENT_LAUNCH",
                                {true, false, true}},
                           Case{{.replays_nothing = true},
                                "CUDA graph failed",
                                "TILEQ_CUDA_GRAPHS",
                                {true, true, false}}}) {
    CAPTURE(std::string(each.variable));
    const Outcome failed = outcome_on(as_sm_90({.faults = each.faults}));
    check_paths(failed, each.left);
    REQUIRE(failed.warnings.size() == 1);
    check_contains(failed.warnings[0], each.path);
    check_contains(failed.warnings[0], each.variable);

    setenv(each.variable, "0", 1);
    const Outcome skipped = outcome_on(as_sm_90({.faults = each.faults}));
    unsetenv(each.variable);
    check_paths(skipped, each.left);
    CHECK(skipped.warnings.empty());
  }
}

TEST_CASE("too little memory for a check is a refusal, and no fault of a path") {
  const auto device = emulator::open(as_sm_90({.memory_bytes = 2 << 20}));
  Preparation prepared(device, {.warn = [](const std::string& text) { FAIL(text); }});
  check_refused("MiB free", [&] { prepared.add(&format_named("Q4_0"), Use::kPlain); });
}

// On a made-up device, where a kernel takes a fixed time and then so much for each token.
Thresholds thresholds_if(const char* type, double gemv_per_token, double halves_per_token,
                         double wgmma_start) {
  const Layout layout = Layout::of(format_named(type));
  return choose_thresholds(layout, {.wgmma = true}, [&](const Choices& choices, int tokens) {
    const MatmulPlan plan =
        plan_matmul(layout, {nullptr, nullptr, 4096, 4096, 32, {}}, tokens,
                    choose_method(layout, choices, tokens, false), {"", 132, 227 << 10}, choices);
    if (plan.kind == MatmulPlan::Kind::kGemv) return gemv_per_token * tokens;
    if (plan.kind == MatmulPlan::Kind::kWgmma) return wgmma_start + 0.25 * tokens;
    return 10 + tokens * (plan.method == Method::kFloat ? halves_per_token : 1);
  });
}

TEST_CASE("thresholds lie where the times cross, unless the difference is slight") {
  CHECK(thresholds_if("Q4_0", 5, 0.97, 70) == Thresholds{});
  CHECK(thresholds_if("Q4_0", 7, 1, 150) == Thresholds{.gemv_tokens = 1, .mma_tokens = 128});
  CHECK(thresholds_if("Q4_0", 3, 1, 45) == Thresholds{.gemv_tokens = 4, .mma_tokens = 32});
  CHECK(thresholds_if("IQ4_K", 1, 1, 5) == Thresholds{.gemv_tokens = 8, .mma_tokens = 16});
  CHECK(thresholds_if("Q4_0", 5, 0.5, 50) ==
        Thresholds{.few_as_halves = true, .many_as_halves = true, .mma_tokens = 128});
  CHECK(thresholds_if("IQ4_K", 5, 1, 1000).mma_tokens > kMaxContext);
}

TEST_CASE("a device is measured once, and a damaged record is measured again") {
  const Folder first;
  const auto device = emulator::open();
  const auto launches_for = [&](const fs::path& folder) {
    device->launch_counts().clear();
    remembered_thresholds(*device, format_named("IQ4_K"), {}, 1, folder, {32, 256, 1});
    return device->launch_counts().size();
  };
  CHECK(launches_for(first / "a") > 0);
  CHECK(launches_for(first / "a") == 0);

  fs::copy(first / "a", first / "b");
  write_file(fs::directory_iterator(first / "b")->path(), "4 2 0 1 32 end\n");
  fs::copy(first / "b", first / "c");
  CHECK(launches_for(first / "b") == 0);
  CHECK(remembered_thresholds(*device, format_named("IQ4_K"), {}, 1, first / "b") ==
        Thresholds{4, 2, false, true, 32});
  write_file(fs::directory_iterator(first / "c")->path(), "4 2 0 1 3");
  CHECK(launches_for(first / "c") > 0);
}

TEST_CASE("products are right under any thresholds") {
  for (const char* type : {"IQ4_K", "Q4_K", "IQ2_XS", "F16"}) {
    const Tensor matrix = gaussian_matrix(format_named(type), 512, 256, 1);
    Graph graph;
    graph.matmul({&matrix}, graph.input(256));
    for (const Thresholds& own : {Thresholds{1, 1, true, true}, Thresholds{8, 2}}) {
      Choices choices;
      choices.thresholds.fill(own);
      const auto program = compile(emulator::open(), graph, {20, 1, 20}, choices);
      for (const int64_t tokens : {2, 7, 20})
        CHECK(relative_error(*program, matrix, tokens) < 0.012);
    }
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
