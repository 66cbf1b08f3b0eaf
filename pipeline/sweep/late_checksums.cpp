#include "pipeline/sweep/late_checksums.h"

#include <cmath>

#include "base/error.h"
#include "base/parallel.h"
#include "models/checkpoint/holes.h"

namespace tileq {

LateChecksums::LateChecksums(const ModelData& model, std::string path, int threads)
    : path_(std::move(path)), threads_(threads) {
  std::map<std::string, double> small;
  concerning(path_, [&] {
    if (const auto missing = missing_tensors(model); !missing.empty())
      fail(missing[0], kChecksumAdvice);
    const std::vector<std::optional<uint64_t>> checksums = stored_checksums(model);
    for (size_t i = 0; i < checksums.size(); ++i) {
      const Tensor& tensor = model.tensors()[i];
      if (const std::optional<uint64_t> checksum = checksums[i])
        open_.emplace(tensor.name, Reading{tensor, *checksum, Hasher(tensor)});
      // Gains, biases and convolutions are no part's weights.
      if (tensor.rows() == 1 || tensor.columns() < 32 || !tensor.name.ends_with(".weight"))
        small[tensor.name] = 1;
    }
    if (open_.size() < checksums.size()) refuse_holes(model);
  });
  read(small);
}

void LateChecksums::read(const std::map<std::string, double>& tensors) {
  std::vector<std::pair<Reading*, int64_t>> ends;
  for (const auto& [name, fraction] : tensors) {
    const auto found = open_.find(name);
    if (found == open_.end()) continue;
    const auto rows = static_cast<double>(found->second.tensor.rows());
    ends.emplace_back(&found->second, std::llround(fraction * rows));
  }
  parallel_for(threads_, std::ssize(ends), [&](int64_t i) {
    const auto [reading, end] = ends[i];
    if (end <= reading->rows_done) return;
    reading->hasher.add_rows(reading->tensor, reading->rows_done, end - reading->rows_done);
    reading->rows_done = end;
    if (end == reading->tensor.rows() && reading->hasher.hash() != reading->checksum) {
      fail(path_, ": tensor ", reading->tensor.name, ": its bytes do not match its checksum",
           kChecksumAdvice);
    }
  });
}

void LateChecksums::check(const GraphPart& part) {
  std::map<std::string, double> tensors;
  for (const auto& [whole, own, first_matrix] : part.weights) {
    tensors[whole->name] = static_cast<double>(first_matrix + own->matrices()) /
                           static_cast<double>(whole->matrices());
  }
  read(tensors);
}

void LateChecksums::check(const std::string& tensor) { read({{tensor, 1}}); }

void LateChecksums::check_rest() {
  std::map<std::string, double> tensors;
  for (const auto& entry : open_) tensors[entry.first] = 1;
  read(tensors);
}

void LateChecksums::skip(const GraphPart& part) {
  for (const GraphPart::Weights& weights : part.weights) skip(weights.whole->name);
}

}  // namespace tileq
