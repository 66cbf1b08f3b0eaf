#include "backends/cuda/thresholds.h"

#include <chrono>
#include <cstdlib>
#include <fstream>

#include "backends/cuda/made_up.h"
#include "backends/cuda/multiplier.h"
#include "base/error.h"
#include "ggml/checksums.h"

namespace tileq::cuda {
namespace {

constexpr double kClearlyFaster = 0.95;
constexpr int kNever = 1 << 30;
constexpr int kMostTrialTokens = 512;
// Goes up when the kernels change so much that earlier measurements mislead.
constexpr int kKernelsVersion = 1;

class Trial {
 public:
  Trial(Device& device, const Format& format, int threads, const TrialSize& size)
      : device_(device),
        x_(device.allocate(4 * size.columns * kMostTrialTokens)),
        out_(device.allocate(4 * size.rows * kMostTrialTokens)) {
    const Tensor tensor = made_up_matrix(format, {size.columns, size.rows}, 16);
    copies_.emplace_back(tensor).upload(device, threads);
    while (std::ssize(copies_) * tensor.bytes() < size.bytes)
      copies_.push_back(copies_[0].copy(device));
    const std::vector<float> x = noise(size.columns * kMostTrialTokens, 1);
    device.upload(x_.get(), x.data(), 4 * std::ssize(x));
  }

  // The least of a few, since nothing makes a product faster by chance.
  double seconds(const Choices& choices, int tokens) {
    Multiplier multiplier(device_, choices);
    multiplier.reserve(copies_[0], tokens);
    multiplier.allocate();
    const std::function<void()> launches = [&] {
      for (size_t i = 0; i < 4 * copies_.size(); ++i) {
        multiplier.multiply(copies_[i % copies_.size()], reinterpret_cast<float*>(x_.get()), tokens,
                            reinterpret_cast<float*>(out_.get()));
      }
    };
    const std::function<void()> run = choices.paths.graphs ? device_.record(launches) : launches;
    std::chrono::duration<double> least = std::chrono::hours(1);
    for (int round = 0; round < 3; ++round) {
      const auto start = std::chrono::steady_clock::now();
      run();
      device_.finish();
      least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
    }
    return least.count();
  }

 private:
  Device& device_;
  Allocation x_;
  Allocation out_;
  std::vector<Matrix> copies_;
};

std::optional<Thresholds> read_thresholds(const std::filesystem::path& path) {
  Thresholds own;
  std::ifstream file(path);
  std::string end;
  file >> own.gemv_tokens >> own.gemv_blocks >> own.few_as_halves >> own.many_as_halves >>
      own.mma_tokens >> end;
  const bool is_valid = end == "end" && own.gemv_tokens >= 1 && own.gemv_tokens <= 8 &&
                        own.gemv_blocks >= 1 && own.gemv_blocks <= 2 &&
                        own.mma_tokens >= kFewTokens && own.mma_tokens % 8 == 0;
  return is_valid ? std::optional(own) : std::nullopt;
}

// A folder that cannot be written only costs another measurement.
void write_thresholds(const std::filesystem::path& path, const Thresholds& own) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  std::ofstream(path) << own.gemv_tokens << ' ' << own.gemv_blocks << ' ' << own.few_as_halves
                      << ' ' << own.many_as_halves << ' ' << own.mma_tokens << " end\n";
}

}  // namespace

Thresholds choose_thresholds(const Layout& layout, const Paths& paths, const TimeProduct& time) {
  Thresholds best;
  const auto prefers = [&](auto field, auto value, int tokens, bool with_wgmma = false) {
    Choices choices{.paths = paths};
    choices.paths.wgmma = with_wgmma;
    choices.thresholds_for(layout) = best;
    const double before = time(choices, tokens);
    choices.thresholds_for(layout).*field = value;
    if (!(time(choices, tokens) < kClearlyFaster * before)) return false;
    best.*field = value;
    return true;
  };
  prefers(&Thresholds::gemv_blocks, 2, 1);
  if (layout.has_narrow_direct_kernel()) prefers(&Thresholds::few_as_halves, true, kFewTokens);
  if (!prefers(&Thresholds::gemv_tokens, 1, 2) && prefers(&Thresholds::gemv_tokens, 4, 4))
    prefers(&Thresholds::gemv_tokens, 8, 8);
  if (layout.has_wide_direct_kernel() && !layout.folds)
    prefers(&Thresholds::many_as_halves, true, 256);
  if (!paths.wgmma) return best;

  // Each threshold is tried at a number of tokens for which it changes the kernel.
  if (prefers(&Thresholds::mma_tokens, 32, 64, true)) {
    prefers(&Thresholds::mma_tokens, kFewTokens, 32, true);
  } else if (prefers(&Thresholds::mma_tokens, 128, 128, true) &&
             prefers(&Thresholds::mma_tokens, 256, 256, true)) {
    prefers(&Thresholds::mma_tokens, kNever, kMostTrialTokens, true);
  }
  return best;
}

Thresholds measure_thresholds(Device& device, const Format& format, const Paths& paths, int threads,
                              const TrialSize& size) {
  Trial trial(device, format, threads, size);
  return choose_thresholds(Layout::of(format), paths, [&](const Choices& choices, int tokens) {
    return trial.seconds(choices, tokens);
  });
}

std::optional<Thresholds> remembered_thresholds(Device& device, const Format& format,
                                                const Paths& paths, int threads,
                                                const std::filesystem::path& folder,
                                                const TrialSize& size) {
  static std::mutex mutex;
  static std::map<std::filesystem::path, Thresholds> known;
  const DeviceInfo& info = device.info();
  const std::string setting = concat(info.name, ' ', info.multiprocessors, ' ', paths.wgmma,
                                     paths.dependent_launch, paths.graphs, ' ', kKernelsVersion);
  // Formats with one layout have the same kernels, and so the first one's name.
  const Format& first = *std::ranges::find(kKernelFormats, Layout::of(format), Layout::of);
  Hasher hasher;
  hasher.add(setting.data(), setting.size());
  const std::filesystem::path path = folder / concat(hasher.hash(), '-', first.gguf_id);

  const std::lock_guard lock(mutex);
  if (known.contains(path)) return known.at(path);
  std::optional<Thresholds> own = folder.empty() ? std::nullopt : read_thresholds(path);
  if (!own) {
    if (device.free_bytes() < 3 * size.bytes) return {};
    own = measure_thresholds(device, format, paths, threads, size);
    if (!folder.empty()) write_thresholds(path, *own);
  }
  return known[path] = *own;
}

std::filesystem::path thresholds_folder() {
  for (const auto& [variable, within] :
       {std::pair{"XDG_CACHE_HOME", "tileq/cuda"}, {"HOME", ".cache/tileq/cuda"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return std::filesystem::path(value) / within;
  }
  return {};
}

std::string thresholds_text(const Thresholds& own, const Paths& paths) {
  return concat(
      "gemv to ", own.gemv_tokens, " tokens", own.gemv_blocks > 1 ? " in two blocks" : "",
      own.few_as_halves ? ", fp16 for few" : "", own.many_as_halves ? ", fp16 for many" : "",
      paths.wgmma && own.mma_tokens < kNever ? concat(", wgmma above ", own.mma_tokens) : "");
}

}  // namespace tileq::cuda
