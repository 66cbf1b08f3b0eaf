#include <algorithm>
#include <bit>
#include <memory>

#include "base/arithmetic.h"
#include "base/mapped_file.h"
#include "base/os/os.h"
#include "base/placeholder.h"
#include "ggml/bytes.h"
#include "ggml/gguf.h"
#include "quants/foreign.h"

namespace tileq {
namespace {

struct TensorEntry {
  Tensor tensor;
  int64_t offset;
};

void check_signature(ByteReader& reader) {
  if (reader.remaining() == 0) fail("the file is empty");
  if (reader.take(4) != "GGUF") fail("it is not a GGUF file: it does not begin with 'GGUF'");
  const auto version = reader.number<uint32_t>();
  if (version == 0x02000000 || version == 0x03000000) fail("big-endian GGUF is not supported");
  if (version != 2 && version != 3) {
    fail("it is GGUF version ", version, ", but tileq reads 2 and 3");
  }
}

int64_t read_bounded(ByteReader& reader, std::string_view what, int64_t limit) {
  const auto value = reader.number<uint64_t>();
  if (value > static_cast<uint64_t>(limit)) {
    fail(what, " is ", value, ", above the limit of ", limit);
  }
  return static_cast<int64_t>(value);
}

std::string read_name(ByteReader& reader) {
  return std::string(reader.take(read_bounded(reader, "the length of a name", kMaxNameBytes)));
}

void skip_keys(ByteReader& reader, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const std::string key = read_name(reader);
    if (key.empty()) fail("key number ", i, " has an empty name");
    concerning("key " + key, [&] { Value::skip(reader); });
  }
}

// Column orders belong to their tensors, so they are kept apart from the model's keys.
void read_keys(ByteReader& reader, int64_t count, Metadata& metadata, Metadata& orders) {
  for (int64_t i = 0; i < count; ++i) {
    const std::string key = read_name(reader);
    Metadata& place = key.starts_with(kColumnOrderPrefix) ? orders : metadata;
    if (place.find(key) != nullptr) fail("the key ", key, " occurs twice");
    place.set(key, Value::read(reader));
  }
}

std::vector<int32_t> column_order(const Metadata& orders, const Tensor& tensor) {
  const std::string key = concat(kColumnOrderPrefix, tensor.name);
  std::vector<int32_t> order;
  if (orders.find(key) == nullptr) return order;
  for (const int64_t column : orders.integers(key, tensor.columns() * tensor.matrices())) {
    order.push_back(static_cast<int32_t>(std::clamp<int64_t>(column, -1, kMaxRowWeights)));
  }
  return order;
}

TensorEntry read_tensor_entry(ByteReader& reader) {
  TensorEntry entry{};
  Tensor& tensor = entry.tensor;
  tensor.name = read_name(reader);
  concerning("tensor " + tensor.name, [&] {
    const auto rank = reader.number<uint32_t>();
    if (rank > kMaxRank) fail("its rank is ", rank, ", above the limit of ", kMaxRank);
    for (uint32_t axis = 0; axis < rank; ++axis) {
      tensor.shape.push_back(read_bounded(reader, "a size", kMaxSize));
    }
    const auto id = reader.number<uint32_t>();
    tensor.format = find_any_format(id);
    if (tensor.format == nullptr) fail("its type id is ", id, ", which tileq does not know");
    entry.offset = read_bounded(reader, "its offset", kMaxSize);
  });
  check_shape(tensor);
  return entry;
}

bool starts_with_zeros(std::string_view bytes) {
  constexpr size_t kLookedAt = 1 << 20;
  return bytes.substr(0, kLookedAt).find_first_not_of('\0') == std::string_view::npos;
}

// A download that was resumed badly repeats some bytes, and one that was abandoned leaves zeros.
void check_ending(const MappedFile& file, int64_t end, ModelData& model) {
  if (end < file.size()) {
    const std::string excess =
        concat("its tensors end at byte ", end, ", but it has ", file.size());
    if (!starts_with_zeros(file.text().substr(end))) {
      fail("the file is damaged: ", excess, ", as after a download that was resumed badly");
    }
    model.warnings.push_back(excess);
  }
  if (model.tensors().empty()) return;
  const Tensor& last = model.tensors().back();
  if (last.name.ends_with(".weight") &&
      starts_with_zeros(file.text().substr(last.mapped()->start, last.bytes()))) {
    model.warnings.push_back(concat("its last tensor, ", last.name,
                                    ", holds zeros, as if the file were not fully downloaded"));
  }
}

ModelData parse(const std::shared_ptr<const MappedFile>& file) {
  refuse_placeholder(file->text());
  ByteReader reader(file->text());
  check_signature(reader);
  const int64_t tensor_count = read_bounded(reader, "the number of tensors", kMaxTensors);
  const int64_t key_count = read_bounded(reader, "the number of keys", kMaxKeys);
  // Values are copied only once the whole header is known to be within the limits.
  ByteReader keys = reader;
  skip_keys(reader, key_count);
  std::vector<TensorEntry> entries;
  for (int64_t i = 0; i < tensor_count; ++i) entries.push_back(read_tensor_entry(reader));
  ModelData model;
  Metadata orders;
  read_keys(keys, key_count, model.metadata, orders);

  const int64_t alignment = gguf_alignment(model.metadata);
  const int64_t data_start = round_up(static_cast<int64_t>(reader.position()), alignment);
  int64_t expected_offset = 0;
  for (auto& [tensor, offset] : entries) {
    if (offset != expected_offset) {
      fail("tensor ", tensor.name, " is at offset ", offset, ", but the tensors before it end at ",
           expected_offset);
    }
    const int64_t start = data_start + offset;
    if (start + tensor.bytes() > file->size()) {
      fail("the file is cut short: tensor ", tensor.name, " ends at byte ", start + tensor.bytes(),
           ", but the file has ", file->size());
    }
    expected_offset += round_up(tensor.bytes(), alignment);
    tensor.read_rows = MappedRows{file, start, tensor.row_bytes()};
    tensor.column_order = column_order(orders, tensor);
    model.add(std::move(tensor));
  }
  for (const auto& entry : orders.entries()) {
    if (model.find(entry.first.substr(kColumnOrderPrefix.size())) == nullptr) {
      fail("the key ", entry.first, " is for a tensor that the file lacks");
    }
  }
  check_ending(*file, data_start + expected_offset, model);
  file->release(0, file->size());
  return model;
}

ModelData read_one_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  ModelData model = concerning(os::to_utf8(path), [&] { return parse(file); });
  model.files = {path};
  for (std::string& warning : model.warnings) warning.insert(0, os::to_utf8(path) + ": ");
  return model;
}

