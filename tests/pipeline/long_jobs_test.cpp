// Whole jobs under a cap on memory, stopped and resumed.
#include "ggml/gguf.h"
#include "pipeline/records.h"
#include "tests/pipeline/calibrating.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("long-jobs");

// It stops the job at the first step of `stage` that has `done` behind it.
struct Stopper : Monitor {
  Stopper() = default;
  Stopper(Stage at_stage, int64_t at_done) : stage(at_stage), done(at_done) {}

  void log(const std::string& line) override { lines += line + '\n'; }
  void advance(const Progress& progress) override {
    if (progress.stage == stage && progress.done >= done) throw Cancelled();
  }

  Stage stage = Stage::kGenerating;
  int64_t done = 0;
  std::string lines;
};

struct JobFiles : Folder {
  JobFiles() {
    write_gguf(deep_mixture(), model);
    std::mt19937 engine(1);
    std::string letters(17000, ' ');
    for (char& letter : letters) letter = static_cast<char>('A' + engine() % 40);
    write_file(text, letters);
    fs::create_directory(work);
  }

  RunOptions run(bool is_capped) const {
    return {.max_memory = is_capped ? static_cast<double>(kLeastMemory) : 0, .work_dir = work};
  }
  ChunkOptions chunks() const { return {{text}, 100, 4, 40}; }
  std::string quant(const std::string& type) const {
    Monitor quiet;
    return quantize_model({.input = model, .output = *this / type, .type = type}, quiet).files[0];
  }

  std::string model = *this / "model.gguf";
  std::string text = *this / "text";
  std::string out = *this / "out.gguf";
  std::string work = *this / "work";
};

// Stops the job, and then resumes it. It returns the second result.
template <class Options, class Result>
Result stopped_and_resumed(Result (*job)(const Options&, Monitor&), Options options,
                           Stopper stopper, const std::string& reuse) {
  check_refused("cancelled", [&] { job(options, stopper); });
  options.resume = true;
  Stopper listener;
  Result result = job(options, listener);
  check_contains(listener.lines, reuse);
  CHECK(fs::is_empty(options.run.work_dir));
  return result;
}

TEST_CASE("a perplexity is the same layer by layer, and after a stop") {
  const JobFiles files;
  Monitor quiet;
  PerplexityOptions options{
      .model = files.quant("Q4_0"), .chunks = files.chunks(), .run = files.run(false)};
  const Record expected = record_of(measure_perplexity(options, quiet));
  const auto after = [&](const Stopper& stopper, const std::string& reuse) {
    return record_of(stopped_and_resumed(measure_perplexity, options, stopper, reuse));
  };
  CHECK(after({Stage::kScoring, 3}, "reused 3 chunks") == expected);
  options.run = files.run(true);
  CHECK(after({Stage::kSweeping, 3}, "reused 2 of 4 layers") == expected);
  CHECK(after({Stage::kScoring, 1}, "reused 4 of 4 layers") == expected);
}

TEST_CASE("work that was saved for another model, or is damaged, is not reused") {
  const JobFiles files;
  Monitor quiet;
  PerplexityOptions options{.model = files.model, .chunks = files.chunks(), .run = files.run(true)};
  options.resume = true;
  const Record expected = record_of(measure_perplexity(options, quiet));
  Stopper stopper(Stage::kSweeping, 3);
  check_refused("cancelled", [&] { measure_perplexity(options, stopper); });
  for (const auto& entry : fs::recursive_directory_iterator(files.work)) {
    if (entry.path().string().ends_with(".4.0.tileq")) write_file(entry.path(), "other bytes");
  }
  Stopper listener;
  CHECK(record_of(measure_perplexity(options, listener)) == expected);

  check_refused("cancelled", [&] { measure_perplexity(options, stopper); });
  const auto change = [](int64_t row, int64_t /*column*/, float& w) { w *= row == 70 ? 9 : 1; };
  write_gguf(edited(deep_mixture(), "blk.0.ffn_up_exps.weight", change), files.model);
  CHECK(record_of(measure_perplexity(options, listener)) != expected);
  CHECK(listener.lines.find("reused") == std::string::npos);
}

