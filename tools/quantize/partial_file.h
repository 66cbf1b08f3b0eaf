// A GGUF file that is still being written, and that outlives an interruption as OUT.tileq-partial:
//
//   zeros for the header   tensors   a record for each tensor   u64 tensor count   signature
//
// A record vouches for a finished tensor with its checksum, so nothing depends on the order in
// which writes reach the disk.
#pragma once

#include <map>

#include "ggml/gguf.h"
#include "tools/quantize/quantize.h"

namespace tileq {

struct TensorRecord {
  uint64_t key = 0;  // Of the source and the settings.
  uint64_t checksum = 0;
  int64_t offset = 0;
  int64_t bytes = 0;  // Zero until it is finished.
  ErrorSums sums;
};

std::filesystem::path partial_path(const std::filesystem::path& output);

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
  std::shared_ptr<const MappedFile> file_;
  std::map<uint64_t, TensorRecord> records_;
};

class PartialFile {
 public:
  // The model must outlive it. Until keep(), it leaves nothing behind and replaces nothing.
  PartialFile(const ModelData& model, const std::filesystem::path& output);
  void keep() { file_.keep_as(partial_path(output_)); }

  // `sums` is read once the tensor is written.
  void write(size_t index, const Tensor& tensor, uint64_t key, const ErrorSums& sums, int threads,
             const OnWeights& progress);
  void commit();
  void discard() { file_.discard(); }

 private:
  std::filesystem::path output_;
  GgufWriter writer_;
  OutputFile file_;
};

}  // namespace tileq
