#include <algorithm>
#include <bit>
#include <memory>

#include "base/arithmetic.h"
#include "base/mapped_file.h"
#include "ggml/bytes.h"
#include "ggml/gguf.h"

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

// Column orders belong to their tensors, so they are kept apart from the model's keys.
void read_keys(ByteReader& reader, int64_t count, Metadata& metadata, Metadata& orders) {
  for (int64_t i = 0; i < count; ++i) {
    const std::string key = read_name(reader);
    if (key.empty()) fail("key number ", i, " has an empty name");
    Metadata& place = key.starts_with(kColumnOrderPrefix) ? orders : metadata;
    if (place.find(key) != nullptr) fail("the key ", key, " occurs twice");
    place.set(key, concerning("key " + key, [&] { return Value::read(reader); }));
  }
}

std::vector<int32_t> column_order(const Metadata& orders, const Tensor& tensor) {
  const std::string key = concat(kColumnOrderPrefix, tensor.name);
  std::vector<int32_t> order;
  if (orders.find(key) == nullptr) return order;
  for (const int64_t column : orders.integers(key, tensor.columns())) {
    order.push_back(static_cast<int32_t>(std::clamp<int64_t>(column, -1, kMaxRowWeights)));
  }
  return order;
}

// The commonest of the types that other programs write and we lack.
std::string foreign_type_name(uint32_t id) {
  constexpr std::pair<uint32_t, std::string_view> kNames[] = {
      {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {21, "IQ3_S"},
      {22, "IQ2_S"},   {26, "I32"},    {39, "MXFP4"}};
  for (const auto& [known, name] : kNames) {
    if (known == id) return concat(" (", name, ")");
  }
  return {};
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
    tensor.format = find_format(id);
    if (tensor.format == nullptr) {
      fail("its type id is ", id, foreign_type_name(id), ", which tileq does not read");
    }
    entry.offset = read_bounded(reader, "its offset", kMaxSize);
  });
  check_shape(tensor);
  return entry;
}

ModelData parse(const std::shared_ptr<const MappedFile>& file) {
  ByteReader reader(file->text());
  check_signature(reader);
  const int64_t tensor_count = read_bounded(reader, "the number of tensors", kMaxTensors);
  ModelData model;
  Metadata orders;
  read_keys(reader, read_bounded(reader, "the number of keys", kMaxKeys), model.metadata, orders);
  if (const int64_t shards = model.metadata.integer("split.count", 0, kMaxSize, 0); shards > 1) {
    fail("it is one of ", shards, " shards; merge them first, with llama-gguf-split --merge");
  }
  std::vector<TensorEntry> entries;
  for (int64_t i = 0; i < tensor_count; ++i) entries.push_back(read_tensor_entry(reader));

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
  file->release(0, data_start);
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
  const auto file = std::make_shared<const MappedFile>(path);
  ModelData model = concerning(path.string(), [&] { return parse(file); });
  model.files = {path};
  return model;
}

}  // namespace tileq
