#include "pipeline/jobs/imatrix.h"

#include "base/cancel.h"
#include "base/output_file.h"
#include "ggml/bytes.h"
#include "pipeline/calibrate/imatrix_watcher.h"
#include "pipeline/jobs/imatrix_progress.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

void write(const Imatrix& imatrix, const ImatrixOptions& options, const std::string& path,
           std::span<const fs::path> inputs) {
  const bool as_gguf =
      options.form.empty() ? options.output.ends_with(".gguf") : options.form == "gguf";
  write_imatrix(imatrix, path, as_gguf ? ImatrixForm::kGguf : ImatrixForm::kLegacy, inputs);
}

// Every token counts towards the imatrix, but only the second half towards the perplexity.
std::vector<double> run_chunk(TextRunner& model, const Chunks& chunks, int64_t index, int threads,
                              bool scores) {
  const std::span<const int32_t> tokens = chunks.chunk(index);
  const int64_t context = chunks.context;
  const int64_t vocabulary = model.vocabulary();
  std::vector<double> losses(scores ? chunks.scored() : 0);
  check_cancelled();
  model.evaluate(index, [&](int64_t first, std::span<const float> rows) {
    parallel_for(threads, scores ? std::ssize(rows) / vocabulary : 0, [&](int64_t i) {
      const int64_t next = first + i + 1;
      if (next <= context / 2 || next == context || tokens[next] >= vocabulary) return;
      const auto logits = rows.subspan(i * vocabulary, vocabulary);
      losses[next - context / 2 - 1] = log_sum_exp(logits) - logits[tokens[next]];
    });
  });
  return losses;
}

// Without those that are skipped.
Chunks load_chunks(const ImatrixOptions& options, const ModelData& data, Monitor& monitor) {
  const Tokenizer tokenizer(data.metadata);
  const ChunkOptions& wanted = options.chunks;
  const int64_t end = wanted.count > 0 ? options.first_chunk + wanted.count : -1;
  Chunks chunks =
      cut_chunks(TextInput(wanted.text, monitor)
                     .tokens(data, tokenizer, wanted.context, end, options.parse_special),
                 wanted.context, end);
  chunks.start_each_with(tokenizer.added_bos());
  if (options.first_chunk >= chunks.count())
    fail("the text has ", chunks.count(), " chunks, so none is left after ", options.first_chunk);
  chunks.tokens.erase(chunks.tokens.begin(),
                      chunks.tokens.begin() + options.first_chunk * chunks.context);
  return chunks;
}

// At least as many as its imatrix has.
int64_t imatrix_values(const ModelData& data) {
  int64_t values = 0;
  for (const Tensor& tensor : data.tensors())
    values += tensor.rows() > 1 ? tensor.columns() * tensor.matrices() : 0;
  return values;
}

class Collection {
 public:
  Collection(const ImatrixOptions& options, const ModelData& data, const Imatrix& earlier,
             Monitor& monitor)
      : options_(options),
        data_(data),
        earlier_(earlier),
        monitor_(monitor),
        ranks_(*options.run.ranks),
        inputs_(data.files),
        claim_(claim_output()),
        chunks_(load_chunks(options, data, monitor)),
        own_{.entries = {}, .datasets = {options.chunks.text.file}, .chunk_size = chunks_.context},
        runner_(data, runner_setup(), options.run, monitor) {}

  ImatrixResult estimate() const {
    Estimate needs = runner_.needs();
    // The output and the saved chunks as floats, and a sweep's saved sums as doubles.
    needs.disk_bytes += imatrix_values(data_) * (runner_.is_layerwise() ? 16 : 8);
    needs.seconds = runner_.seconds(1);
    return {.file = options_.output, .estimate = needs};
  }

