#include "pipeline/jobs/ladder.h"

#include "base/letters.h"
#include "base/output_file.h"
#include "models/text/text.h"
#include "pipeline/file_names.h"
#include "pipeline/hub.h"
#include "pipeline/jobs/quantize_inputs.h"
#include "pipeline/jobs/quantize_job.h"
#include "pipeline/jobs/rungs.h"
#include "pipeline/quantize/shell_words.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

// Without the ending of a file, a shard or a float type.
std::string name_from_path(const std::string& input) {
  if (const auto hub = hub_name(input)) return hub->title();
  std::string name = last_part(input);
  if (fs::is_directory(input)) return name;
  name = without_ending(name);
  for (const std::string_view type : {"-f32", "-f16", "-bf16", ".f32", ".f16", ".bf16"}) {
    if (name.size() > type.size() && to_lower(name).ends_with(type))
      return name.substr(0, name.size() - type.size());
  }
  return name;
}

std::vector<Rung> read_rungs(const LadderOptions& options, const std::string& name) {
  QuantizeOptions shared = options;
  shared.resume = true;
  if (shared.sensitivities.empty() && (!options.dry_run || fs::is_directory(options.output)))
    shared.sensitivities = options.output;
  for (const std::string& path : shared.rule_files) {
    if (fs::exists(path) && !fs::is_regular_file(path))
      throw UsageError(path + " is read for each rung, so it must be a regular file");
  }
  std::vector<Rung> rungs;
  std::map<std::string, std::string> words;  // Some file systems ignore case.
  for (const std::string& word : options.rungs) {
    Rung& rung = rungs.emplace_back(read_rung(word, shared));
    rung.options.output = fs::path(options.output) / concat(name, '-', rung.name, ".gguf");
    if (const auto [earlier, is_new] = words.emplace(to_lower(rung.name), word); !is_new) {
      throw UsageError(concat("the rungs ", earlier->second, " and ", word, " would both be ",
                              rung.options.output));
    }
  }
  return rungs;
}

std::string command_of(LadderOptions options, const std::vector<Rung>& rungs) {
  // These change nothing in the files or the scores.
  LadderOptions defaults;
  options.run.threads = defaults.run.threads;
  options.run.max_memory = 0;
  options.run.work_dir.clear();
  options.resume = false;
  options.sensitivities.clear();
  options.donors.clear();
  if (std::exchange(options.hide_imatrix, false)) {
    options.imatrix.clear();
    options.included = options.excluded = {};
  }
  std::vector<std::string> words = {"tileq", "ladder"};
  for (const std::string& other : std::exchange(options.others, {})) {
    const auto [maker, path] = read_made_file(other);
    words.insert(words.end(), {"--other", (maker.empty() ? "" : maker + '=') + last_part(path)});
  }
  const std::vector<std::string> given = options_of(options).words(options_of(defaults));
  words.insert(words.begin() + 2, given.begin(), given.end());
  words.push_back(hub_name(options.input) ? options.input : last_part(options.input));
  words.push_back(last_part(options.output));
  for (const Rung& rung : rungs) words.push_back(rung.word);
  return as_shell_words(words);
}

CompareOptions comparing(const LadderOptions& options) {
  CompareOptions compare{.base = options.input, .quants = options.others, .run = options.run};
  compare.run.precision = "exact";
  compare.chunks = {options.calibration, options.text_context, options.text_chunks};
  compare.chunks.text.file = options.text;
  compare.chunks.text.conversations.reset();
  if (!options.dry_run) compare.score_file = fs::path(options.output) / "scores.json";
  if (compare.run.work_dir.empty()) compare.run.work_dir = options.output;
  compare.resume = true;
  return compare;
}

// Drops a warning that each rung repeats at once, and budgets' rules, which come with the results.
class LadderMonitor : public Monitor {
 public:
  explicit LadderMonitor(Monitor& outer) : outer_(outer) {}

  void log(const std::string& line) override {
    said_.clear();
    outer_.log(line);
  }
  void warn(const std::string& sentence) override {
    if (said_.insert(sentence).second) outer_.warn(sentence);
  }
  void advance(const Progress& progress) override { outer_.advance(progress); }
  void finish(Stage stage) override { outer_.finish(stage); }
  void set_rescue(const Rescue& rescue) override { outer_.set_rescue(rescue); }

