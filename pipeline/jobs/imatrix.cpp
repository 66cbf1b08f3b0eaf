#include "pipeline/jobs/imatrix.h"

#include "base/cancel.h"
#include "base/output_file.h"
#include "ggml/checksums.h"
#include "pipeline/calibrate/imatrix_watcher.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// A model is one slip of the hand away.
void refuse_other_file(const std::string& path) {
  if (!fs::is_regular_file(path) || fs::file_size(path) == 0) return;
  concerning("the output exists, and was left alone", [&] { read_imatrix(path); });
}

void write(const Imatrix& imatrix, const ImatrixOptions& options, const std::string& path,
           std::span<const fs::path> inputs) {
  const bool as_gguf =
      options.form.empty() ? options.output.ends_with(".gguf") : options.form == "gguf";
  write_imatrix(imatrix, path, as_gguf ? ImatrixForm::kGguf : ImatrixForm::kLegacy, inputs);
}

// Every token counts towards the imatrix, but only the second half towards the perplexity.
void run_chunk(Context& model, std::span<const int32_t> tokens, int threads, Mean* loss) {
  const int64_t context = std::ssize(tokens);
  std::vector<double> losses(context);
  check_cancelled();
  model.evaluate(tokens, 0, context, [&](int64_t first, std::span<const float> rows) {
    parallel_for(threads, loss == nullptr ? 0 : std::ssize(rows) / model.vocabulary(),
                 [&](int64_t i) {
                   const int64_t next = first + i + 1;
                   if (next <= context / 2 || next == context || tokens[next] >= model.vocabulary())
                     return;
                   const auto logits = rows.subspan(i * model.vocabulary(), model.vocabulary());
                   losses[next] = log_sum_exp(logits) - logits[tokens[next]];
                 });
  });
  for (int64_t i = context / 2 + 1; loss != nullptr && i < context; ++i) loss->add(losses[i]);
}

// Stands for all that the sums depend on. A row of each tensor is enough to tell models apart.
std::string fingerprint(const ImatrixOptions& options, const ModelData& data, const Chunks& chunks,
                        int64_t done) {
  Hasher hasher;
  hasher.add(concat(chunks.context, ' ', options.process_output));
  for (const Tensor& tensor : data.tensors()) hasher.add(tensor.read(0, 1));
  for (int64_t i = 0; i < done; ++i) hasher.add(chunks.chunk(options.first_chunk + i));
  return concat("hash ", hasher.hash());
}

// Keeps the chunks that are done beside the output, so that an older imatrix stays until the end.
// That file is an imatrix of this job's chunks alone, with their fingerprint as its dataset.
class SavedChunks {
 public:
  SavedChunks(const ImatrixOptions& options, const ModelData& data, const Chunks& chunks,
              Monitor& monitor)
      : options_(options), data_(data), chunks_(chunks) {
    refuse_other_file(path_);
    check_writable(path_, data.files);
    if (!fs::exists(path_)) return;
    if (!options.resume) {
      monitor.warn("starting afresh; --resume would have reused " + path_);
      return;
    }
    resumed_ = read_imatrix(path_);
    if (options.first_chunk + resumed_.chunks > chunks.count() ||
        resumed_.datasets != std::vector{fingerprint(options, data, chunks, resumed_.chunks)}) {
      fail(path_, " is of another model, text or options; leave out --resume to start afresh");
    }
    monitor.log(concat("reused ", resumed_.chunks, " chunks"));
  }

  // `own` is what this process has collected.
  void set(const Imatrix& own) {
    const auto lock = lock_drafts();
    done_ = own;
    done_.merge(resumed_);
    done_.datasets = own.datasets;
  }
  const Imatrix& done() const { return done_; }

  // Any thread may call it. It returns advice for going on.
  std::string save() const {
    const auto lock = lock_drafts();
    if (done_.chunks == 0) return "";
    const CancelScope shield(nullptr);
    Imatrix saved = done_;
    saved.datasets = {fingerprint(options_, data_, chunks_, done_.chunks)};
    write_imatrix(saved, path_, ImatrixForm::kGguf);
    return concat("--resume goes on from the ", done_.chunks, " chunks in ", path_);
  }

  void remove() {
    const auto lock = lock_drafts();
    fs::remove(path_);
    done_ = {};
  }