  ImatrixResult run() {
    runner_.refuse_damage();
    SavedChunks saved(options_, data_, inputs_, chunks_, monitor_);
    saved.set(own_);
    merged(saved);  // It refuses an imatrix of another model.
    if (claim_) {   // Room for the output and the saved chunks.
      claim_->reserve(8 * imatrix_values(data_));
      claim_->cut(0);
    }
    const int64_t reused = ranks_.from_first(saved.done().chunks);
    done_ = reused;
    monitor_.log(concat("collecting over ", chunks_.count() - reused, " chunks of ",
                        chunks_.context, " tokens"));

    ImatrixResult result;
    // A sweep may have left a folder, even if this run needs none.
    if (runner_.is_layerwise() || ranks_.holds_for_first(has_work_folder())) {
      const auto folder = work_folder_of(options_.output, options_.run,
                                         runner_.needs().disk_bytes + 8 * imatrix_values(data_));
      work_in(*folder, options_.resume, monitor_, [&] { result = collect(saved, *folder); });
    } else {
      WorkFolder unused;
      result = collect(saved, unused);
    }
    result.reused = reused;
    return result;
  }

 private:
  // Its lock keeps other processes away.
  std::unique_ptr<OutputFile> claim_output() {
    inputs_.emplace_back(options_.chunks.text.file);
    if (options_.dry_run || !ranks_.is_first()) return nullptr;
    return std::make_unique<OutputFile>(options_.output, 0, inputs_);
  }

  RunnerSetup runner_setup() {
    constexpr int64_t kCopies = 4;  // These sums, the saved ones, and those being written.
    return {options_.model, TextBatches::whole(chunks_, options_.chunks.limits(options_.run)),
            kCopies * imatrix_values(data_) * int64_t{sizeof(double)},
            imatrix_watcher(own_, options_.process_output)};
  }

  bool has_work_folder() const { return fs::exists(work_path_of(options_.output, options_.run)); }

  Imatrix merged(const SavedChunks& saved) const {
    Imatrix all = saved.done();
    concerning("--in-file", [&] { all.merge(earlier_); });
    return all;
  }

  ImatrixResult collect(SavedChunks& saved, WorkFolder& folder) {
    if (runner_.is_layerwise()) {
      sweep(saved, folder);
    } else {
      collect_by_chunk(saved, folder);
    }
    if (!claim_) return {};
    const CancelScope shield(nullptr);
    const Imatrix all = merged(saved);
    claim_->discard();
    write(all, options_, options_.output, inputs_);
    saved.remove();
    monitor_.finish(Stage::kCollecting);
    report_coverage(all.coverage(), monitor_);
    monitor_.log(concat("wrote ", options_.output, ": ", all.entries.size(), " entries"));
    return {options_.output, std::ssize(all.entries), all.chunks, 0, loss_};
  }

  void sweep(SavedChunks& saved, WorkFolder& folder) {
    if (options_.copy_every > 0)
      monitor_.warn("--save-frequency has no effect on a model that is run layer by layer");
    SavedLayers layers(folder, concat(runner_.name(), '-', done_), own_, ranks_);
    runner_.run_layers(folder, done_, layers.calls(options_.resume));
    if (options_.no_perplexity && !options_.process_output) {
      own_.chunks = chunks_.count() - done_;
    } else {
      runner_.start(folder, done_, {});
      while (done_ < chunks_.count()) add_round(chunks_.count(), [] {});
    }
    runner_.stop();
    reduce(own_, ranks_);
    saved.set(own_);
  }

  void collect_by_chunk(SavedChunks& saved, WorkFolder& folder) {
    runner_.start(folder, done_, {});
    const RescueScope rescue(monitor_, [&] { return saved.save(); });
    const auto next_multiple = [&](int64_t every) {
      return every > 0 ? (done_ / every + 1) * every : INT64_MAX;
    };
    try {
      monitor_.advance({Stage::kCollecting, done_, chunks_.count()});
      while (done_ < chunks_.count()) {
        const int64_t copy_at = next_multiple(options_.copy_every);
        const int64_t save_at = next_multiple(options_.save_every);
        const int64_t end = std::min(copy_at, chunks_.count());
        add_round(end, [&] {
          if (ranks_.count() > 1 && done_ < std::min(save_at, end)) return;
          reduce(own_, ranks_);
          saved.set(own_);
          if (done_ == copy_at && claim_)
            write(merged(saved), options_, concat(options_.output, ".at_", done_), inputs_);
          if (done_ >= save_at) saved.save();
        });
      }
    } catch (const SystemError&) {
      refuse_changes(data_);  // Saving reads the model.
      if (saved.done().chunks > 0) monitor_.log(saved.save());
      throw;
    }
    runner_.stop();
  }

