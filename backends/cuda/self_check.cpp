#include "backends/cuda/self_check.h"

#include <cmath>
#include <cstdlib>

#include "backends/cuda/errors.h"
#include "backends/cuda/made_up.h"
#include "backends/cuda/program.h"

namespace tileq::cuda {
namespace {

// Ragged, and large enough for several steps, warps and blocks.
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

// With both warpgroups, each number of chunks, and steps of both kinds. The last is three patches
// for two blocks, which each go twice round their stages, and share one patch.
void check_wgmma(const std::shared_ptr<Device>& device, const Format& format, Use use,
                 Choices choices) {
  choices.thresholds.fill({.mma_tokens = kFewTokens});
  choices.is_on_trial = true;
  compare_products(device, format, use, choices, 72, {20, 130, 600});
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

struct Path {
  const char* name;
  const char* variable;
  bool Paths::*is_on;
};
constexpr Path kWgmma{"wgmma", "TILEQ_CUDA_WGMMA", &Paths::wgmma};
constexpr Path kDependentLaunch{"dependent launch", "TILEQ_CUDA_DEPENDENT_LAUNCH",
                                &Paths::dependent_launch};
constexpr Path kGraphs{"replaying a CUDA graph", "TILEQ_CUDA_GRAPHS", &Paths::graphs};

// Empty if it passes.
std::string failure_of(const std::function<void()>& check) {
  try {
    check();
  } catch (const Cancelled&) {
    throw;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void give_up(const Path& path, const std::string& why, Device& device, Paths& paths,
             const Warn& warn) {
  const std::string what =
      concat(path.name, " failed a self-check on ", device.info().name, " (", why, ')');
  // After some faults, CUDA refuses everything until the process ends.
  if (!failure_of([&] { device.finish(); }).empty())
    throw SystemError(
        concat(what, ". Please report this, and run again with ", path.variable, "=0"));
  paths.*path.is_on = false;
  warn(concat(what, ", so a slower way is taken. Please report this; ", path.variable,
              "=0 skips the check"));
}

}  // namespace

bool is_switched_off(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "0";
}

void check_against_cpu(const std::shared_ptr<Device>& device, const Format& format, Use use,
                       const Choices& choices) {
  const std::string why = failure_of([&] {
    compare_products(device, format, use, choices, 40, {1, 11, 70});
  });
  if (!why.empty())
    fail(device->info().name, " disagrees with the CPU, so it will not be used: ", why);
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
  Paths paths{device.info().has_wgmma, device.info().has_dependent_launch, true};
  for (const Path& path : {kWgmma, kDependentLaunch, kGraphs})
    paths.*path.is_on &= !is_switched_off(path.variable);
  const auto check = [&](const Path& path, bool overlaps, bool as_graph) {
    if (!(paths.*path.is_on)) return;
    const std::string why = failure_of([&] { check_chain(device, overlaps, as_graph); });
    if (!why.empty()) give_up(path, why, device, paths, warn);
  };
  check(kGraphs, false, true);
  check(kDependentLaunch, true, false);
  // An older driver may have both, but not together.
  if (paths.graphs) check(kDependentLaunch, true, true);
  device.overlap_launches(false);
  paths_ = paths;
  has_paths_ = true;
}

void SelfChecks::check_format(const std::shared_ptr<Device>& device, const Format& format, Use use,
                              const Choices& choices, const Warn& warn) {
  const auto check = [&](bool overlaps, bool as_graph) {
    check_against_cpu(device, format, use,
                      {choices.precision, choices.method, {false, overlaps, as_graph}});
  };
  // If the products are wrong, whatever has to go for them to be right is to blame.
  const std::string why = failure_of([&] { check(paths_.dependent_launch, paths_.graphs); });
  if (!why.empty()) {
    check(false, false);
    if (!paths_.dependent_launch && !paths_.graphs) fail(why);  // It is wrong only at times.
    if (paths_.graphs &&
        (!paths_.dependent_launch || !failure_of([&] { check(false, true); }).empty()))
      give_up(kGraphs, why, *device, paths_, warn);
    if (paths_.dependent_launch) give_up(kDependentLaunch, why, *device, paths_, warn);
  }
  if (!paths_.wgmma) return;
  const Choices own{choices.precision, choices.method, paths_};
  if (const std::string fault = failure_of([&] { check_wgmma(device, format, use, own); });
      !fault.empty())
    give_up(kWgmma, fault, *device, paths_, warn);
}

void SelfChecks::run(const std::shared_ptr<Device>& device, const Format* format, Use use,
                     Choices& choices, const Warn& warn) {
  const std::lock_guard lock(mutex_);
  if (!has_paths_) check_launching(*device, warn);
  const std::tuple key(format == nullptr ? 0 : format->gguf_id, use, choices.precision,
                       choices.method);
  if (format != nullptr && !passed_.contains(key)) {
    check_format(device, *format, use, choices, warn);
    passed_.insert(key);
  }
  choices.paths = paths_;
}

}  // namespace tileq::cuda
