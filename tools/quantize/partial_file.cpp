#include "tools/quantize/partial_file.h"

#include "ggml/checksums.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

struct Trailer {
  uint64_t tensors = 0;
  std::array<char, 8> signature = {'t', 'i', 'l', 'e', 'q', 'p', 'f', '1'};
};

int64_t record_at(const GgufWriter::File& file, size_t index) {
  return file.bytes + static_cast<int64_t>((index - file.first) * sizeof(TensorRecord));
}

}  // namespace

fs::path partial_path(const fs::path& output, size_t shard) {
  const std::string ending = shard == 0 ? ".tileq-partial" : concat(".tileq-partial-", shard + 1);
  const size_t longest_stem = 254 - ending.size();  // A name may have 255 bytes.
  const fs::path target = fs::is_symlink(output) ? fs::weakly_canonical(output) : output;
  return target.parent_path() / (target.filename().string().substr(0, longest_stem) + ending);
}

EarlierWork::EarlierWork(const fs::path& output) {
  for (size_t shard = 0; fs::is_regular_file(partial_path(output, shard)); ++shard) {
    add(std::make_shared<const MappedFile>(partial_path(output, shard)));
  }
}

void EarlierWork::add(const std::shared_ptr<const MappedFile>& file) {
  int64_t end = file->size() - int64_t{sizeof(Trailer)};
  if (end < 0) return;
  const auto trailer = load_as<Trailer>(file->data() + end);
  if (trailer.signature != Trailer().signature || trailer.tensors > end / sizeof(TensorRecord))
    return;
  for (uint64_t i = 0; i < trailer.tensors; ++i) {
    end -= sizeof(TensorRecord);
    const auto record = load_as<TensorRecord>(file->data() + end);
    if (record.bytes > 0 && record.offset > 0 && record.bytes <= end - record.offset)
      records_[record.key] = {file, record};
  }
}

std::optional<EarlierWork::Found> EarlierWork::find(uint64_t key, const Tensor& planned) const {
  const auto found = records_.find(key);
  if (found == records_.end()) return {};
  const auto& [file, record] = found->second;
  if (record.bytes != planned.bytes()) return {};
  Tensor tensor = planned;
  tensor.read_rows = MappedRows{file, record.offset, planned.row_bytes()};
  Hasher hasher(tensor);
  for (int64_t first = 0; first < tensor.rows(); first += tensor.rows_per_piece()) {
    hasher.add(tensor.read(first, std::min(tensor.rows_per_piece(), tensor.rows() - first)));
  }
  if (hasher.hash() != record.checksum) return {};
  return Found{tensor, record.sums};
}

PartialFile::PartialFile(const ModelData& model, const fs::path& output, const Shards& shards)
    : output_(output), paths_(shard_paths(output, shards)), writer_(model, shards) {
  const Inputs inputs(model.files);
  for (size_t shard = 0; shard < paths_.size(); ++shard) {
    const GgufWriter::File& file = writer_.files()[shard];
    const Trailer trailer{file.count};
    const int64_t end = record_at(file, file.first + file.count);
    inputs.refuse(paths_[shard]);
    files_.emplace_back(paths_[shard], end + int64_t{sizeof(trailer)})
        .write(end, &trailer, sizeof(trailer));
    rest(shard);
  }
}

void PartialFile::rest(size_t shard) {
  if (shard > 0) files_[shard].rest();
}

void PartialFile::keep() {
  for (size_t shard = 0; shard < files_.size(); ++shard) {
    files_[shard].keep_as(partial_path(output_, shard));
    rest(shard);
  }
  // An earlier run may have had more shards.
  for (size_t shard = files_.size(); fs::remove(partial_path(output_, shard));) ++shard;
}

void PartialFile::write(size_t index, const Tensor& tensor, uint64_t key, const ErrorSums& sums,
                        int threads, const OnWeights& progress) {
  const auto [shard, offset] = writer_.place(index);
  const uint64_t checksum = writer_.write_tensor(files_[shard], index, tensor, threads, progress);
  const TensorRecord record{key, checksum, offset, tensor.bytes(), sums};
  files_[shard].write(record_at(writer_.files()[shard], index), &record, sizeof(record));
  rest(shard);
}

void PartialFile::commit() {
  for (size_t shard = 0; shard < files_.size(); ++shard) {
    writer_.write_header(files_[shard], shard);
    files_[shard].cut(writer_.files()[shard].bytes);
    files_[shard].flush();
    rest(shard);
  }
  // Shards cannot be renamed all at once. Without the first, old and new ones never pass for a set.
  if (files_.size() > 1) fs::remove(fs::weakly_canonical(paths_[0]));
  for (size_t shard = files_.size(); shard > 0; --shard) files_[shard - 1].commit();
}

void PartialFile::discard() {
  for (OutputFile& file : files_) file.discard();
}

}  // namespace tileq
