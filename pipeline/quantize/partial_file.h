// A GGUF file that is still being written, and that outlives an interruption as OUT.tileq-partial:
//
//   zeros for the header   tensors   a record for each tensor   u64 tensor count   signature
//
// A record vouches for a finished tensor with its checksum, so nothing depends on the order in
// which writes reach the disk. Each further shard has such a file too, with its number at the end.
//
// The records must be cut off before the files get their real names. For that moment they are in
// OUT.tileq-records:
//
//   u64 shard count, or 0 for one ordinary file   for each tensor: u64 shard, its record
#pragma once

#include <deque>
#include <map>

#include "ggml/gguf.h"
#include "pipeline/quantize/quantize.h"

namespace tileq {

struct TensorRecord {
  uint64_t key = 0;  // Of the source and the settings.
  uint64_t checksum = 0;
  int64_t offset = 0;
  int64_t bytes = 0;  // Zero until it is finished.
  ErrorSums sums;
};

std::filesystem::path partial_path(const std::filesystem::path& output, size_t shard = 0);

// Whether a run that was stopped has left finished tensors.
bool has_earlier_work(const std::filesystem::path& output);

// What an earlier run left. A file that is absent or damaged holds nothing.
class EarlierWork {
 public:
  explicit EarlierWork(const std::filesystem::path& output);

  bool empty() const { return records_.empty(); }

  struct Found {
    Tensor tensor;
    ErrorSums sums;
  };
  // `planned`, with the finished bytes for this key, if they are there and whole.
  std::optional<Found> find(uint64_t key, const Tensor& planned) const;

 private:
  void add_partial_file(const std::shared_ptr<const MappedFile>& file);
  void add_renamed_files(const std::filesystem::path& output, const MappedFile& records);
  void add(const std::shared_ptr<const MappedFile>& file, const TensorRecord& record);

  std::map<uint64_t, std::pair<std::shared_ptr<const MappedFile>, TensorRecord>> records_;
};

class PartialFile {
 public:
  // The model must outlive it. Until keep(), it leaves nothing behind and replaces nothing.
  PartialFile(const ModelData& model, const std::filesystem::path& output,
              const Shards& shards = {});
  // Calling it again does nothing.
  void keep();

  // `sums` is read once the tensor is written.
  void write(size_t index, const Tensor& tensor, uint64_t key, const ErrorSums& sums, int threads,
             const OnWeights& progress);
  // A tensor that has been written. Only one thread at a time may read it.
  Tensor written(size_t index);
  std::span<const uint64_t> checksums() const { return writer_.checksums(); }
  void commit();
  void discard();

 private:
  // The first file stays open, since its lock guards them all.
  void rest(size_t shard);
  void rename_all();
  void undo_renames(size_t shards);

  const ModelData& model_;
  std::filesystem::path output_;
  bool is_kept_ = false;
  std::string records_;  // As in OUT.tileq-records.
  GgufWriter writer_;
  std::deque<OutputFile> files_;
};

}  // namespace tileq
