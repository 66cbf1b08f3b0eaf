#include "pipeline/quantize/partial_file.h"

#include <cstdlib>

#include "base/cancel.h"
#include "ggml/checksums.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRecordsEnding = ".tileq-records";
constexpr std::string_view kOldEnding = ".tileq-old";

struct Trailer {
  uint64_t tensors = 0;
  std::array<char, 8> signature = {'t', 'i', 'l', 'e', 'q', 'p', 'f', '1'};
};

int64_t record_at(const GgufWriter::File& file, size_t index) {
  return file.bytes + static_cast<int64_t>((index - file.first) * sizeof(TensorRecord));
}

// An earlier run may have had more shards, and a kill may have left gaps among them.
void remove_further_shards(const fs::path& output, std::string_view ending, size_t first) {
  const fs::path folder = beside(output, ending).parent_path() / ".";
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const size_t number = std::strtoul(&name[name.rfind('-') + 1], nullptr, 10);
    if (number > first && beside(output, ending, number - 1).filename() == name)
      fs::remove(entry.path(), ignored);
  }
}

}  // namespace

fs::path partial_path(const fs::path& output, size_t shard) {
  return beside(output, kPartialEnding, shard);
}

bool has_earlier_work(const fs::path& output) {
  return fs::exists(partial_path(output)) || fs::exists(beside(output, kRecordsEnding));
}

EarlierWork::EarlierWork(const fs::path& output) {
  for (size_t shard = 0; fs::is_regular_file(partial_path(output, shard)); ++shard) {
    add_partial_file(std::make_shared<const MappedFile>(partial_path(output, shard)));
  }
  if (const fs::path records = beside(output, kRecordsEnding); fs::is_regular_file(records))
    add_renamed_files(output, MappedFile(records));
}

void EarlierWork::add_partial_file(const std::shared_ptr<const MappedFile>& file) {
  int64_t end = file->size() - int64_t{sizeof(Trailer)};
  if (end < 0) return;
  const auto trailer = load_as<Trailer>(file->data() + end);
  if (trailer.signature != Trailer().signature || trailer.tensors > end / sizeof(TensorRecord))
    return;
  for (uint64_t i = 0; i < trailer.tensors; ++i) {
    end -= sizeof(TensorRecord);
    add(file, load_as<TensorRecord>(file->data() + end));
  }
}

// Each shard is under one name or the other. A tensor's checksum tells if that is still so.
void EarlierWork::add_renamed_files(const fs::path& output, const MappedFile& records) {
  ByteReader reader(records.text());
  if (reader.remaining() < sizeof(uint64_t)) return;
  const auto count = std::min<uint64_t>(reader.number<uint64_t>(), kMaxShards);
  std::vector<std::shared_ptr<const MappedFile>> files;
  for (fs::path path : shard_paths(output, Shards(count))) {
    if (const fs::path partial = partial_path(output, files.size()); fs::exists(partial))
      path = partial;
    files.push_back(fs::is_regular_file(path) ? std::make_shared<const MappedFile>(path) : nullptr);
  }
  while (reader.remaining() >= sizeof(uint64_t) + sizeof(TensorRecord)) {
    const auto shard = reader.number<uint64_t>();
    const auto record = reader.number<TensorRecord>();
    if (shard < files.size() && files[shard]) add(files[shard], record);
  }
}

void EarlierWork::add(const std::shared_ptr<const MappedFile>& file, const TensorRecord& record) {
  if (record.bytes > 0 && record.offset > 0 && record.bytes <= file->size() - record.offset)
    records_.try_emplace(record.key, file, record);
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
    check_cancelled();
    hasher.add(tensor.read(first, std::min(tensor.rows_per_piece(), tensor.rows() - first)));
  }
  if (hasher.hash() != record.checksum) return {};
  return Found{tensor, record.sums};
}

