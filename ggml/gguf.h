#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "ggml/model_data.h"

namespace tileq {

inline constexpr int64_t kMaxKeys = 1 << 16;
inline constexpr int64_t kMaxTensors = 1 << 18;
inline constexpr int64_t kMaxNameBytes = 1 << 10;

// Followed by a tensor's name, it is the key of that tensor's column order.
inline constexpr std::string_view kColumnOrderPrefix = "tileq.columns.";

// Maps a file of version 2 or 3 and checks all of its structure. Tensors are read on demand.
ModelData read_gguf(const std::filesystem::path& path);

// Writes version 3, with checksums. Tensors are pulled through read_rows a piece at a time, on up
// to `threads` threads, so memory does not grow with the model. `progress` is told how many weights
// are done, and may throw to stop. The file appears only if all goes well.
void write_gguf(const ModelData& model, const std::filesystem::path& path, int threads = 1,
                const std::function<void(int64_t weights)>& progress = {});

// general.alignment, checked.
int64_t gguf_alignment(const Metadata& metadata);

}  // namespace tileq
