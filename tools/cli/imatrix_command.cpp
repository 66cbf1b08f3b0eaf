#include "base/output_file.h"
#include "tools/calibrate/imatrix_watcher.h"
#include "tools/cli/common.h"
#include "tools/evaluate/perplexity.h"

namespace tileq::cli {
namespace {

namespace fs = std::filesystem;

void save(const Imatrix& imatrix, const ImatrixArguments& arguments, const std::string& path,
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

void collect(const ImatrixArguments& arguments, const Imatrix& earlier) {
  const ModelData data = open_and_warn(arguments.model, Need::kTokenizer);
  std::vector<fs::path> inputs = data.files;
  inputs.emplace_back(arguments.file);
  check_writable(arguments.output, inputs);
  const Tokenizer tokenizer(data.metadata);
  Chunks chunks = cut_chunks(tokenizer, read_chunk_text(arguments), arguments.context,
                             arguments.chunks > 0 ? arguments.first_chunk + arguments.chunks : -1);
  chunks.start_each_with(tokenizer.added_bos());
  if (arguments.first_chunk >= chunks.count())
    fail("the text has ", chunks.count(), " chunks, so none is left after ", arguments.first_chunk);

  Imatrix own{.entries = {}, .datasets = {arguments.file}, .chunk_size = chunks.context};
  const int64_t batch = std::min(arguments.batch, arguments.micro_batch);
  Model model = load_model(data, arguments, {batch, batch, chunks.context},
                           imatrix_watcher(own, arguments.process_output));
  const auto merged = [&] {
    Imatrix all = own;
    concerning("--in-file", [&] { all.merge(earlier); });
    return all;
  };
  merged();  // Refuses one for another model before the work.

  log("collecting over {} chunks of {} tokens", chunks.count() - arguments.first_chunk,
      chunks.context);
  const InterruptGuard guard;
  Mean loss;
  int64_t saved = 0;
  try {
    for (int64_t i = arguments.first_chunk; i < chunks.count(); ++i) {
      run_chunk(model, chunks.chunk(i), arguments.threads,
                arguments.no_perplexity ? nullptr : &loss);
      ++own.chunks;
      if (!arguments.no_perplexity)
        print(fmt::format("[{}]{:.4f},", own.chunks, std::exp(loss.value())));
      const auto is_due = [&](int64_t every) { return every > 0 && own.chunks % every == 0; };
      if (is_due(arguments.copy_every))
        save(merged(), arguments, concat(arguments.output, ".at_", own.chunks), inputs);
      if (is_due(arguments.save_every) || i + 1 == chunks.count()) {
        save(merged(), arguments, arguments.output, inputs);
        saved = own.chunks;
      }
      InterruptGuard::check();
    }
  } catch (Interrupted& interrupted) {
    if (saved > 0)
      interrupted.outcome = fmt::format("{} holds the first {} chunks", arguments.output, saved);
    throw;
  }
  if (!arguments.no_perplexity) print(concat('\n', final_estimate(loss)));
  const Imatrix all = merged();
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
  // A model is one slip of the hand away.
  if (fs::is_regular_file(arguments.output) && fs::file_size(arguments.output) > 0) {
    concerning("the output exists, and was left alone", [&] { read_imatrix(arguments.output); });
  }
  if (!arguments.file.empty()) return collect(arguments, earlier);
  save(earlier, arguments, arguments.output, {});
  log_experts(earlier.coverage());
  log("wrote {}: {} entries, from {} chunks", arguments.output, earlier.entries.size(),
      earlier.chunks);
}

}  // namespace tileq::cli