 private:
  const ImatrixOptions& options_;
  const ModelData& data_;
  const Chunks& chunks_;
  std::string path_ = beside(options_.output, kPartialEnding);
  Imatrix resumed_;
  Imatrix done_;
};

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
  return chunks;
}

// Room for the output and the saved chunks, so that a full disk shows before the work.
void check_room(OutputFile& file, const Imatrix& imatrix) {
  size_t values = 0;
  for (const auto& entry : imatrix.entries) values += entry.second.sums.size();
  file.reserve(static_cast<int64_t>(2 * sizeof(float) * values));
  file.cut(0);
}

class Collection {
 public:
  // `data` names the text among its files.
  Collection(const ImatrixOptions& options, const ModelData& data, const Imatrix& earlier,
             Monitor& monitor)
      : options_(options),
        data_(data),
        earlier_(earlier),
        monitor_(monitor),
        claim_(options.output, 0, data.files),
        chunks_(load_chunks(options, data, monitor)),
        saved_(options, data, chunks_, monitor),
        own_{.entries = {}, .datasets = {options.chunks.text.file}, .chunk_size = chunks_.context} {
  }

  ImatrixResult run() {
    const int64_t batch = options_.chunks.tokens_at_once();
    Context model = load_model(data_, options_.run, {batch, batch, chunks_.context}, monitor_,
                               imatrix_watcher(own_, options_.process_output));
    saved_.set(own_);
    check_room(claim_, merged());  // That also refuses an imatrix of another model.

    const int64_t reused = done();
    monitor_.log(
        concat("collecting over ", total() - reused, " chunks of ", chunks_.context, " tokens"));
    const RescueScope rescue(monitor_, [&] { return saved_.save(); });
    try {
      monitor_.advance({Stage::kCollecting, reused, total()});
      while (done() < total()) add_chunk(model);
    } catch (const SystemError&) {
      refuse_changes(data_);  // Saving reads the model.
      if (done() > 0) monitor_.log(saved_.save());
      throw;
    }
    const CancelScope shield(nullptr);
    const Imatrix all = merged();
    claim_.discard();
    write(all, options_, options_.output, data_.files);
    saved_.remove();
    monitor_.finish(Stage::kCollecting);
    report_coverage(all.coverage(), monitor_);
    monitor_.log(concat("wrote ", options_.output, ": ", all.entries.size(), " entries"));
    return {options_.output, std::ssize(all.entries), all.chunks, reused, loss_};
  }

 private:
  int64_t done() const { return saved_.done().chunks; }
  int64_t total() const { return chunks_.count() - options_.first_chunk; }

  Imatrix merged() const {
    Imatrix all = saved_.done();
    concerning("--in-file", [&] { all.merge(earlier_); });
    return all;
  }

  void add_chunk(Context& model) {
    run_chunk(model, chunks_.chunk(options_.first_chunk + done()), options_.run.threads,
              options_.no_perplexity ? nullptr : &loss_);
    refuse_changes(data_);
    ++own_.chunks;
    saved_.set(own_);
    const auto is_due = [&](int64_t every) { return every > 0 && done() % every == 0; };
    if (is_due(options_.copy_every))
      write(merged(), options_, concat(options_.output, ".at_", done()), data_.files);
    if (is_due(options_.save_every)) saved_.save();
    monitor_.advance({Stage::kCollecting, done(), total(), loss_});
  }

  const ImatrixOptions& options_;
  const ModelData& data_;
  const Imatrix& earlier_;
  Monitor& monitor_;
  OutputFile claim_;  // Its lock keeps other processes away.
  Chunks chunks_;
  SavedChunks saved_;
  Imatrix own_;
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
  list.add("--resume", &options.resume, "Go on from the chunks that an interrupted run finished");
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
  refuse_other_file(options.output);
  if (!text.empty()) {
    ModelData data = open_to_run(options.model, options.run, monitor);
    data.files.emplace_back(text);
    return Collection(options, data, earlier, monitor).run();
  }
  write(earlier, options, options.output, {});
  report_coverage(earlier.coverage(), monitor);
  monitor.log(concat("wrote ", options.output, ": ", earlier.entries.size(), " entries, from ",
                     earlier.chunks, " chunks"));
  return {options.output, std::ssize(earlier.entries), earlier.chunks};
}

}  // namespace tileq
