#include "pipeline/quantize/output_writer.h"

#include "base/parallel.h"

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

}  // namespace

OutputWriter::OutputWriter(Output& output, FitKeys& keys, const WriteOptions& options)
    : output_(output),
      keys_(keys),
      options_(options),
      is_written_(output.quantization.conversions().size(), 0) {}

void OutputWriter::open() {
  file_ = std::make_unique<PartialFile>(quantization().result(), output_.path, output_.shards);
  spares_earlier_work_ = has_earlier_work(output_.path);
  if (options_.resume) {
    const EarlierWork earlier(output_.path);
    for (size_t i = 0; i < is_written_.size() && !earlier.empty(); ++i) {
      const auto found = earlier.find(key(i), planned(i));
      if (!found) continue;
      take(i, found->tensor, found->sums);
      ++output_.reuse.resumed;
    }
  }
  for (const Donor* donor : output_.donors) take_from(*donor);
}

uint64_t OutputWriter::key(size_t index) {
  if (!known_keys_.contains(index)) known_keys_[index] = keys_.of(quantization(), index);
  return known_keys_[index];
}

void OutputWriter::agree(Ranks& ranks) { is_written_ = ranks.from_first(is_written_); }

void OutputWriter::take_from(const Donor& donor) {
  for (size_t i = 0; i < is_written_.size(); ++i) {
    if (has(i) || !conversion(i).is_fitted()) continue;
    if (const Tensor* tensor = donor.find(key(i), planned(i))) {
      take(i, *tensor, errors_between(conversion(i).source, *tensor, options_.threads));
      ++output_.reuse.donated;
    }
  }
}

void OutputWriter::make(size_t index, const OnWeights& progress) {
  write(index, planned(index), options_.threads, progress);
  // What another run left is replaced only once this one has shown that it works.
  const bool is_copy = planned(index).format == conversion(index).source.format;
  if (!spares_earlier_work_ || !is_copy) keep();
}

void OutputWriter::share(size_t index, OutputWriter& other) {
  if (has(index) || !other.has(index) || !conversion(index).is_fitted() ||
      key(index) != other.key(index)) {
    return;
  }
  take(index, other.file_->written(index), other.conversion(index));
  ++output_.reuse.shared;
  keep();
}

bool OutputWriter::collect(size_t index, const FittedRows& rows, bool counts_as_resumed) {
  if (has(index) || !conversion(index).is_fitted()) return false;
  const auto found = rows.find(key(index), planned(index));
  if (!found) return false;
  take(index, found->tensor, found->sums);
  output_.reuse.resumed += counts_as_resumed ? 1 : 0;
  keep();
  return true;
}

void OutputWriter::commit() {
  for (size_t i = 0; i < is_written_.size(); ++i) {
    if (!has(i))
      throw SystemError("tensor " + planned(i).name +
                        ": rows of it are missing from the work folder");
  }
  keep();
  Quantization& quantization = output_.quantization;
  if (options_.resumable)
    record_fit_keys(keys_.of(quantization), file_->checksums(), quantization.metadata());
  file_->commit();
}

void OutputWriter::give_up() {
  if (file_ && output_.reuse.resumed == 0) file_->discard();
}

void OutputWriter::write(size_t index, const Tensor& tensor, int threads,
                         const OnWeights& progress) {
  file_->write(index, tensor, options_.resumable ? key(index) : 0, conversion(index), threads,
               progress);
  is_written_[index] = 1;
}

void OutputWriter::take(size_t index, const Tensor& tensor, const ErrorSums& sums) {
  static_cast<ErrorSums&>(conversion(index)) = sums;
  write(index, tensor, 1, options_.progress);
}

void OutputWriter::keep() {
  if (options_.resumable) file_->keep();
}

}  // namespace tileq
