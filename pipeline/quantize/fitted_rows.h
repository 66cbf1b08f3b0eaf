// Rows of a tensor that wait in the work folder until all its others are fitted too. They come from
// a group of experts, or from a rank that does not write the output.
#pragma once

#include "ggml/tensor.h"
#include "pipeline/work_folder.h"
#include "quants/encode.h"

namespace tileq {

// A file's name has the tensor's fit key and its range of rows. It holds them and their ErrorSums.
class FittedRows {
 public:
  explicit FittedRows(WorkFolder& folder) : folder_(folder) {}

  void put(uint64_t key, int64_t first, int64_t end, std::span<const uint8_t> bytes,
           const ErrorSums& sums);

  // Lists the folder, for the calls below.
  void look();
  bool has_any() const { return !ranges_.empty(); }

  struct Found {
    Tensor tensor;  // For one thread, which reads it in order.
    ErrorSums sums;
  };
  // `planned` with these rows, if all are there and whole.
  std::optional<Found> find(uint64_t key, const Tensor& planned) const;
  void remove(uint64_t key);
  void remove_all();

 private:
  struct Range {
    int64_t end;
    std::string name;
  };
  using Ranges = std::map<int64_t, Range>;  // By their first row.

  WorkFolder& folder_;
  std::map<uint64_t, Ranges> ranges_;
};

}  // namespace tileq
