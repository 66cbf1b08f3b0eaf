// That the emulator would notice a wrong kernel.
#include "backends/cuda/emulator/emulator.h"

#include <cstring>

#include "backends/cuda/backend.h"
#include "backends/cuda/kernels/warpgroup.h"
#include "backends/cuda/multiplier.h"
#include "backends/cuda/program.h"
#include "tests/backends/sweeps.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("emulator");

using namespace cuda;
using namespace cuda::emulator;
using emulator::Options;

// A graph of one op, and how many barriers its kernel has.
struct Job {
  std::string name;
  int barriers;
  bool has_pipeline;
  bool has_mma;
  int64_t tokens;
  std::function<void(Graph&)> build;
  bool needs_sm_90 = false;
};

const std::vector<Job>& jobs() {
  const auto matmul = [](const char* type, int64_t rows) {
    return [matrix = std::make_shared<Tensor>(random_bits(format_named(type), 2304, rows, 1))](
               Graph& graph) { graph.matmul({matrix.get()}, graph.input(2304)); };
  };
  const auto gain = std::make_shared<Tensor>(tensor_in_memory("gain", {300}, gaussian(300, 2)));
  static const std::vector<Job> kJobs = {
      {"gemv with a table in shared memory", 2, true, false, 2, matmul("IQ6_K", 20)},
      {"gemv with a codebook", 2, true, false, 2, matmul("IQ2_XS", 20)},
      {"direct, with warps splitting the columns", 4, true, true, 13, matmul("Q4_0", 250)},
      {"folded", 2, true, true, 100, matmul("IQ4_K", 600)},
      {"fp16", 2, true, true, 20, matmul("F16", 450)},
      {"norm", 1, false, false, 2,
       [gain](Graph& graph) {
         graph.norm({gain.get(), nullptr, 0.1F, true}, graph.input(300));
       }},
      {"delta rule in chunks", 2, true, true, 50,
       [](Graph& graph) {
         const DeltaHeads heads{1, 3, 24, 40};
         const NodeId x = graph.input(heads.width());
         const NodeId gates = graph.columns({0, 3}, x);
         const Tensor* rates = graph.hold(tensor_in_memory("rates", {3}, std::vector(3, -0.1F)));
         graph.delta_rule({heads, rates, rates}, x, gates, gates);
       }},
      {"attention", 1, true, true, 100, [](Graph& graph) {
         const NodeId x = graph.input(64);
         graph.attention({64}, x, x, x);
       }}};
  return kJobs;
}

// The result's bytes, or the emulator's complaint.
std::string outcome(const Job& job, const Options& options) {
  Graph graph;
  job.build(graph);
  const auto x = gaussian(job.tokens * graph.width(0), 3);
  try {
    const Paths paths{job.needs_sm_90, job.needs_sm_90};
    const auto program = compile(open(job.needs_sm_90 ? as_sm_90(options) : options), graph,
                                 {job.tokens, 1, job.tokens}, {.paths = paths});
    const auto result = program->run({.count = job.tokens, .rows = x});
    return {reinterpret_cast<const char*>(result.data()), result.size_bytes()};
  } catch (const Error& error) {
    return error.what();
  }
}

// Whether any order or time of landing changes the outcome. The number of multiprocessors decides
// where in the pipeline a block changes patches, and so which barriers are needed. Unless
// `in_full`, each number takes one order, with both times.
bool any_differs(const Job& job, const Faults& faults, bool in_full = true) {
  for (const auto& [multiprocessors, own] :
       {std::pair{2, Order::kBackward}, {3, Order::kForward}, {7, Order::kShuffled}}) {
    const std::string expected = outcome(job, {.multiprocessors = multiprocessors});
    for (const Order order : {Order::kForward, Order::kBackward, Order::kShuffled}) {
      if (!in_full && order != own) continue;
      for (const Landing landing : {Landing::kAtWait, Landing::kAtOnce}) {
        const Options options{.order = order,
                              .landing = landing,
                              .multiprocessors = multiprocessors,
                              .faults = faults};
        if (outcome(job, options) != expected) return true;
      }
    }
  }
  return false;
}