 private:
  Monitor& outer_;
  std::set<std::string> said_;
};

// Creates a folder, and removes it again if nothing comes to be in it.
class NewFolder {
 public:
  explicit NewFolder(const fs::path& path) : path_(path), is_new_(fs::create_directories(path)) {}
  ~NewFolder() {
    std::error_code ignored;
    if (is_new_) fs::remove(path_, ignored);
  }
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;

 private:
  fs::path path_;
  bool is_new_;
};

void describe_source(const LadderOptions& options, const ModelData& source, LadderResult& result) {
  const auto hub = hub_name(options.input);
  result.repository = hub && options.repository.empty() ? hub->repository : options.repository;
  for (const auto& [key, value] : source.metadata.entries()) {
    if (key.starts_with("general.")) result.keys.set(key, value);
  }
}

}  // namespace

void list_options(OptionList& list, LadderOptions& options) {
  list.add("MODEL", &options.input, kModelHelp).required();
  list.add("FOLDER", &options.output, "Where to put the files and the model card").required();
  list.add("RUNG", &options.rungs,
           "A type, a recipe file, a size such as 4.5GB, or bits per weight such as 3.5bpw. "
           "The last two may add a TYPE of their own, as in 3.5bpw:Q3_K")
      .required();
  list.add("-f,--file", &options.text, "The text to measure on; not the one to calibrate on")
      .file()
      .required();
  list.add("--score-ctx-size", &options.text_context, "Its tokens in a chunk")
      .at_least(kMinChunkTokens);
  list.add("--score-chunks", &options.text_chunks, "How many to take; 0 or -1 for all")
      .at_least(-1);
  list.add("--other", &options.others, "Someone else's quant to measure too, as [MAKER=]FILE")
      .file();
  list.add("--name", &options.name, "The start of the files' names; by default the model's");
  list.add("--base-model", &options.repository,
           "MODEL's OWNER/NAME on the hub, for the card, if it is given as a path");
  list.add("--type", &options.type,
           "quantize's TYPE for sizes, bits and recipes; IQ4_K, or Q4_K_M for llama.cpp");
  list_threads(list, options.run);
  list_opening(list, options.run);
  list.add("--dry-run", &options.dry_run, "Print each file's size, and make none of them");
  list.add("--resume", &options.resume, "A ladder always does");
  list_resources(list, options.run);
  list_shared_options(list, options);
}

LadderResult make_ladder(const LadderOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.rungs.empty()) throw UsageError("RUNG is required");
  if (options.output.empty()) throw UsageError("FOLDER is empty");
  if (options.name.find('/') != std::string::npos) throw UsageError("--name cannot hold a '/'");
  LadderMonitor relay(monitor);
  LadderResult result;
  result.name = options.name.empty() ? name_from_path(options.input) : options.name;
  const std::vector<Rung> rungs = read_rungs(options, result.name);
  result.command = command_of(options, rungs);
  std::vector<QuantizeOptions> files;
  for (const Rung& rung : rungs) files.push_back(rung.options);
  std::optional<QuantizeJob> job(std::in_place, files, Leftovers::kFinished, relay);

  std::optional<NewFolder> folder;
  if (!options.dry_run) folder.emplace(options.output);
  const CompareOptions compare = comparing(options);
  Comparison comparison(compare, relay);
  if (std::error_code ignored; fs::equivalent(options.text, options.calibration.file, ignored))
    relay.warn("the files are measured on their calibration text, which flatters them");
  ModelData source = open_and_warn(options.input, Need::kWholeFile, relay);
  describe_source(options, source, result);
  const std::vector<fs::path> inputs = comparison.inputs();
  const Inputs guarded(inputs);
  for (const QuantizeOptions& each : files) guarded.refuse(each.output);
  for (const std::string& name : options.reports) {
    if (!options.dry_run) check_writable(fs::path(options.output) / name, inputs);
  }
  job->open(std::move(source));
  result.rungs = job->run();
  result.calibration_tokens = job->calibration_tokens();
  job.reset();
  if (options.dry_run) return result;
  for (const QuantizeResult& rung : result.rungs) comparison.add(rung.files[0]);
  result.comparison = comparison.run();
  // A card is public, and tells files of one name apart by their makers.
  for (ComparedModel& model : result.comparison.models) model.name = last_part(model.name);
  return result;
}

}  // namespace tileq