PartialFile::PartialFile(const ModelData& model, const fs::path& output, const Shards& shards)
    : model_(model), output_(output), writer_(model, shards) {
  append_number<uint64_t>(records_, shards.size());
  const Inputs inputs(model.files);
  for (const fs::path& path : shard_paths(output, shards)) {
    const size_t shard = files_.size();
    const GgufWriter::File& file = writer_.files()[shard];
    const Trailer trailer{file.count};
    const int64_t end = record_at(file, file.first + file.count);
    inputs.refuse(path);
    for (const std::string_view ending : {kDraftEnding, kPartialEnding})
      inputs.refuse(beside(output, ending, shard));
    files_.emplace_back(path, output, shard);
    // With the lock held, and before the room that they take is needed.
    if (shard == 0) remove_further_shards(output, kDraftEnding, 1);
    files_[shard].reserve(end + int64_t{sizeof(trailer)});
    files_[shard].write(end, &trailer, sizeof(trailer));
    rest(shard);
  }
}

void PartialFile::rest(size_t shard) {
  if (shard > 0) files_[shard].rest();
}

void PartialFile::keep() {
  if (std::exchange(is_kept_, true)) return;
  const auto lock = lock_drafts();
  for (size_t shard = 0; shard < files_.size(); ++shard) {
    files_[shard].keep();
    rest(shard);
  }
  remove_further_shards(output_, kPartialEnding, files_.size());
  fs::remove(beside(output_, kRecordsEnding));
}

void PartialFile::write(size_t index, const Tensor& tensor, uint64_t key, const ErrorSums& sums,
                        int threads, const OnWeights& progress) {
  const auto [shard, offset] = writer_.place(index);
  const uint64_t checksum = writer_.write_tensor(files_[shard], index, tensor, threads, progress);
  const TensorRecord record{key, checksum, offset, tensor.bytes(), sums};
  files_[shard].write(record_at(writer_.files()[shard], index), &record, sizeof(record));
  append_number<uint64_t>(records_, shard);
  append_number(records_, record);
  rest(shard);
}

Tensor PartialFile::written(size_t index) {
  Tensor tensor = model_.tensors()[index];
  tensor.read_rows = [this, place = writer_.place(index), stride = tensor.row_bytes()](
                         int64_t first, int64_t count, uint8_t* out) {
    files_[place.file].read(place.offset + first * stride, out, count * stride);
    rest(place.file);
  };
  return tensor;
}

void PartialFile::commit() {
  for (size_t shard = 0; shard < files_.size(); ++shard) {
    writer_.write_header(files_[shard], shard);
    files_[shard].flush();
    rest(shard);
  }
  const auto lock = lock_drafts();  // A signal then waits, and only a kill can come in between.
  if (is_kept_) write_whole_file(beside(output_, kRecordsEnding), records_, {});
  rename_all();
  if (is_kept_) fs::remove(beside(output_, kRecordsEnding));
}

// Shards cannot be renamed all at once. An earlier set steps aside and the new first shard comes
// last, so old and new ones never pass for a set, and neither set is gone before the other is
// whole.
void PartialFile::rename_all() {
  const auto rename = [&](size_t shard) {
    files_[shard].cut(writer_.files()[shard].bytes);
    files_[shard].commit();
  };
  if (files_.size() == 1) return rename(0);
  // Outputs of other names, such as NAME and NAME.gguf, have the same shards but not the same lock.
  const OutputFile claim(beside(files_[0].path(), ".tileq-set"), 0);
  size_t vacated = 0;
  try {
    for (; vacated < files_.size(); ++vacated) {
      const fs::path& path = files_[vacated].path();
      if (fs::exists(path)) fs::rename(path, beside(path, kOldEnding));
    }
    for (size_t shard = files_.size(); shard-- > 0;) rename(shard);
  } catch (...) {
    undo_renames(vacated);
    throw;
  }
  for (const OutputFile& file : files_) fs::remove(beside(file.path(), kOldEnding));
}

void PartialFile::undo_renames(size_t shards) {
  std::error_code ignored;
  for (size_t shard = 0; shard < shards; ++shard) {
    const fs::path& path = files_[shard].path();
    if (is_kept_) {
      fs::rename(path, partial_path(output_, shard), ignored);
      if (fs::exists(path, ignored)) return;  // Both sets then stay, as after a kill.
    }
    fs::remove(path, ignored);
  }
  for (size_t shard = shards; shard-- > 0;)
    fs::rename(beside(files_[shard].path(), kOldEnding), files_[shard].path(), ignored);
}

void PartialFile::discard() {
  for (OutputFile& file : files_) file.discard();
}

}  // namespace tileq