TEST_CASE("an imatrix is the same layer by layer, and after a stop") {
  const JobFiles files;
  Monitor quiet;
  ImatrixOptions options{.model = files.model,
                         .output = files.out,
                         .chunks = files.chunks(),
                         .first_chunk = 1,
                         .process_output = true,
                         .run = files.run(false)};
  const Record result = record_of(make_imatrix(options, quiet));
  const std::string expected = read_file(files.out);
  options.run = files.run(true);
  for (const Stopper& stopper : {Stopper(Stage::kSweeping, 2), Stopper(Stage::kCollecting, 2)}) {
    fs::remove(files.out);
    CHECK(record_of(stopped_and_resumed(make_imatrix, options, stopper, "of 4 layers")) == result);
    CHECK((read_file(files.out) == expected));
  }
}

TEST_CASE("a comparison is the same layer by layer, after a stop, and from a kept base") {
  const JobFiles files;
  Monitor quiet;
  CompareOptions options{
      files.model, {files.quant("Q4_0"), files.quant("Q5_0")}, files.chunks(), files.run(false)};
  const CompareResult expected = compare_models(options, quiet);
  for (const bool is_capped : {false, true}) {
    options.run = files.run(is_capped);
    CHECK(record_of(stopped_and_resumed(compare_models, options, {Stage::kComparing, 3},
                                        is_capped ? "reused 3 chunks" : "scoring")) ==
          record_of(expected));
  }

  options.base_file = files / "states";
  const CompareResult rounded = compare_models(options, quiet);
  const double divergence = rounded.models[1].scores.kld;
  CHECK(divergence == doctest::Approx(expected.models[1].scores.kld).epsilon(1e-3).scale(0));
  Stopper listener;
  CHECK(record_of(compare_models(options, listener)) == record_of(rounded));
  CHECK(listener.lines.find("tokens with") == std::string::npos);
  const PerplexityOptions alone{options.quants[0], files.chunks(), options.base_file, true,
                                files.run(false)};
  CHECK(measure_perplexity(alone, quiet).scores.divergence.value() == divergence);

  options.chunks.context = 50;
  check_refused("of another size", [&] { compare_models(options, quiet); });
  options.base = options.quants[1];
  check_refused("of another model", [&] { compare_models(options, quiet); });
  options.base_file = files.model;
  check_refused("not a KL divergence base file", [&] { compare_models(options, quiet); });
}

TEST_CASE("a base that is also one of the quants keeps its rows") {
  const JobFiles files;
  Monitor quiet;
  const CompareResult result = compare_models(
      {files.model, {files.model, files.quant("Q4_0")}, files.chunks(), files.run(true)}, quiet);
  CHECK(result.models[1].scores.kld == 0);
  CHECK(result.models[2].scores.kld > 0);
}

TEST_CASE("hidden states give the divergence that logits do, and find their model") {
  const JobFiles files;
  Monitor quiet;
  PerplexityOptions reading{files.quant("Q4_0"), files.chunks(), files.out, true, files.run(true)};
  const auto divergence_by = [&](const std::string& form) {
    measure_perplexity({files.model, files.chunks(), files.out, false, files.run(true), form},
                       quiet);
    return measure_perplexity(reading, quiet).scores.divergence.value();
  };
  const double by_logits = divergence_by("logits");
  CHECK(divergence_by("states") == doctest::Approx(by_logits).epsilon(2e-3).scale(0));
  CHECK(fs::file_size(files.out) < 4 * 49 * 64 * 2 + 4 * 400 + 1000);

  check_refused("left alone", [&] {
    measure_perplexity({files.model, files.chunks(), reading.model, false, {}, "states"}, quiet);
  });
  fs::rename(files.model, files / "moved");
  check_refused("--base-model", [&] { measure_perplexity(reading, quiet); });
  reading.base_model = files / "moved";
  CHECK(measure_perplexity(reading, quiet).chunks == 4);
}

