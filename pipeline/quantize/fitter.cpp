#include "pipeline/quantize/fitter.h"

#include "pipeline/sweep/part_work.h"

namespace tileq {
namespace {

Fit fit_of(OutputWriter& writer, size_t index, const WriteOptions& options) {
  const Conversion& conversion = writer.conversion(index);
  return {conversion.type.format, conversion.source.columns(),
          writer.quantization().options().effort, takes_feedback(conversion, options)};
}

}  // namespace

Fitter::Fitter(const ModelData& source, std::deque<OutputWriter>& writers,
               const WriteOptions& options, Forecast& forecast)
    : source_(source),
      writers_(writers),
      options_(options),
      forecast_(forecast),
      rows_(*options.folder) {}

// Of outputs that would fit alike, the first stands for all.
std::vector<OutputWriter*> Fitter::takers(size_t index, bool with_feedback) const {
  std::vector<OutputWriter*> result;
  for (OutputWriter& writer : writers_) {
    const Conversion& own = writer.conversion(index);
    const auto is_alike = [&](OutputWriter* other) {
      const Conversion& theirs = other->conversion(index);
      return own.is_fitted() && own.type.format == theirs.type.format &&
             own.guidance.importance == theirs.guidance.importance &&
             writer.quantization().options().effort == other->quantization().options().effort;
    };
    if (!writer.has(index) && takes_feedback(own, options_) == with_feedback &&
        std::ranges::none_of(result, is_alike)) {
      result.push_back(&writer);
    }
  }
  return result;
}

bool Fitter::is_wanted(size_t index, bool with_feedback) const {
  return !takers(index, with_feedback).empty();
}

bool Fitter::is_fitted(size_t index) const {
  return std::ranges::all_of(
      writers_, [&](OutputWriter& each) { return each.conversion(index).is_fitted(); });
}

int64_t Fitter::output_bytes() const {
  int64_t bytes = 0;
  for (const OutputWriter& writer : writers_) bytes += writer.quantization().result().bytes();
  return bytes;
}

int64_t Fitter::output_bytes(size_t index) const {
  int64_t bytes = 0;
  for (const OutputWriter& writer : writers_) bytes += writer.planned(index).bytes();
  return bytes;
}

Work Fitter::work_of(OutputWriter& writer, const RowRange& range) const {
  const Tensor& tensor = source_.tensors()[range.index];
  const int64_t rows = range.end - range.first;
  if (writer.conversion(range.index).is_fitted())
    return fitting_work(fit_of(writer, range.index, options_), rows * tensor.columns(),
                        options_.threads);
  const auto sample = [this] {
    return 3 * reading_rate(*std::ranges::max_element(source_.tensors(), {}, &Tensor::bytes));
  };
  return {"copying", static_cast<double>(rows * tensor.row_bytes()), sample};
}

void Fitter::plan(const RowRange& range, bool with_feedback) {
  for (OutputWriter* writer : takers(range.index, with_feedback))
    forecast_.plan(work_of(*writer, range));
}

double Fitter::cost(const RowRange& range) const {
  double each = 0;
  for (OutputWriter* writer : takers(range.index, true))
    each += fitting_cost(fit_of(*writer, range.index, options_));
  return each *
         static_cast<double>((range.end - range.first) * source_.tensors()[range.index].columns());
}

void Fitter::fit(const RowRange& range, const LayerwiseCalibration::Stack& feedback,
                 bool with_feedback) {
  const size_t index = range.index;
  const Tensor& tensor = source_.tensors()[index];
  const bool is_whole = range.first == 0 && range.end == tensor.rows();
  for (OutputWriter* writer : takers(index, with_feedback)) {
    busy_ = writer;
    writer->conversion(index).guidance.feedback = feedback;
    if (is_whole && options_.ranks->is_first()) {
      const Work work = work_of(*writer, range);
      writer->make(index, [&](int64_t weights) {
        forecast_.done(work, static_cast<double>(weights) / static_cast<double>(tensor.weights()));
        if (options_.progress) options_.progress(weights);
      });
      share(index);
    } else {
      fit_to_folder(*writer, range);
    }
    writer->conversion(index).guidance.feedback.clear();
    busy_ = nullptr;
  }
}

void Fitter::fit_to_folder(OutputWriter& writer, const RowRange& range) {
  constexpr int64_t kFileWeights = 16 << 20;
  const Tensor& planned = writer.planned(range.index);
  const int64_t most = round_up(ceil_div(kFileWeights, planned.columns()), kRowsTogether);
  ErrorSums& sums = writer.conversion(range.index);
  for (int64_t first = range.first; first < range.end; first += most) {
    const int64_t end = std::min(range.end, first + most);
    sums = {};
    const std::vector<uint8_t> bytes = planned.read(first, end - first, options_.threads);
    rows_.put(writer.key(range.index), first, end, bytes, sums);
    forecast_.done(work_of(writer, {range.index, first, end}));
    if (options_.on_step) options_.on_step();
  }
}

void Fitter::share(size_t index) {
  for (OutputWriter& taker : writers_) {
    for (OutputWriter& giver : writers_) taker.share(index, giver);
  }
}

void Fitter::collect(bool counts_as_resumed) {
  if (!options_.ranks->is_first()) return;
  rows_.look();
  for (size_t index = 0; index < source_.tensors().size() && rows_.has_any(); ++index) {
    for (OutputWriter& writer : writers_) {
      if (!writer.collect(index, rows_, counts_as_resumed)) continue;
      share(index);
      options_.folder->flush();
      rows_.remove(writer.key(index));
    }
  }
}

}  // namespace tileq
