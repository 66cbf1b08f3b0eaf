#include "pipeline/quantize/write.h"

#include <utility>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "ggml/checksums.h"
#include "pipeline/quantize/partial_file.h"

namespace tileq {
namespace {

uint64_t hash_of(const Tensor& tensor, int threads) {
  const int64_t piece = ceil_div(tensor.rows_per_piece(), 8);
  std::vector<uint64_t> pieces(ceil_div(tensor.rows(), piece));
  parallel_for(threads, std::ssize(pieces), [&](int64_t i) {
    Hasher hasher;
    hasher.add(tensor.read(i * piece, std::min(piece, tensor.rows() - i * piece)));
    pieces[i] = hasher.hash();
  });
  Hasher hasher(tensor);
  hasher.add(concat(tensor.name, ' ', tensor.format->name, ' ', shape_text(tensor.shape)));
  hasher.add(pieces);
  return hasher.hash();
}

class QuantizedWriter {
 public:
  QuantizedWriter(const ModelData& source, Quantization& quantization,
                  const std::filesystem::path& output, const WriteOptions& options)
      : source_(source),
        quantization_(quantization),
        options_(options),
        file_(quantization.result(), output, options.shards),
        source_hashes_(source.tensors().size()) {
    for (size_t i = 0; i < source_hashes_.size(); ++i) unwritten_[source.tensors()[i].name] = i;
    if (options.calibration != nullptr) calibration_hash_ = hash_calibration();
  }

  void run(const std::filesystem::path& output) {
    spares_earlier_work_ = has_earlier_work(output);
    if (options_.resume) reuse(EarlierWork(output));
    const bool has_reused = finished() > 0;
    try {
      if (options_.calibration != nullptr) write_calibrated();
      for (size_t i = 0; i < source_hashes_.size(); ++i) {
        if (unwritten_.contains(planned(i).name)) make(i);
      }
    } catch (const SystemError&) {
      throw;
    } catch (const Error&) {
      if (!has_reused) file_.discard();
      throw;
    }
    keep();
    file_.commit();
  }

 private:
  Conversion& conversion(size_t index) { return quantization_.conversions()[index]; }
  const Tensor& planned(size_t index) const { return quantization_.result().tensors()[index]; }
  int64_t finished() const { return std::ssize(source_hashes_) - std::ssize(unwritten_); }

  uint64_t source_hash(size_t index) {
    uint64_t& hash = source_hashes_[index];
    if (hash == 0) hash = hash_of(source_.tensors()[index], options_.threads);
    return hash;
  }

  // Feedback comes from the unquantized model, so it does not depend on any other tensor's type.
  uint64_t hash_calibration() {
    Hasher hasher;
    for (size_t i = 0; i < source_hashes_.size(); ++i) hasher.add(std::array{source_hash(i)});
    const std::string family = source_.metadata.text("general.architecture", "");
    for (const auto& [key, value] : source_.metadata.entries()) {
      // The others, such as a licence, do not change what the model computes.
      if (!key.starts_with(family + '.') && !key.starts_with("tileq.rope.")) continue;
      std::string bytes = key;
      value.append_to(bytes);
      hasher.add(bytes);
    }
    hasher.add(options_.calibration->text.tokens);
    hasher.add(std::array{options_.calibration->text.context});
    return hasher.hash();
  }

  uint64_t key(size_t index) {
    Hasher hasher;
    hasher.add(
        concat(options_.circumstances, ' ', source_hash(index), ' ', planned(index).format->name));
    if (conversion(index).is_fitted()) {
      hasher.add(concat(' ', quantization_.options().effort, ' ', calibration_hash_));
      hasher.add(conversion(index).guidance.importance);
    }
    return hasher.hash();
  }

  void write(size_t index, const Tensor& tensor) {
    file_.write(index, tensor, options_.resumable ? key(index) : 0, conversion(index),
                options_.threads, options_.progress);
    unwritten_.erase(tensor.name);
  }

  void make(size_t index) {
    write(index, planned(index));
    // What another run left is replaced only once this one has shown that it works.
    const bool is_copy = planned(index).format == conversion(index).source.format;
    if (!spares_earlier_work_ || !is_copy) keep();
  }

  void keep() {
    if (options_.resumable) file_.keep();
  }

  void reuse(const EarlierWork& earlier) {
    for (size_t i = 0; i < source_hashes_.size() && !earlier.empty(); ++i) {
      const auto found = earlier.find(key(i), planned(i));
      if (!found) continue;
      static_cast<ErrorSums&>(conversion(i)) = found->sums;
      write(i, found->tensor);
    }
    if (options_.on_reused) options_.on_reused(finished());
  }

  void write_calibrated() {
    std::set<std::string> wanted;
    for (const auto& [name, index] : unwritten_) {
      if (conversion(index).is_fitted()) wanted.insert(name);
    }
    LayerwiseCalibration layerwise(source_, *options_.calibration, wanted);
    while (!layerwise.is_done()) {
      for (auto& [name, feedback] : layerwise.advance()) {
        const size_t index = unwritten_.at(name);
        conversion(index).guidance.feedback = std::move(feedback);
        make(index);
        conversion(index).guidance.feedback.clear();
      }
    }
    if (options_.on_calibrated) options_.on_calibrated(layerwise.coverage());
  }

  const ModelData& source_;
  Quantization& quantization_;
  const WriteOptions& options_;
  PartialFile file_;
  bool spares_earlier_work_ = false;
  std::vector<uint64_t> source_hashes_;  // Zero until needed.
  uint64_t calibration_hash_ = 0;
  std::map<std::string, size_t> unwritten_;
};

}  // namespace

void write_quantized(const ModelData& source, Quantization& quantization,
                     const std::filesystem::path& output, const WriteOptions& options) {
  QuantizedWriter(source, quantization, output, options).run(output);
}

}  // namespace tileq
