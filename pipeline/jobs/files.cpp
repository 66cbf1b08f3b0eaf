#include "pipeline/jobs/files.h"

#include <algorithm>

#include "base/cancel.h"
#include "base/output_file.h"
#include "ggml/bundles.h"
#include "ggml/checksums.h"
#include "models/checkpoint/holes.h"

namespace tileq {

void list_options(OptionList& list, FileOptions& options) {
  list.add("MODEL", &options.model, kModelHelp).required();
}

void list_options(OptionList& list, DumpOptions& options) {
  list_options(list, static_cast<FileOptions&>(options));
  list.add("TENSOR", &options.tensor, "Its GGUF name").required();
  list.add("OUT", &options.output, "The file to write").required();
  list_ignore_checksums(list, options.ignore_checksums);
}

ModelData inspect_model(const FileOptions& options, Monitor& monitor) {
  return open_and_warn(options.model, Need::kWeights, monitor);
}

VerifyResult verify_model(const FileOptions& options, Monitor& monitor) {
  const ModelData model = inspect_model(options, monitor);
  const Verification found = concerning(options.model, [&] { return verify_tensors(model); });
  for (const std::string& problem : found.problems) monitor.log(problem);
  if (!found.problems.empty()) {
    fail(options.model, ": damage in ", found.problems.size(), " of ", model.tensors().size(),
         " tensors");
  }
  if (found.unchecked > 0) concerning(options.model, [&] { refuse_holes(model); });
  const auto is_foreign = [](const Tensor& tensor) {
    return tensor.format->is_foreign || !has_whole_bundles(tensor);
  };
  return {std::ssize(model.tensors()), found.matched, found.unchecked,
          std::ranges::count_if(model.tensors(), is_foreign)};
}

DumpResult dump_tensor(const DumpOptions& options, Monitor& monitor) {
  const ModelData model = inspect_model(options, monitor);
  const Tensor& tensor = model.tensor(options.tensor);
  tensor.check_decodable();
  ModelData alone;
  alone.metadata = model.metadata;
  alone.files = model.files;
  alone.add(tensor);
  refuse_damage(alone, options.model, {.ignore_checksums = options.ignore_checksums});
  const int64_t row_bytes = tensor.columns() * int64_t{sizeof(float)};
  OutputFile file(options.output, tensor.rows() * row_bytes, model.files);
  for (int64_t first = 0; first < tensor.rows(); first += tensor.rows_per_piece()) {
    check_cancelled();
    const int64_t count = std::min(tensor.rows_per_piece(), tensor.rows() - first);
    file.write(first * row_bytes, tensor.decode(first, count).data(), count * row_bytes);
  }
  file.commit();
  monitor.log(concat("wrote ", tensor.rows(), " rows of ", tensor.columns(), " fp32 values to ",
                     options.output));
  return {tensor.rows(), tensor.columns()};
}

}  // namespace tileq
