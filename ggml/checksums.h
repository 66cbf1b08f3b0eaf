// Each tensor's bytes have a 64-bit XXH3 hash, kept in one array of strings that other readers
// ignore. An entry is "TYPE:HASH:NAME". Other quantizers copy keys that they do not know, and the
// type tells a tensor that they rewrote from one that is damaged.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ggml/model_data.h"

namespace tileq {

inline constexpr const char* kChecksumsKey = "tileq.checksums.xxh3";
inline constexpr const char* kChecksumAdvice =
    ". If another program changed the tensors, as merging a LoRA does, use --ignore-checksums";

class Hasher {
 public:
  Hasher();
  // A checksum starts with the tensor's column order, if it has one, and is then given its bytes.
  explicit Hasher(const Tensor& tensor);

  void add(const void* bytes, size_t count);
  template <class Values>
  void add(const Values& values) {
    add(std::data(values), std::size(values) * sizeof(*std::data(values)));
  }
  // As fast as they can be read.
  void add_rows(const Tensor& tensor, int64_t first, int64_t count, int threads = 1);
  uint64_t hash() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// `hashes` follows the order of the model's tensors.
void store_checksums(const ModelData& model, std::span<const uint64_t> hashes, Metadata& metadata);

// For each tensor, its stored checksum, if it has one for its type.
std::vector<std::optional<uint64_t>> stored_checksums(const ModelData& model);

// A problem for each tensor that has a checksum but is gone. Another program may drop tensors, so
// they count only if a stranger has come.
std::vector<std::string> missing_tensors(const ModelData& model);

struct Verification {
  int64_t matched = 0;    // Tensors whose checksum is right.
  int64_t unchecked = 0;  // Those with none, or with one for another type.
  std::vector<std::string> problems;
};

// Reads every tensor, checking that it is finite and matches its checksum.
Verification verify_tensors(const ModelData& model, int threads = 1);
// Checks only the checksums, as fast as the tensors can be read.
Verification verify_checksums(const ModelData& model, int threads = 1);

}  // namespace tileq
