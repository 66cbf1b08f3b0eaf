#include "backends/cuda/self_check.h"

#include <cmath>
#include <cstdlib>

#include "backends/cuda/made_up.h"
#include "backends/cuda/program.h"
#include "base/error.h"

namespace tileq::cuda {
namespace {

constexpr const char* kWgmmaVariable = "TILEQ_CUDA_WGMMA";
constexpr const char* kDependentLaunchVariable = "TILEQ_CUDA_DEPENDENT_LAUNCH";
constexpr const char* kGraphsVariable = "TILEQ_CUDA_GRAPHS";

// Ragged, and large enough for several steps, warps and blocks, and to reuse every stage.
constexpr int64_t kColumns = 768;
constexpr int64_t kExperts = 3;
constexpr float kOutlier = 50;  // Enough to get a second pass, and too little to hide the others.

// Several times what rounding costs, and far less than any misplaced value does.
constexpr double kMostError = 0.03;

// Throws a plain Error that says how a product differs.
void compare_products(const std::shared_ptr<Device>& device, const Format& format, Use use,
                      const Choices& choices, int64_t rows, std::initializer_list<int64_t> counts) {
  const int64_t matrices = use == Use::kExperts ? kExperts : 1;
  const Tensor matrix = made_up_matrix(format, {kColumns, rows, matrices}, 37);
  Graph graph;
  const NodeId input = graph.input(kColumns);
  if (use == Use::kExperts) {
    const NodeId route = graph.route({2}, graph.columns({1, kExperts}, input));
    graph.blend(graph.experts({&matrix}, input, route), route);
  } else {
    graph.matmul({.matrix = &matrix, .sensitive = use == Use::kSensitive}, input);
  }
  const Limits limits{std::max(counts), 1, std::max(counts)};
  const cpu::Options exact{.threads = 1, .precision = Precision::kExact};
  const auto on_cpu = cpu::make_backend(exact)->compile(graph, limits);
  const auto on_device = compile(device, graph, limits, choices, {.host = exact});
  for (const int64_t tokens : counts) {
    std::vector<float> x = noise(tokens * kColumns, static_cast<uint32_t>(tokens));
    x[tokens / 2 * kColumns] = kOutlier;
    const auto expected = on_cpu->run({.count = tokens, .rows = x});
    const auto actual = on_device->run({.count = tokens, .rows = x});
    double difference = 0;
    double total = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      difference += std::pow(actual[i] - expected[i], 2);
      total += std::pow(expected[i], 2);
    }
    if (const double error = std::sqrt(difference / total); !(error <= kMostError))
      fail(format.name, " times ", tokens, " tokens is off by ", 100 * error, '%');
  }
}

// With both warpgroups, each number of chunks, and steps of both kinds.
void check_wgmma(const std::shared_ptr<Device>& device, const Format& format, Use use,
                 Choices choices) {
  choices.paths = {.wgmma = true};
  choices.thresholds.fill({.mma_tokens = kFewTokens});
  choices.is_on_trial = true;
  compare_products(device, format, use, choices, 72, {20, 70, 130, 200});
}

// Each of a chain of kernels adds 1 to what the one before it is slow to write.
void check_chain(Device& device, bool overlaps, bool as_graph) {
  constexpr uint32_t kLinks = 8;
  constexpr int kRounds = 10000;  // About 50 microseconds.
  const Allocation memory = device.allocate(int64_t{4} * (kLinks + 1));
  auto* values = reinterpret_cast<uint32_t*>(memory.get());
  const std::function<void()> launches = [&] {
    device.overlap_launches(overlaps);
    for (uint32_t i = 0; i < kLinks; ++i)
      device.launch(device.kernels().relay, {{}, kWarpLanes},
                    {values + i, values + i + 1, kRounds});
  };
  const std::function<void()> run = as_graph ? device.record(launches) : launches;
  // The first time, loading the kernel may keep the launches apart.
  for (const uint32_t first : {100, 200}) {
    uint32_t last = 0;
    device.clear(values, int64_t{4} * (kLinks + 1));
    device.upload(values, &first, 4);
    run();
    device.download(&last, values + kLinks, 4);
    device.finish();
    if (last != first + kLinks) fail("a chain of kernels gave ", last, ", not ", first + kLinks);
  }
}

// Empty if it passes.
std::string failure_of(const std::function<void()>& check) {
  try {
    check();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::string warning(const Device& device, const char* path, const char* variable,
                    const std::string& why) {
  return concat(path, " failed a self-check on ", device.info().name,
                ", so a slower way is taken (", why, "). Please report this; ", variable,
                "=0 skips the check");
}

}  // namespace

bool is_switched_off(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "0";
}

void check_against_cpu(const std::shared_ptr<Device>& device, const Format& format, Use use,
                       const Choices& choices) {
  try {
    compare_products(device, format, use, {choices.precision, choices.method}, 40, {1, 11, 70});
  } catch (const SystemError&) {
    throw;
  } catch (const Error& error) {
    fail(device->info().name, " disagrees with the CPU, so it will not be used: ", error.what());
  }
}

std::shared_ptr<SelfChecks> SelfChecks::of(const Device& device) {
  static std::mutex mutex;
  static std::map<int, std::shared_ptr<SelfChecks>> by_ordinal;
  const auto fresh = std::make_shared<SelfChecks>();
  const std::lock_guard lock(mutex);
  const int ordinal = device.info().ordinal;
  return ordinal < 0 ? fresh : by_ordinal.try_emplace(ordinal, fresh).first->second;
}

void SelfChecks::check_launching(Device& device, const Warn& warn) {
  Paths paths{.wgmma = device.info().has_wgmma && !is_switched_off(kWgmmaVariable),
              .dependent_launch =
                  device.info().has_dependent_launch && !is_switched_off(kDependentLaunchVariable),
              .graphs = !is_switched_off(kGraphsVariable)};
  const auto passes = [&](const char* path, const char* variable, bool overlaps, bool as_graph) {
    const std::string why = failure_of([&] { check_chain(device, overlaps, as_graph); });
    if (!why.empty()) warn(warning(device, path, variable, why));
    return why.empty();
  };
  if (paths.graphs) paths.graphs = passes("replaying a CUDA graph", kGraphsVariable, false, true);
  // An older driver may have both, but not together.
  for (const bool as_graph : {false, true}) {
    if (paths.dependent_launch && (paths.graphs || !as_graph))
      paths.dependent_launch = passes("dependent launch", kDependentLaunchVariable, true, as_graph);
  }
  device.overlap_launches(false);
  paths_ = paths;
  has_paths_ = true;
}

void SelfChecks::run(const std::shared_ptr<Device>& device, const Format* format, Use use,
                     Choices& choices, const Warn& warn) {
  const std::lock_guard lock(mutex_);
  if (!has_paths_) check_launching(*device, warn);
  const std::tuple key(format == nullptr ? 0 : format->gguf_id, use, choices.precision,
                       choices.method);
  if (format != nullptr && !passed_.contains(key)) {
    check_against_cpu(device, *format, use, choices);
    const std::string why =
        paths_.wgmma ? failure_of([&] { check_wgmma(device, *format, use, choices); }) : "";
    if (!why.empty()) {
      paths_.wgmma = false;
      warn(warning(*device, "wgmma", kWgmmaVariable, why));
    }
    passed_.insert(key);
  }
  choices.paths = paths_;
}

}  // namespace tileq::cuda