  // Each rank takes a chunk, of those before `end`. `keep` is called before they are reported.
  void add_round(int64_t end, const std::function<void()>& keep) {
    const int64_t first = done_;
    std::vector<double> own;
    if (first + ranks_.index() < end) {
      own = run_chunk(runner_, chunks_, first + ranks_.index(), options_.run.threads,
                      !options_.no_perplexity);
    }
    refuse_changes(data_);
    const std::vector<std::string> losses = ranks_.all_gather(std::string(bytes_of<double>(own)));
    done_ = std::min(end, first + ranks_.count());
    own_.chunks += done_ - first;
    keep();
    for (int64_t chunk = first; chunk < done_; ++chunk) {
      for (ByteReader reader(losses[chunk - first]); reader.remaining() > 0;)
        loss_.add(reader.number<double>());
      monitor_.advance({Stage::kCollecting, chunk + 1, chunks_.count(), loss_});
    }
  }

  const ImatrixOptions& options_;
  const ModelData& data_;
  const Imatrix& earlier_;
  Monitor& monitor_;
  Ranks& ranks_;
  std::vector<fs::path> inputs_;
  std::unique_ptr<OutputFile> claim_;  // Only the first rank has it.
  Chunks chunks_;
  Imatrix own_;
  TextRunner runner_;
  int64_t done_ = 0;
  Mean loss_;
};

}  // namespace

void list_options(OptionList& list, ImatrixOptions& options) {
  list.add("-m,--model", &options.model, kModelHelp);
  list.add("-o,--output,--output-file", &options.output, "The file to write");
  list.add("--output-format", &options.form, "If left out, gguf for a name that ends in .gguf")
      .one_of({"dat", "gguf"});
  list.add("--in-file", &options.earlier, "An imatrix to merge in");
  list_chunks(list, options.chunks);
  list_threads(list, options.run);
  list.add("--chunk,--from-chunk", &options.first_chunk, "How many chunks to skip").at_least(0);
  list.add("--resume", &options.resume, "Go on from where an interrupted run stopped");
  list_estimating(list, options.dry_run);
  list_resources(list, options.run);
  list.add("--process-output", &options.process_output, "Cover the output matrix too");
  list.add("--no-ppl,!--ppl", &options.no_perplexity, "Print no perplexity");
  list.add("--output-frequency", &options.save_every, "Chunks between saves (-ofreq)").at_least(0);
  list.add("--save-frequency", &options.copy_every, "Chunks between copies, named OUT.at_N")
      .at_least(0);
  list.add("--parse-special", &options.parse_special, "Read control tokens in the text as such");
  list_loading(list, options.run);
}

ImatrixResult make_imatrix(const ImatrixOptions& options, Monitor& monitor) {
  check_options(options);
  const std::string& text = options.chunks.text.file;
  if (text.empty() ? options.earlier.empty() : options.model.empty())
    throw UsageError("name a model with -m and a text with -f, or files to merge with --in-file");
  Imatrix earlier;
  for (const std::string& path : options.earlier) {
    const Imatrix next = read_imatrix(path);
    concerning(path, [&] { earlier.merge(next); });
  }
  refuse_other_than_imatrix(options.output);
  if (!text.empty()) {
    const ModelData data = open_unchecked(options.model, options.run, monitor);
    Collection collection(options, data, earlier, monitor);
    return options.dry_run ? collection.estimate() : collection.run();
  }
  if (options.dry_run) throw UsageError("--dry-run needs a model and a text");
  if (!options.run.ranks->is_first()) return {};
  write(earlier, options, options.output, {});
  report_coverage(earlier.coverage(), monitor);
  monitor.log(concat("wrote ", options.output, ": ", earlier.entries.size(), " entries, from ",
                     earlier.chunks, " chunks"));
  return {options.output, std::ssize(earlier.entries), earlier.chunks};
}

}  // namespace tileq