TEST_CASE("a calibrated budget is the same an expert at a time, and after any stop") {
  const JobFiles files;
  Monitor quiet;
  QuantizeOptions options{.input = files.model,
                          .output = files.out,
                          .type = "Q4_0",
                          .run = files.run(false),
                          .target_bits = 5.5,
                          .effort = 0,
                          .calibration = {files.text},
                          .context = 128};
  const QuantizeResult whole = quantize_model(options, quiet);
  const std::string expected = read_file(files.out);
  options.run = files.run(true);
  const int64_t weights = deep_mixture().weights();
  for (const auto& [stopper, reuse] :
       {std::pair{Stopper(Stage::kMeasuring, 4), "reused the trials of 3 layers"},
        {Stopper(Stage::kWriting, weights * 2 / 3), "reused the calibration of 2 layers"}}) {
    fs::remove(files.out);
    const QuantizeResult resumed = stopped_and_resumed(quantize_model, options, stopper, reuse);
    CHECK((read_file(files.out) == expected));
    for (size_t i = 0; i < whole.tensors.size(); ++i)
      CHECK(relative_error(resumed.tensors[i]) ==
            doctest::Approx(relative_error(whole.tensors[i])));
  }
}

TEST_CASE("damage is refused though the model is checked only as it is read") {
  const JobFiles files;
  Monitor quiet;
  const std::string sound = read_file(files.model);
  for (const char* name :
       {"blk.2.ffn_down_exps.weight", "blk.1.attn_norm.weight", "output.weight"}) {
    std::string damaged = sound;
    damaged[read_gguf(files.model).tensor(name).mapped()->start + 4] ^= 1;
    write_file(files.model, damaged);
    const std::string cause = concat("tensor ", name, ": its bytes do not match");
    check_refused(cause, [&] {
      measure_perplexity({.model = files.model, .chunks = files.chunks(), .run = files.run(true)},
                         quiet);
    });
    check_refused(cause, [&] {
      quantize_model(
          {.input = files.model, .output = files.out, .type = "Q4_0", .run = files.run(true)},
          quiet);
    });
    CHECK(files.listing().size() == 3);
    CHECK(fs::is_empty(files.work));
  }
}

TEST_CASE("neither a donor nor kept scores hide that a large model has changed") {
  const JobFiles files;
  Monitor quiet;
  const std::string donor = files.quant("Q4_0");
  const CompareOptions comparing{
      files.model, {donor}, files.chunks(), files.run(true), files / "scores"};
  compare_models(comparing, quiet);
  std::string changed = read_file(files.model);
  changed[read_gguf(files.model).tensor("blk.1.attn_q.weight").mapped()->start + 999] ^= 1;
  write_file(files.model, changed);
  check_refused("do not match", [&] { compare_models(comparing, quiet); });
  check_refused("do not match", [&] {
    quantize_model({.input = files.model,
                    .output = files.out,
                    .type = "Q4_0",
                    .run = files.run(true),
                    .donors = {donor}},
                   quiet);
  });
}

TEST_CASE("a dry run estimates, and a cap that no part fits in is refused") {
  const JobFiles files;
  Monitor quiet;
  ImatrixOptions options{.model = files.model,
                         .output = files.out,
                         .chunks = files.chunks(),
                         .run = files.run(false),
                         .dry_run = true};
  const Record whole = record_of(make_imatrix(options, quiet))["estimate"];
  options.run = files.run(true);
  const Record parts = record_of(make_imatrix(options, quiet))["estimate"];
  CHECK(whole["layer_by_layer"] == false);
  CHECK(parts["layer_by_layer"] == true);
  // The residual going in, after attention and going out, its norm, the route, and three results.
  CHECK(parts["disk_bytes"].get<int64_t>() - whole["disk_bytes"].get<int64_t>() >=
        400 * (7 * 64 + 6) * 4);
  CHECK(parts["seconds"].get<double>() > 0);
  options.run.max_memory = 1e6;
  check_refused("needs at least", [&] { make_imatrix(options, quiet); });
  CHECK(files.listing().size() == 3);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