// All the shards, given any one.
ModelData read_shards(const ModelData& named, int64_t count) {
  const std::filesystem::path& path = named.files[0];
  int64_t tensors = 0;
  concerning(os::to_utf8(path), [&] {
    const int64_t own = named.metadata.integer(kShardNumberKey, 0, count - 1);
    if (const auto name = shard_path(path, own, count).filename(); name != path.filename()) {
      fail("it is shard ", own + 1, " of ", count,
           ", and the others are found only under a name like ", os::to_utf8(name));
    }
    tensors = named.metadata.integer(kAllTensorsKey, 0, kMaxTensors);
  });
  ModelData model;
  for (int64_t i = 0; i < count; ++i) {
    const ModelData shard = concerning(concat("shard ", i + 1, " of ", count),
                                       [&] { return read_one_file(shard_path(path, i, count)); });
    concerning(os::to_utf8(shard.files[0]), [&] {
      const int64_t number = shard.metadata.integer(kShardNumberKey, 0, kMaxShards);
      const int64_t own_count = shard.metadata.integer(kShardCountKey, 0, kMaxShards);
      if (number != i || own_count != count) {
        fail("its keys say that it is shard ", number + 1, " of ", own_count);
      }
      if (std::ssize(model.tensors()) + std::ssize(shard.tensors()) > tensors) {
        fail("with it, the shards hold more than the ", tensors, " tensors that they should");
      }
      for (const Tensor& tensor : shard.tensors()) model.add(tensor);
    });
    if (i == 0) model.metadata = shard.metadata;
    model.files.push_back(shard.files[0]);
    model.warnings.insert(model.warnings.end(), shard.warnings.begin(), shard.warnings.end());
    model.shards.push_back(shard.tensors().size());
  }
  if (std::ssize(model.tensors()) < tensors) {
    fail(os::to_utf8(path), ": the shards hold ", model.tensors().size(), " of the model's ",
         tensors, " tensors");
  }
  return model;
}

}  // namespace

int64_t gguf_alignment(const Metadata& metadata) {
  const int64_t alignment = metadata.integer("general.alignment", 1, 1 << 20, 32);
  if (!std::has_single_bit(static_cast<uint64_t>(alignment))) {
    fail("key general.alignment: ", alignment, " is not a power of two");
  }
  return alignment;
}

ModelData read_gguf(const std::filesystem::path& path) {
  ModelData model = read_one_file(path);
  const auto count = concerning(
      os::to_utf8(path), [&] { return model.metadata.integer(kShardCountKey, 0, kMaxShards, 0); });
  if (count > 1) model = read_shards(model, count);
  if (count == 1) model.shards = {model.tensors().size()};
  if (count > 0) {
    for (const char* key : {kShardNumberKey, kShardCountKey, kAllTensorsKey})
      model.metadata.erase(key);
  }
  return model;
}

}  // namespace tileq
