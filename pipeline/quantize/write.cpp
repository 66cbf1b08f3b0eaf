#include "pipeline/quantize/write.h"

#include <utility>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "ggml/checksums.h"
#include "pipeline/quantize/partial_file.h"

namespace tileq {
namespace {

ErrorSums errors_between(const Tensor& source, const Tensor& fitted, int threads) {
  const int64_t piece = source.rows_per_piece();
  std::vector<ErrorSums> pieces(ceil_div(source.rows(), piece));
  parallel_for(threads, std::ssize(pieces), [&](int64_t i) {
    const int64_t count = std::min(piece, source.rows() - i * piece);
    const std::vector<float> weights = source.decode(i * piece, count);
    const std::vector<float> decoded = fitted.decode(i * piece, count);
    for (size_t j = 0; j < weights.size(); ++j) {
      const double error = double{decoded[j]} - weights[j];
      pieces[i] += {error * error, double{weights[j]} * weights[j]};
    }
  });
  ErrorSums sums;
  for (const ErrorSums& each : pieces) sums += each;
  return sums;
}

bool takes_feedback(const Conversion& conversion, const WriteOptions& options) {
  if (!conversion.is_fitted()) return false;
  // What 8 bits would gain from a guess is not worth its time.
  return options.calibration != nullptr ||
         (options.implied != nullptr && options.implied->serves(conversion.source.name) &&
          conversion.type.format->coding.code_bits_per_weight() < 8);
}

class FitKeys {
 public:
  FitKeys(const ModelData& source, const WriteOptions& options)
      : options_(options),
        own_hashes_(source, options.threads),
        hashes_(options.hashes != nullptr ? *options.hashes : own_hashes_) {}

  uint64_t of(const Quantization& quantization, size_t index) {
    const Conversion& conversion = quantization.conversions()[index];
    Hasher hasher;
    hasher.add(concat(options_.circumstances, ' ', hashes_.tensor(index), ' ',
                      conversion.type.format->name));
    if (conversion.is_fitted()) {
      hasher.add(concat(' ', quantization.options().effort, ' ',
                        takes_feedback(conversion, options_) ? feedback_inputs() : ""));
      hasher.add(conversion.guidance.importance);
    }
    return hasher.hash();
  }

  std::vector<uint64_t> of(const Quantization& quantization) {
    std::vector<uint64_t> keys(quantization.conversions().size());
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = of(quantization, i);
    return keys;
  }

 private:
  // Feedback comes from the unquantized model, so it does not depend on any other tensor's type.
  std::string feedback_inputs() {
    if (!feedback_inputs_.empty()) return feedback_inputs_;
    const Calibration* calibration = options_.calibration;
    return feedback_inputs_ = calibration == nullptr
                                  ? concat(hashes_.whole(), ' ', options_.implied->hash())
                                  : concat(hashes_.whole(), ' ', hash_of(calibration->text), ' ',
                                           calibration->text.context);
  }

  const WriteOptions& options_;
  ModelHashes own_hashes_;
  ModelHashes& hashes_;
  std::string feedback_inputs_;
};

// One output, while it is being written.
class OutputWriter {
 public:
  OutputWriter(Output& output, FitKeys& keys, const WriteOptions& options)
      : output_(output),
        keys_(keys),
        options_(options),
        file_(output.quantization.result(), output.path, output.shards),
        spares_earlier_work_(has_earlier_work(output.path)),
        is_written_(output.quantization.conversions().size()) {}

  Conversion& conversion(size_t index) { return output_.quantization.conversions()[index]; }
  std::string path() const { return output_.path; }
  bool has(size_t index) const { return is_written_[index]; }

  void resume() {
    const EarlierWork earlier(output_.path);
    for (size_t i = 0; i < is_written_.size() && !earlier.empty(); ++i) {
      if (const auto found = earlier.find(key(i), planned(i)))
        take(i, found->tensor, found->sums, output_.reuse.resumed);
    }
  }

  void take_from(const Donor& donor) {
    for (size_t i = 0; i < is_written_.size(); ++i) {
      if (has(i) || !conversion(i).is_fitted()) continue;
      if (const Tensor* tensor = donor.find(key(i), planned(i))) {
        take(i, *tensor, errors_between(conversion(i).source, *tensor, options_.threads),
             output_.reuse.donated);
      }
    }
  }

  void share(size_t index, OutputWriter& other) {
    if (has(index) || !other.has(index) || !conversion(index).is_fitted() ||
        key(index) != other.key(index)) {
      return;
    }
    take(index, other.file_.written(index), other.conversion(index), output_.reuse.shared);
    keep();
  }

  void make(size_t index) {
    write(index, planned(index), options_.threads);
    // What another run left is replaced only once this one has shown that it works.
    const bool is_copy = planned(index).format == conversion(index).source.format;
    if (!spares_earlier_work_ || !is_copy) keep();
  }

