#include "pipeline/quantize/write.h"

#include "models/tensor_layer.h"
#include "pipeline/quantize/calibrated_fit.h"

namespace tileq {
namespace {

// What is left to do once the earlier work is in, and this rank's share of that.
class Writing {
 public:
  Writing(const ModelData& source, std::span<Output> outputs, WriteOptions options)
      : source_(source),
        options_(with_stand_ins(std::move(options))),
        ranks_(*options_.ranks),
        keys_(source, options_),
        outputs_(outputs),
        fitter_(source, writers_, options_, *options_.forecast) {}

  Estimate estimate(bool with_time) {
    for (Output& output : outputs_) writers_.emplace_back(output, keys_, options_);
    plan(nullptr);
    Estimate needs = calibrated_ ? calibrated_->needs() : Estimate{options_.cap.total(0)};
    // Nothing holds the other ranks back if the first is slow.
    if (!calibrated_ && ranks_.count() > 1) needs.disk_bytes = fitter_.output_bytes();
    if (!implied_.empty())
      needs.memory_bytes = options_.cap.total(options_.implied->bytes(implied_at_once()));
    if (with_time) needs.seconds = options_.forecast->seconds_left();
    return needs;
  }

  void run() {
    keys_.share(ranks_);
    open();
    try {
      fit_all();
    } catch (const SystemError&) {
      throw;
    } catch (Error& error) {
      // What one type cannot hold is no reason to drop the other outputs' work.
      if (writers_.size() == 1) writers_[0].give_up();
      if (writers_.size() > 1 && fitter_.busy() != nullptr)
        error.add_subject(fitter_.busy()->path());
      throw;
    }
    if (!ranks_.is_first()) return;
    for (OutputWriter& writer : writers_) writer.commit();
  }

 private:
  WriteOptions with_stand_ins(WriteOptions options) {
    if (options.folder == nullptr) options.folder = &own_folder_;
    if (options.checksums == nullptr) options.checksums = &no_checksums_;
    if (options.forecast == nullptr) options.forecast = &own_forecast_;
    return options;
  }

  size_t tensors() const { return source_.tensors().size(); }
  RowRange whole(size_t index) const { return {index, 0, source_.tensors()[index].rows()}; }

  void open() {
    for (Output& output : outputs_) {
      if (is_in_place(output)) continue;
      OutputWriter& writer = writers_.emplace_back(output, keys_, options_);
      if (ranks_.is_first()) writer.open();
    }
    if (options_.resume) fitter_.collect(true);
    if (ranks_.is_first()) fitter_.drop_leftovers();
    if (options_.on_reused) options_.on_reused();
    for (size_t i = 0; i < tensors() && ranks_.is_first(); ++i) fitter_.share(i);
    for (OutputWriter& writer : writers_) writer.agree(ranks_);
  }

  bool is_in_place(Output& output) {
    if (output.existing == nullptr) return false;
    const Quantization& planned = output.quantization;
    if (!output.existing->is(planned.result(), output.shards, keys_.of(planned))) return false;
    output.reuse.resumed = std::ssize(source_.tensors());
    if (options_.progress) options_.progress(source_.weights());
    return true;
  }

  void plan(const TextRows* reused) {
    if (options_.calibration != nullptr) {
      calibrated_ = std::make_unique<CalibratedFit>(source_, fitter_, options_, *options_.forecast);
      calibrated_->plan(reused);
    }
    int64_t turn = 0;
    for (size_t i = 0; i < tensors(); ++i) {
      const std::string& name = source_.tensors()[i].name;
      if (fitter_.is_wanted(i, false)) deal(i, false, turn);
      if (!fitter_.is_wanted(i, true) || (calibrated_ && calibrated_->serves(i))) continue;
      if (calibrated_) {
        deal(i, true, turn);  // The model never multiplies by it.
      } else if (ranks_.takes(tensor_layer(name) + 1)) {
        implied_[name] = i;
        fitter_.plan(whole(i), true);
      }
    }
  }

  // Every rank fits as many of a tensor's rows, so they all take as long, whatever its type.
  void deal(size_t index, bool with_feedback, int64_t& turn) {
    constexpr int64_t kLeastWeights = 1 << 16;
    const Tensor& tensor = source_.tensors()[index];
    const auto take = [&](const RowRange& range) {
      plain_.emplace_back(range, with_feedback);
      fitter_.plan(range, with_feedback);
    };
    if (ranks_.count() == 1 || !fitter_.is_fitted(index)) {
      if (ranks_.is_first()) take(whole(index));
      return;
    }
    const int64_t rows = round_up(
        std::max(ceil_div(tensor.rows(), ranks_.count()), kLeastWeights / tensor.columns()),
        kRowsTogether);
    for (int64_t first = 0; first < tensor.rows(); first += rows) {
      if (ranks_.takes(turn++)) take({index, first, std::min(tensor.rows(), first + rows)});
    }
  }

  void fit_all() {
    const bool calibrates = options_.calibration != nullptr;
    TextRows rows(*options_.folder,
                  calibrates ? name_for(options_.circumstances + keys_.feedback_inputs()) : "");
    plan(options_.resume ? &rows : nullptr);
    options_.forecast->resume();
    if (calibrated_) calibrated_->run(rows);
    if (!implied_.empty()) fit_implied();
    for (const auto& [range, with_feedback] : plain_) {
      options_.checksums->check(source_.tensors()[range.index].name);
      fitter_.fit(range, {}, with_feedback);
      collect_now_and_then();
    }
    options_.checksums->check_rest();
    ranks_.barrier();
    fitter_.collect();
  }

  int implied_at_once() const {
    int count = std::min(options_.threads, ImpliedCovariance::kMostAtOnce);
    while (count > 1 && !options_.cap.fits(options_.implied->bytes(count))) --count;
    return count;
  }

  void fit_implied() {
    options_.checksums->check_rest();  // Feedback comes from other tensors than it is for.
    std::set<std::string> wanted;
    for (const auto& entry : implied_) wanted.insert(entry.first);
    const auto fit = [&](const std::string& name, std::shared_ptr<const Feedback> feedback) {
      fitter_.fit(whole(implied_.at(name)), {std::move(feedback)}, true);
      collect_now_and_then();
    };
    options_.implied->run(wanted, options_.threads, fit, implied_at_once());
  }

  // It lists the folder, and looks at every tensor.
  void collect_now_and_then() {
    if (ranks_.count() == 1 || since_collecting_.seconds() < 0.25) return;
    fitter_.collect();
    since_collecting_ = {};
  }

  WorkFolder own_folder_;
  LateChecksums no_checksums_;
  Forecast own_forecast_;

  const ModelData& source_;
  WriteOptions options_;
  Ranks& ranks_;
  FitKeys keys_;
  std::span<Output> outputs_;
  std::deque<OutputWriter> writers_;
  Fitter fitter_;
  std::unique_ptr<CalibratedFit> calibrated_;
  std::map<std::string, size_t> implied_;
  std::vector<std::pair<RowRange, bool>> plain_;  // With whether its outputs would take feedback.
  Stopwatch since_collecting_;
};

}  // namespace

void write_quantized(const ModelData& source, std::span<Output> outputs,
                     const WriteOptions& options) {
  Writing(source, outputs, options).run();
}

Estimate estimate_writing(const ModelData& source, std::span<Output> outputs,
                          const WriteOptions& options, bool with_time) {
  return Writing(source, outputs, options).estimate(with_time);
}

}  // namespace tileq