TEST_CASE("the kernels give the same bits in every order, and each planted fault is caught") {
  for (const Job& job : jobs()) {
    CAPTURE(job.name);
    const std::string expected = outcome(job, {});
    REQUIRE(expected.find("kernel '") == std::string::npos);
    CHECK(!any_differs(job, {}, is_thorough()));
    for (int barrier = 0; barrier < job.barriers; ++barrier) {
      CAPTURE(barrier);
      CHECK(any_differs(job, {.dropped_barrier = barrier}));
    }
    CHECK((outcome(job, {.faults = {.dropped_barrier = job.barriers}}) == expected));
    CHECK((outcome(job, {.faults = {.dropped_waits = true}}) != expected) == job.has_pipeline);
    CHECK((outcome(job, {.faults = {.swapped_registers = true}}) != expected) == job.has_mma);
  }
}

TEST_CASE(
    "wgmma fails without any one of its fences, waits and barriers, or with a wrong descriptor") {
  // With steps of both kinds and of several stages, twice around the ring, and a patch that is
  // split.
  const Tensor matrix = random_bits(format_named("IQ4_K"), 1280, 40, 1);
  const Job job{"wgmma",
                1,
                false,
                false,
                130,
                [&](Graph& graph) {
                  std::vector<float> gains(1280, 1);
                  gains[300] = gains[1000] = 1000;
                  const Tensor* gain = graph.hold(tensor_in_memory("gain", {1280}, gains));
                  graph.matmul({&matrix}, graph.norm({gain}, graph.input(1280)));
                },
                true};
  const Options one{.multiprocessors = 1};
  const std::string expected = outcome(job, one);
  REQUIRE(expected.find("kernel '") == std::string::npos);
  const auto differs = [&](const Faults& faults) {
    for (const Order order : {Order::kForward, Order::kBackward}) {
      for (const Landing landing : {Landing::kAtWait, Landing::kAtOnce}) {
        if (outcome(job,
                    {.order = order, .landing = landing, .multiprocessors = 1, .faults = faults}) !=
            expected)
          return true;
      }
    }
    return false;
  };
  CHECK(!differs({}));
  CHECK(!any_differs(job, {}, false));
  // Two fences, two arrivals, two waits for a phase, a commit, and three waits for products.
  constexpr int kSignals = 10;
  for (int signal = 0; signal <= kSignals; ++signal) {
    CAPTURE(signal);
    CHECK(differs({.dropped_signal = signal}) == (signal < kSignals));
  }
  // The address, the distance between eights of tokens, the base offset, and each other swizzle.
  for (const uint64_t error : {uint64_t{1}, uint64_t{8}, uint64_t{1} << 35, uint64_t{1} << 49,
                               uint64_t{1} << 62, uint64_t{2} << 62, uint64_t{3} << 62}) {
    CHECK(differs({.descriptor_error = error}));
  }
}

TEST_CASE("a matmul that overruns its input or output by one float is caught") {
  const Tensor tensor = random_bits(format_named("IQ4_K"), 512, 40, 4);
  for (const int64_t tokens : {1, 9, 70}) {
    const auto multiply = [&](int64_t input_short, int64_t output_short) {
      const auto device = open();
      Matrix matrix(tensor);
      matrix.upload(*device, 1);
      Multiplier multiplier(*device, {});
      multiplier.reserve(matrix, tokens);
      multiplier.allocate();
      const Allocation x = device->allocate(4 * (tokens * 512 - input_short));
      const Allocation out = device->allocate(4 * (tokens * 40 - output_short));
      multiplier.multiply(matrix, reinterpret_cast<float*>(x.get()), tokens,
                          reinterpret_cast<float*>(out.get()));
    };
    CHECK(refusal([&] { multiply(0, 0); }) == "accepted");
    check_refused("out of bounds", [&] { multiply(1, 0); });
    check_refused("out of bounds", [&] { multiply(0, 1); });
  }
}

struct AnyCode {
  using Arguments = void (*)();
  static constexpr const char* kName = "any";
  static constexpr int kThreads = 64;
  static void run(const Arguments& body) { body(); }
};

