#include "pipeline/quantize/sensitivities.h"

#include <algorithm>

#include "ggml/bytes.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "pipeline/model_hashes.h"
#include "quants/decode.h"

namespace tileq {
namespace {

constexpr int64_t kSampleRows = 64;
constexpr int64_t kSampleMatrices = 8;
constexpr const char* kInputsKey = "tileq.sensitivities.inputs";

}  // namespace

std::vector<int64_t> RowSample::matrices_of(const Tensor& tensor) {
  std::vector<int64_t> matrices(std::min(kSampleMatrices, tensor.matrices()));
  for (int64_t i = 0; i < std::ssize(matrices); ++i)
    matrices[i] = i * tensor.matrices() / std::ssize(matrices);
  return matrices;
}

RowSample::RowSample(const Tensor& tensor) : tensor_(tensor) {
  const std::vector<int64_t> matrices = matrices_of(tensor);
  const int64_t all = tensor.matrix_rows();
  const int64_t rows = std::min(kSampleRows / std::ssize(matrices), all);
  for (const int64_t matrix : matrices) {
    std::vector<float>& sample = rows_.emplace_back();
    for (int64_t row = 0; row < rows; ++row) {
      std::ranges::copy(tensor.decode(matrix * all + row * all / rows, 1),
                        std::back_inserter(sample));
    }
  }
}

double RowSample::cost(const Format& format, std::span<const float> prices,
                       EncodeOptions options) const {
  const int64_t columns = tensor_.columns();
  if (prices.size() != rows_.size() * columns)
    fail("the sensitivities of tensor ", tensor_.name, " are of the wrong size");
  if (&format == tensor_.format) return 0;
  double sum = 0;
  std::vector<float> decoded(columns);
  for (size_t i = 0; i < rows_.size(); ++i) {
    const std::vector<float>& sample = rows_[i];
    const int64_t rows = std::ssize(sample) / columns;
    options.importance = prices.subspan(i * columns, columns);
    std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
    concerning("tensor " + tensor_.name,
               [&] { Encoder(format, columns, options).encode(sample, bytes.data()); });
    for (int64_t r = 0; r < rows; ++r) {
      decode_row(format, &bytes[r * format.row_bytes(columns)], decoded);
      for (int64_t j = 0; j < columns; ++j) {
        const double error = decoded[j] - sample[r * columns + j];
        sum += error * error * options.importance[j];
      }
    }
  }
  return sum;
}

std::string pack_sensitivities(const Sensitivities& sensitivities) {
  std::string bytes;
  for (const auto& [name, prices] : sensitivities) {
    append_text(bytes, name);
    append_number<uint64_t>(bytes, prices.size());
    for (const float price : prices) append_number(bytes, price);
  }
  return bytes;
}

Sensitivities unpack_sensitivities(std::string_view bytes) {
  Sensitivities sensitivities;
  for (ByteReader reader(bytes); reader.remaining() > 0;) {
    std::vector<float>& prices = sensitivities[std::string(reader.text())];
    prices.resize(reader.number<uint64_t>());
    for (float& price : prices) price = reader.number<float>();
  }
  return sensitivities;
}

void write_sensitivities(const Sensitivities& sensitivities, uint64_t inputs,
                         const std::filesystem::path& path) {
  ModelData file;
  file.metadata.set("general.type", Value::text("sensitivities"));
  file.metadata.set(kInputsKey, Value::text(hash_text(inputs)));
  for (const auto& [name, prices] : sensitivities)
    file.add(tensor_in_memory(name, {std::ssize(prices)}, prices));
  write_gguf(file, path);
}

Sensitivities read_sensitivities(const std::filesystem::path& path, uint64_t inputs) {
  const ModelData file = read_gguf(path);
  return concerning(path.string(), [&] {
    if (file.metadata.find(kInputsKey) == nullptr) fail("it holds no sensitivities");
    if (file.metadata.text(kInputsKey) != hash_text(inputs)) {
      fail(
          "it was measured on another model, or with another imatrix, calibration or backend; name "
          "another file, or a folder");
    }
    if (const auto problems = verify_tensors(file).problems; !problems.empty()) fail(problems[0]);
    Sensitivities sensitivities;
    for (const Tensor& tensor : file.tensors()) sensitivities[tensor.name] = finite_vector(&tensor);
    return sensitivities;
  });
}

}  // namespace tileq
