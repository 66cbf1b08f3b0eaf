// The base file of a KL divergence, as llama-perplexity lays it out:
//
//   "_logits_", i32 context, i32 vocabulary, i32 chunks, i32 tokens[chunks * context]
//   for each scored token: f32 step, f32 floor, u16 code[vocabulary rounded up to even]
//
// where ln p = floor + step * code. Logits more than 24 below the largest are raised to that.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "base/mapped_file.h"
#include "base/output_file.h"
#include "pipeline/evaluate/baseline.h"

namespace tileq {

int64_t logits_file_bytes(const Chunks& chunks, int64_t vocabulary);
bool is_logits_file(const std::filesystem::path& path);

// One token's. `log_total` is the logarithm of the sum of exp(logit).
std::string logits_record(std::span<const float> logits, double log_total);

// Records are numbered through the whole file. Both classes take them in any order, from any
// thread.
class LogitsWriter {
 public:
  LogitsWriter(const std::filesystem::path& path, const Chunks& chunks, int64_t vocabulary,
               std::span<const std::filesystem::path> inputs);

  void write(int64_t record, std::string_view bytes);
  void commit() { file_.commit(); }

 private:
  int64_t records_at_;
  OutputFile file_;
};

class LogitsReader final : public Baseline {
 public:
  explicit LogitsReader(const std::filesystem::path& path);

  const Chunks& chunks() const { return chunks_; }
  int64_t vocabulary() const override { return vocabulary_; }
  Record read(int64_t record) const override;

 private:
  void parse_header();

  MappedFile file_;
  Chunks chunks_;
  int64_t vocabulary_ = 0;
};

}  // namespace tileq
