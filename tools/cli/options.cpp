// The commands and their flags. Those of a job are in the pipeline's list of its options.
#include "tools/cli/options.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <memory>

#include "backends/cuda/emulator/emulator.h"
#include "base/letters.h"
#include "tools/cli/commands.h"
#include "tools/cli/common.h"
#include "tools/cli/words.h"
#include "tools/ranks/launch.h"

namespace tileq::cli {
namespace {

constexpr const char* kSharedCommands = "quantize imatrix perplexity compare";

CLI::Validator count_from(int64_t least) { return CLI::Range(least, kMaxContext).description(""); }
// llama.cpp's users have several ways to write "choose for me".
CLI::Validator with_synonyms(const std::map<std::string, int64_t>& synonyms) {
  return {[synonyms](std::string& word) {
            if (synonyms.contains(word)) word = std::to_string(synonyms.at(word));
            return std::string();
          },
          ""};
}
CLI::Validator layer_count() { return with_synonyms({{"all", -1}, {"auto", -1}}) & count_from(-1); }
CLI::Validator thread_count() {
  return with_synonyms({{"-1", usual_threads()}}) & CLI::Range(1, kMaxThreads).description("");
}

CLI::Validator not_empty() {
  return {[](const std::string& word) { return word.empty() ? "the name is empty" : ""; }, ""};
}
CLI::Validator one_of(const std::vector<std::string>& words) {
  return CLI::IsMember(words, CLI::ignore_case);
}

CLI::Validator within(Option::Range range, bool is_real) {
  if (!is_real) {
    const CLI::Range integers(static_cast<int64_t>(range.least), static_cast<int64_t>(range.most));
    // The help shows a short range.
    return integers.description(range.most < 10 ? integers.get_description() : "");
  }
  // CLI::Range lets a NaN through.
  return {[range](const std::string& word) {
            const double value = std::strtod(word.c_str(), nullptr);
            return value >= range.least && value <= range.most
                       ? ""
                       : concat("it must be from ", range.least, " to ", range.most);
          },
          ""};
}

// Binds a flag to the field of an option.
struct Binder {
  CLI::App& command;
  const Option& option;

