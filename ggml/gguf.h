#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "base/output_file.h"
#include "ggml/model_data.h"

namespace tileq {

inline constexpr int64_t kMaxKeys = 1 << 16;
inline constexpr int64_t kMaxTensors = 1 << 18;
inline constexpr int64_t kMaxNameBytes = 1 << 10;

// Followed by a tensor's name, it is the key of that tensor's column order.
inline constexpr std::string_view kColumnOrderPrefix = "tileq.columns.";

// Maps a file of version 2 or 3 and checks all of its structure. Tensors are read on demand.
// The name of any shard opens them all.
ModelData read_gguf(const std::filesystem::path& path);

// It is told how many more weights are done, and may throw to stop.
using OnWeights = std::function<void(int64_t weights)>;

// Fills each shard up to either limit. One that has a single tensor, or only the keys, may be
// larger than `most_bytes`.
Shards fill_shards(const ModelData& model, int64_t most_bytes, int64_t most_tensors);

// Lays out files of version 3, with checksums, and writes their tensors in any order.
class GgufWriter {
 public:
  // The model must outlive the writer.
  explicit GgufWriter(const ModelData& model, const Shards& shards = {});

  struct File {
    size_t first = 0;  // Of its tensors.
    size_t count = 0;
    int64_t bytes = 0;
  };
  struct Place {
    size_t file = 0;
    int64_t offset = 0;
  };
  const std::vector<File>& files() const { return files_; }
  const Place& place(size_t index) const { return places_[index]; }
  int64_t total_bytes() const;

  // Writes `tensor` in the place of the model's own, and returns its checksum. It is pulled through
  // read_rows a piece at a time, on up to `threads` threads, so memory does not grow with it.
  uint64_t write_tensor(OutputFile& file, size_t index, const Tensor& tensor, int threads,
                        const OnWeights& progress = {});
  std::span<const uint64_t> checksums() const { return hashes_; }
  // After all the tensors.
  void write_header(OutputFile& file, size_t shard = 0) const;

 private:
  std::string header(size_t shard) const;

  const ModelData& model_;
  int64_t alignment_;
  bool is_split_;
  std::vector<uint64_t> hashes_;
  std::vector<File> files_;
  std::vector<Place> places_;
};

// All of it, in order. `progress` is told how many weights are done so far. The file appears only
// if all goes well.
void write_gguf(const ModelData& model, const std::filesystem::path& path, int threads = 1,
                const std::function<void(int64_t weights)>& progress = {});

// general.alignment, checked.
int64_t gguf_alignment(const Metadata& metadata);

}  // namespace tileq
