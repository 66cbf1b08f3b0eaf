#include "base/output_file.h"
#include "tools/calibrate/imatrix_watcher.h"
#include "tools/cli/common.h"
#include "tools/cli/process.h"
#include "tools/cli/text_input.h"
#include "tools/evaluate/perplexity.h"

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
void run_chunk(Model& model, std::span<const int32_t> tokens, int threads, Mean* loss) {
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

// Keeps the chunks that are done beside the output, so that an older imatrix stays until the end.
class Progress {
 public:
  Progress(const ImatrixArguments& arguments, const Imatrix& earlier, std::vector<fs::path> inputs)
      : arguments_(arguments), earlier_(earlier), inputs_(std::move(inputs)) {
    refuse_other_file(path_);
    check_writable(path_, inputs_);
    const auto is_it = [&](const std::string& input) { return fs::equivalent(input, path_); };
    if (fs::exists(path_) && std::ranges::none_of(arguments.earlier, is_it))
      log("warning: starting afresh; --in-file and --from-chunk would have reused {}", path_);
  }

  void set(const Imatrix& own) {
    const auto lock = lock_drafts();
    done_ = own;
  }

  // Any thread may call it. It returns advice for going on.
  std::string save() {
    const auto lock = lock_drafts();
    if (done_.chunks == 0) return "";
    save_as(path_);
    return fmt::format("--in-file {} --from-chunk {} goes on from there", path_,
                       arguments_.first_chunk + done_.chunks);
  }

  void save_as(const std::string& path) const { write(merged(), arguments_, path, inputs_); }

  void finish() {
    const auto lock = lock_drafts();
    save_as(arguments_.output);
    fs::remove(path_);
    done_.chunks = 0;
  }

  Imatrix merged() const {
    Imatrix all = done_;
    concerning("--in-file", [&] { all.merge(earlier_); });
    return all;
  }

 private:
  const ImatrixArguments& arguments_;
  const Imatrix& earlier_;
  std::vector<fs::path> inputs_;
  std::string path_ = beside(arguments_.output, kPartialEnding);
  Imatrix done_;
};

void collect(const ImatrixArguments& arguments, const Imatrix& earlier) {
  const ModelData data = open_to_run(arguments.model, arguments);
  std::vector<fs::path> inputs = data.files;
  inputs.emplace_back(arguments.file);
  OutputFile claim(arguments.output, 0, inputs);  // Its lock keeps other runs away.
  Progress progress(arguments, earlier, inputs);
  const Tokenizer tokenizer(data.metadata);
  const int64_t end = arguments.chunks > 0 ? arguments.first_chunk + arguments.chunks : -1;
  Chunks chunks = cut_chunks(
      TextInput(arguments).tokens(tokenizer, arguments.context, end, arguments.parse_special),
      arguments.context, end);
  chunks.start_each_with(tokenizer.added_bos());
  if (arguments.first_chunk >= chunks.count())
    fail("the text has ", chunks.count(), " chunks, so none is left after ", arguments.first_chunk);

  Imatrix own{.entries = {}, .datasets = {arguments.file}, .chunk_size = chunks.context};
  const int64_t batch = std::min(arguments.batch, arguments.micro_batch);
  Model model = load_model(data, arguments, {batch, batch, chunks.context},
                           imatrix_watcher(own, arguments.process_output));
  progress.set(own);
  progress.merged();  // Refuses one for another model before the work.

  log("collecting over {} chunks of {} tokens", chunks.count() - arguments.first_chunk,
      chunks.context);
  const OnStop on_stop([&] { return progress.save(); });
  Mean loss;
  for (int64_t i = arguments.first_chunk; i < chunks.count(); ++i) {
    run_chunk(model, chunks.chunk(i), arguments.threads, arguments.no_perplexity ? nullptr : &loss);
    MappedFile::check_all_unchanged();
    ++own.chunks;
    progress.set(own);
    const auto is_due = [&](int64_t every) { return every > 0 && own.chunks % every == 0; };
    if (is_due(arguments.copy_every))
      progress.save_as(concat(arguments.output, ".at_", own.chunks));
    if (is_due(arguments.save_every)) progress.save();
    try {
      if (!arguments.no_perplexity)
        print(fmt::format("[{}]{:.4f},", own.chunks, std::exp(loss.value())));
    } catch (const SystemError&) {
      log_line(progress.save());
      throw;
    }
  }
  const Imatrix all = progress.merged();
  claim.discard();
  progress.finish();
  if (!arguments.no_perplexity) print(concat('\n', final_estimate(loss)));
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
