#include "pipeline/jobs/text_runner.h"

#include "base/parallel.h"
#include "models/random_weights.h"
#include "pipeline/evaluate/baseline.h"
#include "pipeline/model_hashes.h"
#include "pipeline/sweep/part_work.h"

namespace tileq {
namespace {

// In seconds for each logit.
double softmax_rate(int threads) {
  std::vector<float> logits(1 << 18);
  fill_gaussian(logits, 1, 3);
  const Stopwatch watch;
  parallel_for(threads, threads, [&](int64_t /*thread*/) { log_softmax(logits); });
  return watch.seconds() / static_cast<double>(threads * logits.size());
}

// What is free on the host says nothing of a GPU, or of weights that stay in their file.
bool holds_weights(const RunOptions& run) {
  return (run.backend == "cpu" || run.gpu_layers == 0) && !run.no_repack;
}

}  // namespace

TextRunner::TextRunner(const ModelData& model, RunnerSetup setup, const RunOptions& run,
                       Monitor& monitor)
    : model_(model),
      setup_(std::move(setup)),
      run_(run),
      monitor_(monitor),
      cap_(memory_cap(run)),
      graph_(build_model_graph(model, setup_.text.limits().context, setup_.watcher)),
      whole_bytes_(program_bytes(graph_, setup_.text.limits()) + setup_.other_bytes),
      is_layerwise_(!cap_.fits(whole_bytes_) && (run.max_memory > 0 || holds_weights(run))),
      parts_(cut()) {
  const Limits& limits = setup_.text.limits();
  const BatchCheck check(graph_, limits);  // It refuses a context that the model cannot have.
  Hasher text;
  text.add(setup_.text.tokens());
  const std::string settings =
      concat(TILEQ_VERSION, ' ', text.hash(), ' ', limits.context, ' ', limits.batch, ' ',
             cache_type_name(limits.keys), ' ', cache_type_name(limits.values), ' ', run.backend,
             ' ', run.precision, ' ', graph_.nodes().size(), ' ', setup_.role);
  if (run.ranks->count() > 1)
    run.ranks->check_same(concat(settings, sampled_hash(model)),
                          "their model, their text or their options");
  name_ = run.ranks->from_first(name_for(concat(settings, quick_hash(model))));
  if (!is_layerwise_) return;
  if (run.backend != "cpu" && (run.gpu_layers > 0 || run.placement != PlacementOptions()))
    monitor.warn(
        "-ngl, -ts, -ot and the like have no effect on a model that is run layer by layer");
  if (const auto shortage = cap_.shortage(needs().memory_bytes - cap_.total(0)))
    monitor.warn(*shortage);
}

int64_t TextRunner::part_bytes(const GraphPart& part) const {
  return runner_bytes(part, setup_.text.limits(), std::ssize(setup_.text.tokens())) +
         setup_.other_bytes;
}

GraphParts TextRunner::cut() {
  return {graph_, [&](const GraphPart& part) {
            return !is_layerwise_ || cap_.fits(part, part_bytes(part));
          }};
}

std::vector<int64_t> TextRunner::own_chunks(int64_t first) const {
  std::vector<int64_t> chunks;
  for (int64_t chunk = first; chunk < setup_.text.chunks(); ++chunk) {
    if (run_.ranks->takes(chunk - first)) chunks.push_back(chunk);
  }
  return chunks;
}

Estimate TextRunner::needs() const {
  if (!is_layerwise_) return {cap_.total(whole_bytes_)};
  int64_t most = 0;
  for (const GraphPart& part : parts_.all()) most = std::max(most, part_bytes(part));
  return {.memory_bytes = cap_.total(most),
          .disk_bytes = parts_.most_values() * std::ssize(setup_.text.tokens()) * 4,
          .is_layerwise = true};
}

double TextRunner::seconds(int softmaxes) const {
  Monitor quiet;
  const std::unique_ptr<Backend> backend = open_backend(on_one_device(run_), model_, quiet);
  const int64_t chunks = std::ssize(own_chunks(0));
  Forecast forecast;
  for (const GraphPart& part : parts_.all()) {
    forecast.plan(loading_work(part, *backend));
    Work running = running_work(part, setup_.text, *backend, chunks);
    if (&part == &parts_.head()) running = {"head", running.units * softmaxes, running.sample};
    forecast.plan(running);
  }
  forecast.plan(
      {"softmax",
       static_cast<double>(softmaxes * chunks * setup_.text.chunk_outputs() * vocabulary()),
       [&] { return softmax_rate(run_.threads); }});
  return forecast.seconds_left();
}

void TextRunner::refuse_damage() {
  checksums_ = check_now_or_later(model_, setup_.path, run_, is_layerwise_ ? cap_ : MemoryCap());
}

void TextRunner::run_layers(WorkFolder& folder, int64_t first, const StageCalls& calls) {
  rows_ = std::make_unique<TextRows>(folder, name_);
  if (is_layerwise_) {
    sweep(*rows_, own_chunks(first), calls);
  } else {
    run_whole_layers(*rows_, own_chunks(first), calls.reusable > 0);
  }
  monitor_.finish(Stage::kSweeping);
}

void TextRunner::run_whole_layers(TextRows& rows, const std::vector<int64_t>& chunks, bool resume) {
  const TextBatches& text = setup_.text;
  const NodeId result = parts_.head().takes[0].id;
  const auto is_there = [&](int64_t batch) { return rows.has(result, batch); };
  std::unique_ptr<Program> layers;
  for (int64_t i = 0; i < std::ssize(chunks); ++i) {
    const std::vector<int64_t> batches = text.batches_of(std::span(chunks).subspan(i, 1));
    if (resume && std::ranges::all_of(batches, is_there)) continue;
    if (!layers) {
      layers = open_backend(run_, model_, monitor_)
                   ->compile(graph_.split_before_head().first, text.limits());
      monitor_.advance({Stage::kComparing, i, std::ssize(chunks)});
    }
    for (const int64_t batch : batches) rows.put(result, batch, layers->run(text[batch]));
    monitor_.advance({Stage::kComparing, i + 1, std::ssize(chunks)});
  }
  run_.ranks->barrier();
}

void TextRunner::sweep(TextRows& rows, const std::vector<int64_t>& chunks,
                       const StageCalls& calls) {
  const TextBatches& text = setup_.text;
  const std::vector<int64_t> batches = text.batches_of(chunks);
  const int64_t stages = parts_.head().stage;
  int64_t start = std::min(calls.reusable, stages);
  for (int64_t tried = -1; tried != start;) {
    tried = start;
    start = run_.ranks->least(rows.stage_reached(parts_, batches, tried));
  }
  if (calls.reused) calls.reused(start);
  if (start > 1) monitor_.log(concat("reused ", start - 1, " of ", stages - 1, " layers"));

  const std::unique_ptr<Backend> backend = open_backend(on_one_device(run_), model_, monitor_);
  monitor_.log(concat("the model does not fit in memory, so it is run in ", parts_.all().size(),
                      " parts, within ", size_text(needs().memory_bytes)));
  warn_of_long_context(model_, text.limits().context, monitor_);
  const auto running = [&](const GraphPart& part) {
    return running_work(part, text, *backend, std::ssize(chunks));
  };
  Forecast forecast;
  for (const GraphPart& part : parts_.all()) {
    if (part.stage < start) checksums_.skip(part);
    if (part.stage < start || part.stage == stages) continue;
    forecast.plan(loading_work(part, *backend));
    forecast.plan(running(part));
  }
  for (int64_t stage = start; stage < stages; ++stage) {
    const auto report = [&](int64_t done) {
      monitor_.advance({Stage::kSweeping, done, stages, {}, forecast.seconds_to_show()});
    };
    report(stage);
    for (const GraphPart& part : parts_.of_stage(stage)) {
      if (batches.empty()) break;
      checksums_.check(part);
      PartRunner runner(part, text, *backend);
      forecast.done(loading_work(part, *backend));
      const Work work = running(part);
      for (const int64_t batch : batches) {
        runner.advance(batch, rows);
        forecast.done(work, 1.0 / static_cast<double>(batches.size()));
        report(stage);
      }
    }
    refuse_changes(model_);
    run_.ranks->barrier();
    if (calls.finished) calls.finished(stage);
    if (run_.ranks->is_first()) rows.drop_before(parts_, stage + 1);
  }
  if (!batches.empty()) checksums_.check_rest();
  monitor_.advance({Stage::kSweeping, stages, stages});
}

std::vector<float> TextRunner::states(int64_t chunk) const {
  std::vector<float> all;
  for (const int64_t batch : setup_.text.batches_of({&chunk, 1})) {
    const std::vector<float> own = rows_->get(parts_.head().takes[0].id, batch);
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

void TextRunner::start(WorkFolder& folder, int64_t first, const StageCalls& calls) {
  if (is_layerwise_ && !rows_) run_layers(folder, first, calls);
  if (rows_) {
    Monitor quiet;  // The layers' backend has been logged.
    head_ = std::make_unique<PartRunner>(parts_.head(), setup_.text,
                                         *open_backend(on_one_device(run_), model_, quiet));
    return;
  }
  whole_ =
      std::make_unique<Context>(load_model(model_, graph_, run_, setup_.text.limits(), monitor_));
}

void TextRunner::evaluate(int64_t chunk, const Context::OnLogits& on_logits) {
  const TextBatches& text = setup_.text;
  if (whole_) return whole_->evaluate(text.chunk(chunk), 0, text.chunk_outputs(), on_logits);
  int64_t first = 0;
  for (const int64_t batch : text.batches_of({&chunk, 1})) {
    if (const auto logits = head_->result(batch, *rows_); !logits.empty()) on_logits(first, logits);
    first += text[batch].outputs;
  }
}

void TextRunner::stop() {
  if (whole_) log_activity(*whole_, monitor_);
  whole_.reset();
  head_.reset();
}

void TextRunner::drop_rows() {
  run_.ranks->barrier();
  if (rows_ && run_.ranks->is_first()) rows_->drop_all();
  rows_.reset();
}

}  // namespace tileq
