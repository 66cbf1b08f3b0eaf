#include <algorithm>

#include "base/arithmetic.h"
#include "ggml/bytes.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"

namespace tileq {
namespace {

// Its length does not depend on the hashes, so it can be written last.
std::string header_bytes(const ModelData& model, std::span<const uint64_t> hashes,
                         int64_t alignment) {
  Metadata metadata = model.metadata;
  for (const Tensor& tensor : model.tensors()) {
    if (tensor.column_order.empty()) continue;
    metadata.set(concat(kColumnOrderPrefix, tensor.name), Value::array(tensor.column_order));
  }
  store_checksums(model, hashes, metadata);

  std::string bytes = "GGUF";
  append_number<uint32_t>(bytes, 3);
  append_number<uint64_t>(bytes, model.tensors().size());
  append_number<uint64_t>(bytes, metadata.entries().size());
  for (const auto& [key, value] : metadata.entries()) {
    append_text(bytes, key);
    value.append_to(bytes);
  }
  int64_t offset = 0;
  for (const Tensor& tensor : model.tensors()) {
    append_text(bytes, tensor.name);
    append_number(bytes, static_cast<uint32_t>(tensor.shape.size()));
    for (const int64_t size : tensor.shape) append_number(bytes, size);
    append_number(bytes, tensor.format->gguf_id);
    append_number(bytes, offset);
    offset += round_up(tensor.bytes(), alignment);
  }
  bytes.resize(round_up(std::ssize(bytes), alignment));
  return bytes;
}

}  // namespace

GgufWriter::GgufWriter(const ModelData& model)
    : model_(model),
      alignment_(gguf_alignment(model.metadata)),
      hashes_(model.tensors().size()),
      offsets_{std::ssize(header_bytes(model, hashes_, alignment_))} {
  for (const Tensor& tensor : model.tensors()) {
    offsets_.push_back(offsets_.back() + round_up(tensor.bytes(), alignment_));
  }
}

uint64_t GgufWriter::write_tensor(OutputFile& file, size_t index, const Tensor& tensor, int threads,
                                  const OnWeights& progress) {
  // Weights between writes. It also bounds the memory of all threads together.
  constexpr int64_t kRoundWeights = 16 << 20;
  const int64_t round = std::max<int64_t>(1, kRoundWeights / tensor.columns());
  Hasher hasher(tensor);
  for (int64_t first = 0; first < tensor.rows(); first += round) {
    const int64_t count = std::min(round, tensor.rows() - first);
    const std::vector<uint8_t> bytes = tensor.read(first, count, threads);
    hasher.add(bytes);
    file.write(offsets_[index] + first * tensor.row_bytes(), bytes.data(), std::ssize(bytes));
    if (progress) progress(count * tensor.columns());
  }
  return hashes_[index] = hasher.hash();
}

void GgufWriter::write_header(OutputFile& file) const {
  const std::string header = header_bytes(model_, hashes_, alignment_);
  file.write(0, header.data(), std::ssize(header));
}

void write_gguf(const ModelData& model, const std::filesystem::path& path, int threads,
                const std::function<void(int64_t)>& progress) {
  GgufWriter writer(model);
  OutputFile file(path, writer.file_bytes(), model.files);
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