TEST_CASE("what is undefined on a GPU is refused") {
  const auto device = open();
  const auto check = [&](const std::string& cause, AnyCode::Arguments body,
                         const Launch& shape = {{}, 64, 64}) {
    check_refused(cause, [&] { device->launch(kernel_of<AnyCode>(), shape, body); });
  };
  check("misaligned", [] { load<Words<4>>(shared_memory() + 8); });
  check("out of bounds", [] { store(shared_memory() + 64, 1); });
  check("out of the bounds of shared memory",
        [] { load_matrices(shared_memory() + 16 * lane_index()); });
  check("thread 32 has ended", [] {
    if (warp_index() == 0) sync_block();
  });
  check("thread 0 has ended, but thread 1 waits for its warp", [] {
    if (lane_index() != 0) ballot(true);
  });
  check("but thread 1 waits for its warp at line", [] {
    if (lane_index() == 0) ballot(true);
    ballot(false);
  });
  check("cannot have", [] {}, {{}, 96, 0});
  check("cannot have", [] {}, {{1, 65536}, 32, 0});
  check("cannot have", [] {}, {{}, 32, 100 << 10});
  check("accepted", [] { sync_block(); });
  check_refused("only launches", [&] { device->record([&] { device->finish(); }); });
}

struct EarlyCode : AnyCode {
  static constexpr bool kFetchesEarly = true;
};

TEST_CASE("what is undefined on sm_90 is refused") {
  const auto device = open(as_sm_90());
  const Allocation memory = device->allocate(32);
  static uint8_t* global = nullptr;
  global = memory.get();
  const auto check = [&](const std::string& cause, AnyCode::Arguments body) {
    check_refused(cause, [&] { device->launch(kernel_of<EarlyCode>(), {{}, 64, 16 << 10}, body); });
  };
  check("before it is set up", [] {
    if (warp_index() == 1) init_barrier(shared_memory(), 1);
    if (thread_index() == 0) arrive(shared_memory());
  });
  check("for ever", [] {
    init_barrier(shared_memory(), 1);
    sync_block();
    wait_for_phase(shared_memory(), 0, false);
  });
  check("no fence followed", [] {
    init_barrier(shared_memory() + 8192, 1);
    store(shared_memory(), 1);
    Words<4> a[1] = {};
    uint32_t sums[32];
    fence_products(a);
    wgmma(a[0], descriptor_of(0), sums, false);
  });
  check("registers changed", [] {
    Words<4> a[1] = {};
    uint32_t sums[32];
    fence_products(a);
    wgmma(a[0], descriptor_of(0), sums, false);
    commit_products();
    a[0].at[0] = 1;
    wait_products<0>(sums);
  });

  device->overlap_launches(true);
  check("without awaiting", [] {});
  check("writes before it awaits", [] { store(global, 1); });
  check("reads what kernels write", [] { load<int>(global); });
  check("accepted", [] {
    await_earlier_launch();
    store(global, load<int>(global));
  });
}

TEST_CASE("a device that disagrees with the CPU is refused on first use") {
  const Tensor matrix = random_bits(format_named("IQ5_K"), 256, 3, 5);
  Graph graph;
  graph.matmul({&matrix}, graph.input(256));
  for (const Faults faults : {Faults{.dropped_waits = true}, Faults{.swapped_registers = true}}) {
    check_refused("disagrees with the CPU, so it will not be used: IQ5_K",
                  [&] { make_backend(open({.faults = faults}))->compile(graph, {}); });
  }
}

TEST_CASE("too little memory is refused with the sizes, before any weight is read") {
  Tensor matrix{"matrix", &format_named("F16"), {4096, 4096}, [](int64_t, int64_t, uint8_t*) {
                  fail("read");
                }};
  Graph graph;
  const NodeId x = graph.matmul({&matrix}, graph.input(4096));
  graph.attention({128}, x, x, x);
  check_refused(
      "needs 49 MiB on the GPU (weights 32 MiB, KV cache 17 MiB, buffers 1 MiB), but emulated GPU "
      "has 40 MiB free",
      [&] {
        make_backend(open({.memory_bytes = 40 << 20}))->compile(graph, {1, 1, 1024});
      });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
