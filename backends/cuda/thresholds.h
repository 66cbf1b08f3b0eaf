// Finds out on the device where one kernel overtakes another.
#pragma once

#include <filesystem>
#include <functional>

#include "backends/cuda/choices.h"
#include "backends/cuda/device.h"

namespace tileq::cuda {

// The seconds that a product of so many tokens takes under those choices.
using TimeProduct = std::function<double(const Choices& choices, int tokens)>;

// A first value gives way only to one that is clearly faster.
Thresholds choose_thresholds(const Layout& layout, const Paths& paths, const TimeProduct& time);

// On copies of a matrix of that shape, which take about so many bytes together.
struct TrialSize {
  int64_t rows = 8192;
  int64_t columns = 4096;
  int64_t bytes = 160 << 20;  // Three times an H100's second-level cache.
};
Thresholds measure_thresholds(Device& device, const Format& format, const Paths& paths, int threads,
                              const TrialSize& size = {});

// Those in the folder, or else measured and left there. Kernels round differently, so it is by
// keeping them that results repeat. With an empty folder they last as long as the process. There
// are none if the device lacks the memory to measure.
std::optional<Thresholds> remembered_thresholds(Device& device, const Format& format,
                                                const Paths& paths, int threads,
                                                const std::filesystem::path& folder,
                                                const TrialSize& size = {});

// tileq/cuda in the user's cache, or empty if there is none.
std::filesystem::path thresholds_folder();

// For the log.
std::string thresholds_text(const Thresholds& own, const Paths& paths);

}  // namespace tileq::cuda
