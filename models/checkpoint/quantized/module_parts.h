// What the importers of quantized modules share.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "ggml/tensor.h"
#include "models/checkpoint/quantized/quantization_config.h"
#include "models/checkpoint/safetensors.h"
#include "quants/grouped.h"

namespace tileq {

// A stored tensor whose bytes are known to match its type and shape.
struct Part : StoredTensor {
  std::string name;
  int element_bytes = 0;

  template <class... Words>
  [[noreturn]] void refuse(const Words&... words) const {
    fail("tensor ", name, ": ", words...);
  }
  // -1 stands for any size.
  const Part& expect_shape(const std::vector<int64_t>& wanted) const;
  const Part& expect_integers() const;
  // Refuses a type that is not F16, BF16 or F32.
  Element float_type() const;

  int64_t count() const { return bytes / element_bytes; }
  int word_bits() const { return 8 * element_bytes; }
  const uint8_t* at(int64_t index) const { return file->data() + offset + index * element_bytes; }
  const uint8_t* row(int64_t index) const { return at(index * shape.back()); }
  std::vector<int64_t> integers() const;
  void release() const { file->release(offset, bytes); }
  // Copies `count` elements from `first`, and releases only those.
  std::vector<uint8_t> take(int64_t first, int64_t count) const;
};

// The tensors named MODULE.SOMETHING. Each is removed from the checkpoint as it is taken.
class ModuleParts {
 public:
  ModuleParts(std::string module, std::map<std::string, StoredTensor>& stored)
      : module_(std::move(module)), stored_(stored) {}

  Part take(const std::string& name);
  std::optional<Part> take_if_there(const std::string& name);

  // Fills in the terms of consecutive rows from `first`, with columns in their true order.
  using ReadTerms = std::function<void(int64_t first, std::span<GroupedRow> rows)>;
  // `sources` are released after each piece, so that streaming does not grow the process.
  Tensor tensor(const Grouping& grouping, int64_t columns, int64_t rows, std::vector<int32_t> order,
                std::vector<Part> sources, ReadTerms read) const;

  // The same for a type that is not grouped.
  Tensor tensor(const Format& format, int64_t columns, int64_t rows, Tensor::ReadRows read) const;

  std::string doubt;           // Becomes a warning.
  bool is_transposed = false;  // FP8 weights lie as their floats would.

 private:
  std::string module_;
  std::map<std::string, StoredTensor>& stored_;
};

Tensor import_gptq(ModuleParts& parts, const QuantizationConfig& config);
Tensor import_awq(ModuleParts& parts, const QuantizationConfig& config);
Tensor import_pack_quantized(ModuleParts& parts, const QuantizationConfig& config);
Tensor import_fp8(ModuleParts& parts, const QuantizationConfig& config);
Tensor import_mxfp4(ModuleParts& parts, const QuantizationConfig& config);
Tensor import_bitsandbytes(ModuleParts& parts, const QuantizationConfig& config);

}  // namespace tileq
