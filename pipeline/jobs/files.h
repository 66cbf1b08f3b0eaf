// The jobs that look into a model without running it.
#pragma once

#include "pipeline/loading.h"

namespace tileq {

struct FileOptions {
  std::string model{};
};

void list_options(OptionList& list, FileOptions& options);

// Its keys and tensors. A folder's tokenizer is not read.
ModelData inspect_model(const FileOptions& options, Monitor& monitor);

// Counts of tensors.
struct VerifyResult {
  int64_t tensors = 0;
  int64_t matched = 0;    // Their checksum is right.
  int64_t unchecked = 0;  // They have none.
  int64_t foreign = 0;    // tileq cannot decode them, so their values may not be finite.
};

// Logs each damaged tensor, and then refuses the model.
VerifyResult verify_model(const FileOptions& options, Monitor& monitor);

struct DumpOptions : FileOptions {
  std::string tensor{};
  std::string output{};
  bool ignore_checksums = false;
};

void list_options(OptionList& list, DumpOptions& options);

struct DumpResult {
  int64_t rows = 0;
  int64_t columns = 0;
};

// As raw fp32 rows.
DumpResult dump_tensor(const DumpOptions& options, Monitor& monitor);

}  // namespace tileq
