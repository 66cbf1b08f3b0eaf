#include "tools/quantize/partial_file.h"

#include "ggml/checksums.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

struct Trailer {
  uint64_t tensors = 0;
  std::array<char, 8> signature = {'t', 'i', 'l', 'e', 'q', 'p', 'f', '1'};
};

int64_t record_at(const GgufWriter& writer, size_t index) {
  return writer.file_bytes() + static_cast<int64_t>(index * sizeof(TensorRecord));
}

}  // namespace

fs::path partial_path(const fs::path& output) {
  constexpr size_t kLongestStem = 240;  // A name may have 255 bytes.
  const fs::path target = fs::is_symlink(output) ? fs::weakly_canonical(output) : output;
  return target.parent_path() /
         (target.filename().string().substr(0, kLongestStem) + ".tileq-partial");
}

EarlierWork::EarlierWork(const fs::path& output) {
  if (!fs::is_regular_file(partial_path(output))) return;
  file_ = std::make_shared<const MappedFile>(partial_path(output));
  int64_t end = file_->size() - int64_t{sizeof(Trailer)};
  if (end < 0) return;
  const auto trailer = load_as<Trailer>(file_->data() + end);
  if (trailer.signature != Trailer().signature || trailer.tensors > end / sizeof(TensorRecord))
    return;
  for (uint64_t i = 0; i < trailer.tensors; ++i) {
    end -= sizeof(TensorRecord);
    const auto record = load_as<TensorRecord>(file_->data() + end);
    if (record.bytes > 0 && record.offset > 0 && record.bytes <= end - record.offset)
      records_[record.key] = record;
  }
}

std::optional<EarlierWork::Found> EarlierWork::find(uint64_t key, const Tensor& planned) const {
  const auto found = records_.find(key);
  if (found == records_.end() || found->second.bytes != planned.bytes()) return {};
  const TensorRecord& record = found->second;
  Tensor tensor = planned;
  tensor.read_rows = MappedRows{file_, record.offset, planned.row_bytes()};
  Hasher hasher(tensor);
  for (int64_t first = 0; first < tensor.rows(); first += tensor.rows_per_piece()) {
    hasher.add(tensor.read(first, std::min(tensor.rows_per_piece(), tensor.rows() - first)));
  }
  if (hasher.hash() != record.checksum) return {};
  return Found{tensor, record.sums};
}

PartialFile::PartialFile(const ModelData& model, const fs::path& output)
    : output_(output),
      writer_(model),
      file_(output, record_at(writer_, model.tensors().size()) + int64_t{sizeof(Trailer)},
            model.files) {
  const Trailer trailer{model.tensors().size()};
  file_.write(record_at(writer_, trailer.tensors), &trailer, sizeof(trailer));
}

void PartialFile::write(size_t index, const Tensor& tensor, uint64_t key, const ErrorSums& sums,
                        int threads, const OnWeights& progress) {
  const uint64_t checksum = writer_.write_tensor(file_, index, tensor, threads, progress);
  const TensorRecord record{key, checksum, writer_.offset(index), tensor.bytes(), sums};
  file_.write(record_at(writer_, index), &record, sizeof(record));
}

void PartialFile::commit() {
  writer_.write_header(file_);
  file_.cut(writer_.file_bytes());
  file_.commit();
}

}  // namespace tileq
