#include "base/output_file.h"
#include "ggml/checksums.h"
#include "pipeline/calibrate/imatrix_watcher.h"
#include "pipeline/evaluate/perplexity.h"
#include "tools/cli/common.h"
#include "tools/cli/process.h"
#include "tools/cli/text_input.h"

namespace tileq::cli {
namespace {

namespace fs = std::filesystem;

// A model is one slip of the hand away.
void refuse_other_file(const std::string& path) {
  if (!fs::is_regular_file(path) || fs::file_size(path) == 0) return;
  concerning("the output exists, and was left alone", [&] { read_imatrix(path); });
}

void write(const Imatrix& imatrix, const ImatrixArguments& arguments, const std::string& path,
           std::span<const fs::path> inputs) {
  const bool as_gguf =
      arguments.form.empty() ? arguments.output.ends_with(".gguf") : arguments.form == "gguf";
  write_imatrix(imatrix, path, as_gguf ? ImatrixForm::kGguf : ImatrixForm::kLegacy, inputs);
}

// Every token counts towards the imatrix, but only the second half towards the perplexity.
void run_chunk(Context& model, std::span<const int32_t> tokens, int threads, Mean* loss) {
  const int64_t context = std::ssize(tokens);
  std::vector<double> losses(context);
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
std::string fingerprint(const ImatrixArguments& arguments, const ModelData& data,
                        const Chunks& chunks, int64_t done) {
  Hasher hasher;
  hasher.add(concat(chunks.context, ' ', arguments.process_output));
  for (const Tensor& tensor : data.tensors()) hasher.add(tensor.read(0, 1));
  for (int64_t i = 0; i < done; ++i) hasher.add(chunks.chunk(arguments.first_chunk + i));
  return concat("hash ", hasher.hash());
}

// Keeps the chunks that are done beside the output, so that an older imatrix stays until the end.
// That file is an imatrix of this run's chunks alone, with their fingerprint as its dataset.
class Progress {
 public:
  Progress(const ImatrixArguments& arguments, const ModelData& data, const Chunks& chunks)
      : arguments_(arguments), data_(data), chunks_(chunks) {
    refuse_other_file(path_);
    check_writable(path_, data.files);
    if (!fs::exists(path_)) return;
    if (!arguments.resume) {
      log("warning: starting afresh; --resume would have reused {}", path_);
      return;
    }
    resumed_ = read_imatrix(path_);
    if (arguments.first_chunk + resumed_.chunks > chunks.count() ||
        resumed_.datasets != std::vector{fingerprint(arguments, data, chunks, resumed_.chunks)}) {
      fail(path_, " is of another model, text or options; leave out --resume to start afresh");
    }
    log("reused {} chunks", resumed_.chunks);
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
    Imatrix saved = done_;
    saved.datasets = {fingerprint(arguments_, data_, chunks_, done_.chunks)};
    write_imatrix(saved, path_, ImatrixForm::kGguf);
    return fmt::format("--resume goes on from the {} chunks in {}", done_.chunks, path_);
  }

  void remove() {
    const auto lock = lock_drafts();
    fs::remove(path_);
    done_ = {};
  }

 private:
  const ImatrixArguments& arguments_;
  const ModelData& data_;
  const Chunks& chunks_;
  std::string path_ = beside(arguments_.output, kPartialEnding);
  Imatrix resumed_;
  Imatrix done_;
};

Chunks load_chunks(const ImatrixArguments& arguments, const ModelData& data) {
  const Tokenizer tokenizer(data.metadata);
  const int64_t end = arguments.chunks > 0 ? arguments.first_chunk + arguments.chunks : -1;
  Chunks chunks = cut_chunks(
      TextInput(arguments).tokens(tokenizer, arguments.context, end, arguments.parse_special),
      arguments.context, end);
  chunks.start_each_with(tokenizer.added_bos());
  if (arguments.first_chunk >= chunks.count())
    fail("the text has ", chunks.count(), " chunks, so none is left after ", arguments.first_chunk);
  return chunks;
}

// Room for the output and the progress file, so that a full disk shows before the work.
void check_room(OutputFile& file, const Imatrix& imatrix) {
  size_t values = 0;
  for (const auto& entry : imatrix.entries) values += entry.second.sums.size();
  file.reserve(static_cast<int64_t>(2 * sizeof(float) * values));
  file.cut(0);
}

void collect(const ImatrixArguments& arguments, const Imatrix& earlier) {
  ModelData data = open_to_run(arguments.model, arguments);
  data.files.emplace_back(arguments.file);
  OutputFile claim(arguments.output, 0, data.files);  // Its lock keeps other runs away.
  const Chunks chunks = load_chunks(arguments, data);
  Progress progress(arguments, data, chunks);

  Imatrix own{.entries = {}, .datasets = {arguments.file}, .chunk_size = chunks.context};
  const int64_t batch = std::min(arguments.batch, arguments.micro_batch);
  Context model = load_model(data, arguments, {batch, batch, chunks.context},
                             imatrix_watcher(own, arguments.process_output));
  progress.set(own);
  const auto merged = [&] {
    Imatrix all = progress.done();
    concerning("--in-file", [&] { all.merge(earlier); });
    return all;
  };
  check_room(claim, merged());  // That also refuses an imatrix of another model.

  const int64_t first = arguments.first_chunk + progress.done().chunks;
  log("collecting over {} chunks of {} tokens", chunks.count() - first, chunks.context);
  const OnStop on_stop([&] { return progress.save(); });
  Mean loss;
  for (int64_t i = first; i < chunks.count(); ++i) {
    run_chunk(model, chunks.chunk(i), arguments.threads, arguments.no_perplexity ? nullptr : &loss);
    MappedFile::check_all_unchanged();
    ++own.chunks;
    progress.set(own);
    const int64_t done = progress.done().chunks;
    const auto is_due = [&](int64_t every) { return every > 0 && done % every == 0; };
    if (is_due(arguments.copy_every))
      write(merged(), arguments, concat(arguments.output, ".at_", done), data.files);
    if (is_due(arguments.save_every)) progress.save();
    try {
      if (!arguments.no_perplexity) print(fmt::format("[{}]{:.4f},", done, std::exp(loss.value())));
    } catch (const SystemError&) {
      log_line(progress.save());
      throw;
    }
  }
  const Imatrix all = merged();
  claim.discard();
  write(all, arguments, arguments.output, data.files);
  progress.remove();
  if (loss.count() > 0) print(concat('\n', final_estimate(loss)));
  log_experts(all.coverage());
  log("wrote {}: {} entries", arguments.output, all.entries.size());
}

}  // namespace

void imatrix(const ImatrixArguments& arguments) {
  if (arguments.file.empty() ? arguments.earlier.empty() : arguments.model.empty()) {
    throw UsageError("name a model with -m and a text with -f, or files to merge with --in-file");
  }
  Imatrix earlier;
  for (const std::string& path : arguments.earlier) {
    const Imatrix next = read_imatrix(path);
    concerning(path, [&] { earlier.merge(next); });
  }
  refuse_other_file(arguments.output);
  if (!arguments.file.empty()) return collect(arguments, earlier);
  write(earlier, arguments, arguments.output, {});
  log_experts(earlier.coverage());
  log("wrote {}: {} entries, from {} chunks", arguments.output, earlier.entries.size(),
      earlier.chunks);
}

}  // namespace tileq::cli
