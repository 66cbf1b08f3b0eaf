#include <algorithm>

#include "base/arithmetic.h"
#include "base/output_file.h"
#include "base/parallel.h"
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

// Fills `out` with rows from `first`, in small enough parts to keep every thread busy.
void pull_rows(const Tensor& tensor, int64_t first, int64_t count, int threads, uint8_t* out) {
  constexpr int64_t kPartsPerThread = 4;
  const int64_t part =
      std::min(tensor.rows_per_piece(), ceil_div(count, threads * kPartsPerThread));
  parallel_for(threads, ceil_div(count, part), [&](int64_t i) {
    tensor.read_rows(first + i * part, std::min(part, count - i * part),
                     out + i * part * tensor.row_bytes());
  });
}

}  // namespace

void write_gguf(const ModelData& model, const std::filesystem::path& path, int threads,
                const std::function<void(int64_t)>& progress) {
  // Weights between writes. It also bounds the memory of all threads together.
  constexpr int64_t kRoundWeights = 16 << 20;
  const int64_t alignment = gguf_alignment(model.metadata);
  std::vector<uint64_t> hashes(model.tensors().size());
  int64_t offset = std::ssize(header_bytes(model, hashes, alignment));
  int64_t size = offset;
  for (const Tensor& tensor : model.tensors()) size += round_up(tensor.bytes(), alignment);

  OutputFile file(path, size, model.files);
  std::vector<uint8_t> bytes;
  int64_t weights_done = 0;
  for (size_t i = 0; i < hashes.size(); ++i) {
    const Tensor& tensor = model.tensors()[i];
    const int64_t round = std::max<int64_t>(1, kRoundWeights / tensor.columns());
    Hasher hasher(tensor);
    for (int64_t first = 0; first < tensor.rows(); first += round) {
      const int64_t count = std::min(round, tensor.rows() - first);
      bytes.resize(count * tensor.row_bytes());
      pull_rows(tensor, first, count, threads, bytes.data());
      hasher.add(bytes);
      file.write(offset + first * tensor.row_bytes(), bytes.data(), std::ssize(bytes));
      weights_done += count * tensor.columns();
      if (progress) progress(weights_done);
    }
    hashes[i] = hasher.hash();
    offset += round_up(tensor.bytes(), alignment);
  }
  const std::string header = header_bytes(model, hashes, alignment);
  file.write(0, header.data(), std::ssize(header));
  file.commit();
}

}  // namespace tileq
