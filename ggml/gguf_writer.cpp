#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "ggml/bytes.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "quants/interleaved.h"

namespace tileq {
namespace {

constexpr int64_t kPreambleBytes = 24;  // The signature, the version and two counts.

Metadata shard_keys(const ModelData& model, std::span<const uint64_t> hashes, size_t shard,
                    std::optional<size_t> shards) {
  Metadata keys;
  if (shard == 0) {
    keys = model.metadata;
  } else if (const Value* alignment = model.metadata.find("general.alignment")) {
    keys.set("general.alignment", *alignment);
  }
  if (shards) {
    keys.set(kShardNumberKey, Value::integer(ValueType::kU16, static_cast<int64_t>(shard)));
    keys.set(kShardCountKey, Value::integer(ValueType::kU16, static_cast<int64_t>(*shards)));
    keys.set(kAllTensorsKey, Value::integer(ValueType::kI32, std::ssize(model.tensors())));
  }
  if (shard == 0) store_checksums(model, hashes, keys);
  return keys;
}

void check_count(std::string_view what, size_t count, int64_t limit) {
  if (std::cmp_greater(count, limit))
    fail("there would be ", count, ' ', what, ", above the limit of ", limit);
}

void append_name(std::string& bytes, const std::string& name) {
  if (name.empty()) fail("a key has an empty name");
  check_count("bytes in a name", name.size(), kMaxNameBytes);
  append_text(bytes, name);
}

std::string key_bytes(const Metadata& keys) {
  std::string bytes;
  for (const auto& [key, value] : keys.entries()) {
    append_name(bytes, key);
    value.append_to(bytes);
  }
  return bytes;
}

void add_column_order(const Tensor& tensor, Metadata& keys) {
  if (tensor.column_order.empty()) return;
  check_count("entries in a column order", tensor.column_order.size(), kMaxArrayNumbers);
  keys.set(concat(kColumnOrderPrefix, tensor.name), Value::array(tensor.column_order));
}

std::string entry_bytes(const Tensor& tensor, int64_t offset) {
  std::string bytes;
  append_name(bytes, tensor.name);
  append_number(bytes, static_cast<uint32_t>(tensor.shape.size()));
  for (const int64_t size : tensor.shape) append_number(bytes, size);
  append_number(bytes, tensor.format->gguf_id);
  append_number(bytes, offset);
  return bytes;
}

}  // namespace

Shards fill_shards(const ModelData& model, int64_t most_bytes, int64_t most_tensors) {
  const int64_t alignment = gguf_alignment(model.metadata);
  const std::vector<uint64_t> hashes(model.tensors().size());
  Shards shards;
  int64_t header = 0;
  int64_t data = 0;
  const auto begin_shard = [&] {
    header = kPreambleBytes + std::ssize(key_bytes(shard_keys(model, hashes, shards.size(), 1)));
    data = 0;
    shards.push_back(0);
  };
  begin_shard();
  for (const Tensor& tensor : model.tensors()) {
    Metadata order;
    add_column_order(tensor, order);
    const int64_t entry = std::ssize(key_bytes(order)) + std::ssize(entry_bytes(tensor, 0));
    const int64_t bytes = round_up(tensor.bytes(), alignment);
    if (std::cmp_greater_equal(shards.back(), most_tensors) ||
        round_up(header + entry, alignment) + data + bytes > most_bytes) {
      begin_shard();
    }
    header += entry;
    data += bytes;
    ++shards.back();
  }
  return shards;
}

GgufWriter::GgufWriter(const ModelData& model, const Shards& shards)
    : model_(model),
      alignment_(gguf_alignment(model.metadata)),
      is_split_(!shards.empty()),
      hashes_(model.tensors().size()),
      files_(is_split_ ? shards.size() : 1) {
  check_count("shards", shards.size(), kMaxShards);
  check_count("tensors", hashes_.size(), kMaxTensors);
  for (size_t shard = 0; shard < files_.size(); ++shard) {
    File& file = files_[shard] = {places_.size(), is_split_ ? shards[shard] : hashes_.size()};
    file.bytes = std::ssize(header(shard));
    for (size_t i = file.first; i < file.first + file.count; ++i) {
      places_.push_back({shard, file.bytes});
      file.bytes += round_up(model.tensors()[i].bytes(), alignment_);
    }
  }
}

int64_t GgufWriter::total_bytes() const {
  int64_t total = 0;
  for (const File& file : files_) total += file.bytes;
  return total;
}

// Its length does not depend on the hashes, so it can be written last.
std::string GgufWriter::header(size_t shard) const {
  const File& file = files_[shard];
  Metadata orders;
  std::string entries;
  int64_t offset = 0;
  for (size_t i = file.first; i < file.first + file.count; ++i) {
    const Tensor& tensor = model_.tensors()[i];
    add_column_order(tensor, orders);
    entries += entry_bytes(tensor, offset);
    offset += round_up(tensor.bytes(), alignment_);
  }
  const Metadata keys =
      shard_keys(model_, hashes_, shard, is_split_ ? std::optional(files_.size()) : std::nullopt);

  check_count("keys", keys.entries().size() + orders.entries().size(), kMaxKeys);
  std::string bytes = "GGUF";
  append_number<uint32_t>(bytes, 3);
  append_number<uint64_t>(bytes, file.count);
  append_number<uint64_t>(bytes, keys.entries().size() + orders.entries().size());
  bytes += key_bytes(keys) + key_bytes(orders) + entries;
  bytes.resize(round_up(std::ssize(bytes), alignment_));
  return bytes;
}

uint64_t GgufWriter::write_tensor(OutputFile& file, size_t index, const Tensor& tensor, int threads,
                                  const OnWeights& progress) {
  // Weights between writes. It also bounds the memory of all threads together.
  constexpr int64_t kRoundWeights = 16 << 20;
  const int64_t round =
      round_up(std::max<int64_t>(1, kRoundWeights / tensor.columns()), bundle_rows(*tensor.format));
  Hasher hasher(tensor);
  for (int64_t first = 0; first < tensor.rows(); first += round) {
    const int64_t count = std::min(round, tensor.rows() - first);
    const std::vector<uint8_t> bytes = tensor.read(first, count, threads);
    hasher.add(bytes);
    file.write(places_[index].offset + first * tensor.row_bytes(), bytes.data(), std::ssize(bytes));
    if (progress) progress(count * tensor.columns());
  }
  return hashes_[index] = hasher.hash();
}

void GgufWriter::write_header(OutputFile& file, size_t shard) const {
  const std::string bytes = header(shard);
  file.write(0, bytes.data(), std::ssize(bytes));
}

void write_gguf(const ModelData& model, const std::filesystem::path& path, int threads,
                const std::function<void(int64_t)>& progress) {
  GgufWriter writer(model);
  OutputFile file(path, writer.total_bytes(), model.files);
  int64_t done = 0;
  for (size_t i = 0; i < model.tensors().size(); ++i) {
    writer.write_tensor(file, i, model.tensors()[i], threads, [&](int64_t weights) {
      if (progress) progress(done += weights);
    });
  }
  writer.write_header(file);
  file.commit();
}

}  // namespace tileq
