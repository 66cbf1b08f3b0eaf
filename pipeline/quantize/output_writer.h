#pragma once

#include "pipeline/quantize/fit_keys.h"
#include "pipeline/quantize/fitted_rows.h"
#include "pipeline/quantize/partial_file.h"

namespace tileq {

// One output, while it is being written. Until open(), it only knows which tensors it still lacks,
// and so it stays on all ranks but the first.
class OutputWriter {
 public:
  OutputWriter(Output& output, FitKeys& keys, const WriteOptions& options);

  // Takes what an earlier run and the donors have.
  void open();
  // Every rank must call it, and learns what the first lacks.
  void agree(Ranks& ranks);

  const Quantization& quantization() const { return output_.quantization; }
  Conversion& conversion(size_t index) { return output_.quantization.conversions()[index]; }
  const Tensor& planned(size_t index) const { return quantization().result().tensors()[index]; }
  uint64_t key(size_t index);
  std::string path() const { return output_.path; }
  bool has(size_t index) const { return is_written_[index] != 0; }

  // Each writes a tensor: by fitting it, from another output that has it, or from fitted rows.
  void make(size_t index, const OnWeights& progress);
  void share(size_t index, OutputWriter& other);
  bool collect(size_t index, const FittedRows& rows, bool counts_as_resumed);

  void commit();
  void give_up();

 private:
  void take_from(const Donor& donor);
  void write(size_t index, const Tensor& tensor, int threads, const OnWeights& progress);
  void take(size_t index, const Tensor& tensor, const ErrorSums& sums);
  void keep();

  Output& output_;
  FitKeys& keys_;
  const WriteOptions& options_;
  std::unique_ptr<PartialFile> file_;
  bool spares_earlier_work_ = false;
  std::map<size_t, uint64_t> known_keys_;
  std::string is_written_;  // A flag for each tensor.
};

}  // namespace tileq