  CLI::Option* operator()(bool* field) const {
    return command.add_flag(option.names, *field, option.help);
  }
  CLI::Option* operator()(std::optional<bool>* field) const {
    return command.add_flag_function(
        option.names, [field](int64_t count) { *field = count > 0; }, option.help);
  }
  CLI::Option* operator()(std::vector<std::string>* field) const {
    CLI::Option* flag = command.add_option(option.names, *field, option.help);
    return flag->allow_extra_args(flag->get_positional())->take_all()->default_str("");
  }
  template <class T>
  CLI::Option* operator()(T* field) const {
    return command.add_option(option.names, *field, option.help);
  }
};

void add_flag(CLI::App& command, const Option& option) {
  CLI::Option* flag = std::visit(Binder{command, option}, option.field);
  if (!option.heading.empty()) flag->group(option.heading);
  if (!option.choices.empty()) flag->transform(one_of(option.choices));
  if (option.is_size) flag->transform(CLI::AsNumberWithUnit(size_suffixes()).description(""));
  // The last that is added is applied first.
  if (!option.synonyms.empty()) flag->transform(with_synonyms(option.synonyms));
  if (option.is_file) flag->check(not_empty());
  if (option.range)
    flag->check(within(*option.range, std::holds_alternative<double*>(option.field)));
  if (option.shown_default) flag->default_str(*option.shown_default);
  if (option.is_required) flag->required();
  for (const std::string& name : option.needed) flag->needs(name);
  for (const std::string& name : option.excluded) flag->excludes(name);
}

// Moves options from the front of `list` to `command`: those before the one named `end`, or all. A
// command can thus put flags of its own between them.
void add_flags(CLI::App& command, OptionList& list, const std::string& end = "") {
  for (; !list.options.empty() && !list.options[0].has_name(end); list.options.pop_front())
    add_flag(command, list.options[0]);
}

std::shared_ptr<cuda::Device> open_emulator() {
  return cuda::emulator::open(cuda::emulator::as_sm_90());
}

// Adds a command, and returns it with the arguments that it will be run with.
template <class Arguments>
std::pair<CLI::App&, Arguments&> add_command(CLI::App& app, const char* name, const char* summary,
                                             void (*run)(const Arguments&)) {
  const auto arguments = std::make_shared<Arguments>();
  if constexpr (requires { arguments->run; }) {
    arguments->run.open_emulator = open_emulator;
    arguments->run.ranks = &launched_ranks();
  }
  if constexpr (std::is_base_of_v<RunOptions, Arguments>) arguments->open_emulator = open_emulator;
  CLI::App* command = app.add_subcommand(name, summary);
  command->callback([arguments, run, name] {
    if (launched_ranks().count() > 1 && !is_listed(kSharedCommands, name))
      throw UsageError(concat(
          name,
          " runs as one process; only these share their work among ranks: ", kSharedCommands));
    run(*arguments);
  });
  return {*command, *arguments};
}

// One that starts with all the flags of its job.
template <class Arguments>
std::pair<CLI::App&, Arguments&> add_job(CLI::App& app, const char* name, const char* summary,
                                         void (*run)(const Arguments&)) {
  const auto added = add_command(app, name, summary, run);
  OptionList list = options_of(added.second);
  add_flags(added.first, list);
  return added;
}

void add_run_flags(CLI::App& command, RunOptions& run,
                   std::initializer_list<void (*)(OptionList&, RunOptions&)> parts) {
  OptionList list;
  for (const auto part : parts) part(list, run);
  add_flags(command, list);
}

// Those up to the prompt's, of which exactly one must be given.
void add_prompt_flags(CLI::App& command, OptionList& list, PromptOptions& text) {
  add_flags(command, list, "--prompt");
  CLI::Option_group* source = command.add_option_group("text");
  add_flags(*source, list, "--strip-cr");
  source->add_flag_callback(
      "--stdin", [&text] { text.file = "/dev/stdin"; }, "Or standard input");
  source->require_option(1);
}

template <class T>
CLI::Option* add_list(CLI::App& command, const char* flags, std::vector<T>& values,
                      const char* help) {
  return command.add_option(flags, values, help)->delimiter(',')->take_all();
}

void add_output(CLI::App& command, std::string& output) {
  command.add_option("-o,--output", output, "How to print the results")
      ->transform(one_of({"md", "csv", "json", "jsonl"}));
}

void add_results(CLI::App& command, int& repetitions, std::string& output) {
  command.add_option("-r,--repetitions", repetitions, "Runs of each test")->check(count_from(1));
  add_output(command, output);
}

void add_compare(CLI::App& app) {
  auto [command, a] =
      add_command(app, "compare", "Measure quants against their base model", compare);
  OptionList list = options_of(a);
  add_flags(command, list, "--backend");
  add_output(command, a.output);
  command.add_option("--json", a.json_file, "Also write them to this file, as JSON")
      ->check(not_empty());
  command.add_option("--svg", a.svg_file, "Plot divergence against size in this file")
      ->check(not_empty());
  add_flags(command, list);
}

void add_bench(CLI::App& app) {
  auto [command, a] = add_command(
      app, "bench", "Measure a model's speed; -m and the counts take comma lists", bench);
  add_list(command, "-m,--model", a.models, "GGUF files, Hugging Face folders or names on the hub")
      ->required()
      ->default_str("");
  add_list(command, "-p,--n-prompt", a.prompts, "Prompt tokens; 0 for none")->check(count_from(0));
  add_list(command, "-n,--n-gen", a.generations, "Generated tokens; 0 for none")
      ->check(count_from(0));
  add_list(command, "--prompt-gen", a.both, "PP,TG: a prompt and then generation (-pg)")
      ->check(count_from(0))
      ->default_str("");
  add_list(command, "--gen-after-prompt", a.after, "PP,TG: only the generation is timed (-gp)")
      ->check(count_from(0))
      ->default_str("");
  add_list(command, "-d,--n-depth", a.depths, "Tokens already in the cache")->check(count_from(0));
  add_list(command, "--n-parallel", a.sequence_counts, "Sequences that run side by side (-npl)")
      ->check(CLI::Range(int64_t{1}, kMaxSequences).description(""));
  add_list(command, "--cache-type-k", a.key_types, kKeyTypeHelp)
      ->transform(one_of(cache_type_names()));
  add_list(command, "--cache-type-v", a.value_types, kValueTypeHelp)
      ->transform(one_of(cache_type_names()));
  add_list(command, "--ubatch-size", a.micro_batches, "Tokens computed at once (-ub)")
      ->check(count_from(1));
  add_list(command, "-b,--batch-size", a.batches, "A second bound on those")->check(count_from(1));
  add_list(command, "-t,--threads", a.thread_counts, "CPU threads")->transform(thread_count());
  add_results(command, a.repetitions, a.output);
  add_run_flags(command, a, {list_device});
  add_list(command, "--n-gpu-layers", a.gpu_layer_counts, kGpuLayersHelp)->transform(layer_count());
  OptionList overrides;
  list_tensor_overrides(overrides, a.placement);
  add_flags(command, overrides);
  add_list(command, "--n-cpu-moe", a.cpu_expert_layer_counts, kCpuExpertLayersHelp)
      ->check(count_from(-1));
  add_list(command, "--tensor-split", a.tensor_splits,
           "Each GPU's share of the layers, such as 3/1 (-ts)");
  add_run_flags(command, a, {list_numa, list_no_repack});
}

void add_memory(CLI::App& command, int64_t& mebibytes) {
  command
      .add_option("--memory", mebibytes,
                  "MiB of copies to rotate through; set it well above the cache")
      ->check(count_from(1));
}

void add_bench_matmul(CLI::App& app) {
  auto [command, a] =
      add_command(app, "bench-matmul", "Measure the kernels' speed and error", bench_matmul);
  add_list(command, "--type,--types", a.types, "Weight types");
  add_list(command, "--shape,--shapes", a.shapes, "Matrices, as ROWSxCOLUMNS");
  add_list(command, "-n,--tokens", a.tokens, "Token counts")->check(count_from(1));
  command.add_option("--method", a.method, "Force a kernel, where the type has it")
      ->transform(one_of({"auto", "direct", "folded", "float", "cublas", "cublas-f16"}));
  command.add_flag("--act-order", a.act_order, "Shuffle the columns of imported types");
  command.add_option("--outliers", a.outliers, "Channels with large activations and small weights")
      ->check(count_from(0));
  command.add_option("--outlier-size", a.outlier_size, "How many times as large those are");
  command.add_option("--experts", a.experts, "Time a mixture of this many copies of the matrix")
      ->check(count_from(0));
  command.add_option("--experts-used", a.experts_used, "How many of those each token uses")
      ->check(count_from(1));
  add_memory(command, a.mebibytes);
  add_results(command, a.repetitions, a.output);
  add_run_flags(command, a, {list_threads, list_device, list_gpu_layers});
}

void add_bench_attention(CLI::App& app) {
  auto [command, a] = add_command(app, "bench-attention",
                                  "Measure the speed of attention on the CPU", bench_attention);
  command.add_option("--heads", a.heads, "Query heads")->check(count_from(1));
  command.add_option("--kv-heads", a.key_heads, "Heads of the KV cache")->check(count_from(1));
  command.add_option("--head-size", a.head_size, "Values in a head")->check(count_from(1));
  command.add_option("-d,--n-depth", a.depth, "Tokens already in the cache")->check(count_from(0));
  add_list(command, "-n,--tokens", a.tokens, "Token counts")->check(count_from(1));
  add_memory(command, a.mebibytes);
  add_results(command, a.repetitions, a.output);
  add_run_flags(command, a, {list_threads, list_precision, list_cache_types});
}

void add_generate(CLI::App& app) {
  auto [command, a] = add_command(app, "generate", "Continue a text", generate);
  OptionList list = options_of(a);
  add_prompt_flags(command, list, a.text);
  add_flags(command, list);
}

void add_chat(CLI::App& app) {
  auto [command, a] = add_job(app, "chat", "Talk to an instruct model", chat);
  a.loading.run.open_emulator = open_emulator;
  command.add_flag("--single-turn", a.is_single_turn,
                   "Answer one message and end; a pipe is read to its end for it (-st)");
  command.add_flag("--multiline-input", a.is_multiline,
                   "A last backslash ends a message, and does not continue it (-mli)");
}

void add_tokenize(CLI::App& app) {
  auto [command, a] =
      add_command(app, "tokenize", "Print a text's token ids, one to a line", tokenize);
  OptionList list = options_of(a);
  add_prompt_flags(command, list, a.text);
  add_flags(command, list, "--no-bos");
  command.add_flag("--ids", a.as_list, "Print them as one list: [1, 2, 3]");
  command.add_flag("--show-count", a.shows_count, "Print their number after them");
  add_flags(command, list);
}

void add_inspect(CLI::App& app) {
  auto [command, a] = add_job(app, "inspect", "List keys and tensors", inspect);
  command.add_flag("--json", a.json, "Print JSON, with every value whole");
}

void add_commands(CLI::App& app) {
  add_job(app, "quantize", "Quantize a model", quantize);
  add_job(app, "ladder", "Make several quants of a model, and its model card", ladder);
  add_job(app, "convert", "Write a Hugging Face folder as GGUF, without loss", convert);
  add_job(app, "imatrix", "Collect or merge importance matrices", imatrix);
  add_job(app, "perplexity", "Measure perplexity and KL divergence", perplexity);
  add_compare(app);
  add_bench(app);
  add_bench_matmul(app);
  add_bench_attention(app);
  add_job(app, "speed-model", "Write the standard speed model, of random weights", speed_model);
  add_generate(app);
  add_chat(app);
  add_tokenize(app);
  add_inspect(app);
  add_job(app, "verify", "Check structure, finite weights and checksums", verify);
  add_job(app, "dump", "Write one tensor as raw fp32 rows", dump);
}

std::vector<std::string> words_for_parser(const CLI::App& app, std::vector<std::string> words) {
  if (!words.empty() && !words[0].starts_with('-')) {
    const auto named =
        app.get_subcommands([&](const CLI::App* each) { return each->check_name(words[0]); });
    if (named.empty()) throw UsageError("the command '" + words[0] + "' is unknown");
    std::vector<std::string> own = own_words(
        words[0], std::span(words).subspan(1), [&](const std::string& name) -> std::optional<bool> {
          const CLI::Option* option = named[0]->get_option_no_throw(name);
          if (option == nullptr) return {};
          return option->get_items_expected_max() > 0;
        });
    words.resize(1);
    words.insert(words.end(), own.begin(), own.end());
  }
  std::ranges::reverse(words);  // As CLI11 takes them.
  return words;
}

}  // namespace

bool run_command(const std::vector<std::string>& words) {
  CLI::App app("Quantize LLM weights, run them, and measure the result.", "tileq");
  app.option_defaults()->always_capture_default()->take_last();
  app.set_version_flag("--version", "tileq " TILEQ_VERSION);
  app.require_subcommand(0, 1);
  add_commands(app);
  try {
    app.parse(words_for_parser(app, words));
  } catch (const CLI::Success& request) {
    return app.exit(request) == 0;
  } catch (const CLI::ParseError& error) {
    const std::vector<std::string> extra = app.remaining(true);
    throw UsageError(extra.empty()
                         ? error.what()
                         : fmt::format("these words were not expected: {}", fmt::join(extra, " ")));
  }
  if (!app.get_subcommands().empty()) return true;
  std::fputs(app.help().c_str(), stderr);
  return false;
}

}  // namespace tileq::cli