  void commit() {
    keep();
    Quantization& quantization = output_.quantization;
    if (options_.resumable)
      record_fit_keys(keys_.of(quantization), file_.checksums(), quantization.metadata());
    file_.commit();
  }

  void give_up() {
    if (output_.reuse.resumed == 0) file_.discard();
  }

 private:
  const Tensor& planned(size_t index) const {
    return output_.quantization.result().tensors()[index];
  }
  uint64_t key(size_t index) { return keys_.of(output_.quantization, index); }

  void write(size_t index, const Tensor& tensor, int threads) {
    file_.write(index, tensor, options_.resumable ? key(index) : 0, conversion(index), threads,
                options_.progress);
    is_written_[index] = true;
  }

  void take(size_t index, const Tensor& tensor, const ErrorSums& sums, int64_t& count) {
    static_cast<ErrorSums&>(conversion(index)) = sums;
    write(index, tensor, 1);
    ++count;
  }

  void keep() {
    if (options_.resumable) file_.keep();
  }

  Output& output_;
  FitKeys& keys_;
  const WriteOptions& options_;
  PartialFile file_;
  bool spares_earlier_work_;
  std::vector<bool> is_written_;
};

class Writers {
 public:
  Writers(const ModelData& source, std::span<Output> outputs, const WriteOptions& options)
      : source_(source), options_(options), keys_(source, options) {
    for (Output& output : outputs) {
      if (is_in_place(output)) continue;
      OutputWriter& writer = writers_.emplace_back(output, keys_, options);
      if (options.resume) writer.resume();
      for (const Donor* donor : output.donors) writer.take_from(*donor);
    }
    if (options.on_reused) options.on_reused();
  }

  void run() {
    const size_t count = source_.tensors().size();
    try {
      for (size_t i = 0; i < count; ++i) share(i);
      write_with_feedback();
      for (size_t i = 0; i < count; ++i) make(i, {});
    } catch (const SystemError&) {
      throw;
    } catch (Error& error) {
      // What one type cannot hold is no reason to drop the other outputs' work.
      if (writers_.size() == 1) writers_[0].give_up();
      if (writers_.size() > 1 && busy_ != nullptr) error.add_subject(busy_->path());
      throw;
    }
    for (OutputWriter& writer : writers_) writer.commit();
  }

 private:
  bool is_in_place(Output& output) {
    if (output.existing == nullptr) return false;
    const Quantization& planned = output.quantization;
    if (!output.existing->is(planned.result(), output.shards, keys_.of(planned))) return false;
    output.reuse.resumed = std::ssize(source_.tensors());
    if (options_.progress) options_.progress(source_.weights());
    return true;
  }

  void share(size_t index) {
    for (OutputWriter& taker : writers_) {
      for (OutputWriter& giver : writers_) taker.share(index, giver);
    }
  }

  void make(size_t index, const LayerwiseCalibration::Stack& feedback) {
    for (OutputWriter& writer : writers_) {
      if (writer.has(index)) continue;
      if (takes_feedback(writer.conversion(index), options_))
        writer.conversion(index).guidance.feedback = feedback;
      busy_ = &writer;
      writer.make(index);
      busy_ = nullptr;
      writer.conversion(index).guidance.feedback.clear();
      share(index);
    }
  }

  void write_with_feedback() {
    std::set<std::string> wanted;
    std::map<std::string, size_t> places;
    for (const Tensor& tensor : source_.tensors()) {
      const size_t index = places.size();
      places[tensor.name] = index;
      for (OutputWriter& writer : writers_) {
        if (!writer.has(index) && takes_feedback(writer.conversion(index), options_))
          wanted.insert(tensor.name);
      }
    }
    if (options_.implied != nullptr) {
      options_.implied->run(wanted, options_.threads,
                            [&](const std::string& name, std::shared_ptr<const Feedback> feedback) {
                              make(places.at(name), {std::move(feedback)});
                            });
    }
    if (options_.calibration == nullptr) return;
    LayerwiseCalibration layerwise(source_, *options_.calibration, wanted);
    while (!layerwise.is_done()) {
      for (const auto& [name, feedback] : layerwise.advance()) make(places.at(name), feedback);
    }
    if (options_.on_calibrated) options_.on_calibrated(layerwise.coverage());
  }

  const ModelData& source_;
  const WriteOptions& options_;
  FitKeys keys_;
  std::deque<OutputWriter> writers_;
  const OutputWriter* busy_ = nullptr;
};

}  // namespace

void write_quantized(const ModelData& source, std::span<Output> outputs,
                     const WriteOptions& options) {
  Writers(source, outputs, options).run();
}

}  // namespace tileq
