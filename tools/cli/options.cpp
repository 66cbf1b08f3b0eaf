// Each command's options.
#include "tools/cli/options.h"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <memory>

#include "pipeline/quantize/recipe.h"
#include "quants/encode.h"
#include "tools/cli/common.h"
#include "tools/cli/words.h"

namespace tileq::cli {
namespace {

CLI::Validator count_from(int64_t least) { return CLI::Range(least, kMaxContext).description(""); }
// llama.cpp's users have several ways to write "choose for me".
CLI::Validator any_of_as(const std::set<std::string>& words, int64_t value) {
  return {[words, value](std::string& word) {
            if (words.contains(word)) word = std::to_string(value);
            return std::string();
          },
          ""};
}
CLI::Validator layer_count() { return any_of_as({"all", "auto"}, -1) & count_from(-1); }
CLI::Validator thread_count() {
  return any_of_as({"-1"}, default_threads()) & CLI::Range(1, kMaxThreads).description("");
}
// CLI::Range lets a NaN through.
CLI::Validator between(double least, double most) {
  return {[least, most](const std::string& word) {
            const double value = std::strtod(word.c_str(), nullptr);
            return value >= least && value <= most
                       ? ""
                       : concat("it must be from ", least, " to ", most);
          },
          ""};
}
CLI::Validator size_in_bytes() {
  std::map<std::string, long double> units = {{"b", 1}};
  for (int power = 1; power <= 4; ++power) {
    const std::string prefix(1, " kmgt"[power]);
    units[prefix] = units[prefix + "b"] = std::pow(1000, power);
    units[prefix + "ib"] = std::pow(1024, power);
  }
  return CLI::AsNumberWithUnit(units).description("");
}
CLI::Validator not_empty() {
  return {[](const std::string& word) { return word.empty() ? "the name is empty" : ""; }, ""};
}
CLI::Validator one_of(const std::vector<std::string>& words) {
  return CLI::IsMember(words, CLI::ignore_case);
}

// Adds a command, and returns it with the arguments that it will be run with.
template <class Arguments>
std::pair<CLI::App&, Arguments&> add_command(CLI::App& app, const char* name, const char* summary,
                                             void (*run)(const Arguments&)) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* command = app.add_subcommand(name, summary);
  command->callback([arguments, run] { run(*arguments); });
  return {*command, *arguments};
}

void add_model(CLI::App& command, std::string& model) {
  command.add_option("-m,--model", model, "A GGUF file or a Hugging Face folder")->required();
}

void add_threads(CLI::App& command, int& threads) {
  command.add_option("-t,--threads", threads, "CPU threads")
      ->transform(any_of_as({"0"}, -1) & thread_count());
}

void add_device(CLI::App& command, BackendArguments& a) {
  command.add_option("--backend", a.backend, "Where to compute")
      ->transform(one_of({"cpu", "cuda", "cuda-emulated"}));
  command.add_option("--precision", a.precision, "int8 activations, or floats")
      ->transform(one_of({"fast", "exact"}));
}

constexpr const char* kGpuLayersHelp =
    "How many of the last layers go to the GPU; -1 for all (-ngl)";

void add_backend(CLI::App& command, BackendArguments& a) {
  add_device(command, a);
  command.add_option("--n-gpu-layers", a.gpu_layers, kGpuLayersHelp)->transform(layer_count());
}

void add_no_repack(CLI::App& command, BackendArguments& a) {
  command.add_flag("--no-repack", a.no_repack,
                   "Run from the mapped file: slow, but the model may be larger than memory (-nr)");
}

void add_ignore_checksums(CLI::App& command, bool& ignore) {
  command.add_flag("--ignore-checksums", ignore,
                   "Take a model as it is, though its tensors look damaged or changed");
}

// An option that may be given many times, with one value each.
CLI::Option* add_repeated(CLI::App& command, const char* flags, std::vector<std::string>& values,
                          const char* help) {
  return command.add_option(flags, values, help)
      ->allow_extra_args(false)
      ->take_all()
      ->default_str("");
}

void add_opening(CLI::App& command, BackendArguments& a) {
  add_repeated(command, "--override-kv", a.overrides, "KEY=int|float|bool|str:VALUE: set a key");
  add_ignore_checksums(command, a.ignore_checksums);
}

void add_model_backend(CLI::App& command, BackendArguments& a) {
  add_backend(command, a);
  add_no_repack(command, a);
  add_opening(command, a);
}

void add_reading(CLI::App& command, TextFileArguments& a) {
  command.add_flag("--strip-cr", a.strip_cr, "Read CRLF in the file as LF");
  command.add_flag_function(
      "-e,--escape,!--no-escape", [&a](int64_t count) { a.escapes = count > 0; },
      "Expand \\n and the like; the default for a prompt, but not for a file");
}

void add_text(CLI::App& command, TextArguments& a) {
  add_model(command, a.model);
  CLI::Option_group* source = command.add_option_group("text");
  source->add_option("-p,--prompt", a.prompt, "The text");
  source->add_option("-f,--file", a.file, "A UTF-8 file with the text")->check(not_empty());
  source->add_flag_callback(
      "--stdin", [&a] { a.file = "/dev/stdin"; }, "Or standard input");
  add_reading(command, a);
  source->require_option(1);
}

template <class T>
CLI::Option* add_list(CLI::App& command, const char* flags, std::vector<T>& values,
                      const char* help) {
  return command.add_option(flags, values, help)->delimiter(',')->take_all();
}

void add_results(CLI::App& command, int& repetitions, std::string& output) {
  command.add_option("-r,--repetitions", repetitions, "Runs of each test")->check(count_from(1));
  command.add_option("-o,--output", output, "How to print the results")
      ->transform(one_of({"md", "csv", "json", "jsonl"}));
}

CLI::Option* add_scoring(CLI::App& command, ScoringArguments& a) {
  CLI::Option* file = command.add_option("-f,--file", a.file, "The UTF-8 text");
  add_reading(command, a);
  command.add_option("-c,--ctx-size", a.context, "Tokens in a chunk")->check(count_from(3));
  command.add_option("--chunks", a.chunks, "How many chunks to take; 0 or -1 for all")
      ->check(count_from(-1));
  command.add_option("--ubatch-size", a.micro_batch, "Tokens computed at once (-ub)")
      ->check(count_from(1));
  command.add_option("-b,--batch-size", a.batch, "A second bound on those")->check(count_from(1));
  add_threads(command, a.threads);
  return file;
}

void add_type_options(CLI::App& command, QuantizeArguments& a) {
  command.option_defaults()->group("Types");
  command
      .add_option("--engine", a.engine,
                  "Whose mixes and fallbacks to follow; llama.cpp also keeps to its types. The "
                  "default is llama.cpp if it has every type that is named")
      ->transform(one_of({"llama.cpp", "ik"}));
  command.add_flag("--pure", a.pure, "Give TYPE to every matrix, in place of its mix");
  add_repeated(command, "--custom-q", a.rules,
               "REGEX=TYPE,...: the first that is found in a name holds");
  add_repeated(command, "--tensor-type", a.tensor_types, "REGEX=TYPE: the same, after those");
  add_repeated(command, "--tensor-type-file", a.rule_files, "A file of such rules, after those");
  command.add_option("--output-tensor-type", a.output_type, "The type of the output matrix");
  command.add_option("--token-embedding-type", a.embedding_type, "The type of the embeddings");
  for (size_t role = 0; role < kRoles; ++role) {
    const std::string flag(role_flag(static_cast<Role>(role)));
    if (!flag.empty()) command.add_option(flag, a.role_types[role], "The type of those matrices");
  }
  command.add_flag("--leave-output-tensor", a.leave_output, "Keep the output matrix as it is")
      ->excludes("--output-tensor-type");
  command.add_flag("--allow-requantize", a.allow_requantize,
                   "Accept tensors that are already quantized");
  command.add_option("--target-bpw", a.target_bits, "Choose the types for this many bits a weight")
      ->check(between(1, 1e3))
      ->default_str("");
  command
      .add_option("--target-size", a.target_bytes,
                  "Or for a file of this many bytes, such as 4.5GB or 7.8GiB")
      ->transform(size_in_bytes())
      ->check(between(1, 1e16))
      ->default_str("")
      ->excludes("--target-bpw");
}

void add_fitting_options(CLI::App& command, QuantizeArguments& a) {
  command.option_defaults()->group("Fitting");
  command.add_option("--effort", a.effort, "More takes longer and leaves less error")
      ->check(CLI::Range(0, kMaxEffort));
  command.add_option("--imatrix", a.imatrix, "An importance matrix, of either form")
      ->check(not_empty());
  add_repeated(command, "--include-weights", a.included,
               "Use only its entries with this in their names")
      ->needs("--imatrix");
  add_repeated(command, "--exclude-weights", a.excluded, "Or all but those")
      ->needs("--imatrix")
      ->excludes("--include-weights");
  command.add_flag("--hide-imatrix", a.hide_imatrix, "Say nothing of it in the file");
  command.add_option("--calibration", a.file, "Run this UTF-8 text, and round with error feedback")
      ->check(not_empty());
  a.context = a.chunks = 0;
  command.add_option("-c,--ctx-size", a.context, "Its tokens in a chunk")
      ->check(count_from(3))
      ->default_str("512")
      ->needs("--calibration");
  command.add_option("--chunks", a.chunks, "How many to take; 0 for 64,000 tokens, -1 for all")
      ->check(count_from(-1))
      ->needs("--calibration");
  add_reading(command, a);
  a.precision = "exact";
  add_device(command, a);
  command.get_option("--backend")
      ->description("Where to run the text of a calibration or a budget");
}

void add_split_options(CLI::App& command, QuantizeArguments& a) {
  command.option_defaults()->group("Splitting");
  command
      .add_option("--split-max-size", a.shard_bytes,
                  "Write shards of at most this size, such as 50G; 0 for no limit")
      ->transform(size_in_bytes())
      ->check(between(0, 1e16))
      ->default_str("");
  command.add_option("--split-max-tensors", a.shard_tensors, "Or of at most this many tensors")
      ->check(count_from(0))
      ->default_str("");
  command.add_flag("--keep-split", a.keep_split, "Or shards with the same tensors as those of IN")
      ->excludes("--split-max-size")
      ->excludes("--split-max-tensors");
}

void add_dry_run(CLI::App& command, QuantizeArguments& a) {
  command.add_flag("--dry-run", a.dry_run,
                   "Print each tensor's type and the size, and write nothing");
}

void add_quantize(CLI::App& app) {
  auto [command, a] = add_command(app, "quantize", "Quantize a model", quantize);
  command.add_option("IN", a.input, "A GGUF file or a Hugging Face folder")->required();
  command.add_option("OUT", a.output,
                     "The GGUF file to write; if left out, ggml-model-TYPE.gguf beside IN");
  std::string types;
  for (const Format& format : all_formats()) types += concat(format.name, ", ");
  a.type = "";
  command.add_option("TYPE", a.type, "Required: " + types + "a preset such as Q3_K_S, or COPY");
  command.add_option("THREADS,-t,--threads", a.threads, "CPU threads")->transform(thread_count());
  add_opening(command, a);
  add_dry_run(command, a);
  command.add_flag("--resume", a.resume, "Reuse the tensors that an interrupted run finished");
  a.resumable = true;
  add_type_options(command, a);
  add_fitting_options(command, a);
  add_split_options(command, a);
}

void add_imatrix(CLI::App& app) {
  auto [command, a] = add_command(app, "imatrix", "Collect or merge importance matrices", imatrix);
  command.add_option("-m,--model", a.model, "A GGUF file or a Hugging Face folder");
  command.add_option("-o,--output,--output-file", a.output, "The file to write");
  command.add_option("--output-format", a.form, "If left out, gguf for a name that ends in .gguf")
      ->transform(one_of({"dat", "gguf"}));
  add_repeated(command, "--in-file", a.earlier, "An imatrix to merge in");
  add_scoring(command, a);
  command.add_option("--chunk,--from-chunk", a.first_chunk, "How many chunks to skip")
      ->check(count_from(0));
  command.add_flag("--resume", a.resume, "Go on from the chunks that an interrupted run finished");
  command.add_flag("--process-output", a.process_output, "Cover the output matrix too");
  command.add_flag("--no-ppl,!--ppl", a.no_perplexity, "Print no perplexity");
  command.add_option("--output-frequency", a.save_every, "Chunks between saves (-ofreq)")
      ->check(count_from(0));
  command.add_option("--save-frequency", a.copy_every, "Chunks between copies, named OUT.at_N")
      ->check(count_from(0));
  command.add_flag("--parse-special", a.parse_special, "Read control tokens in the text as such");
  add_model_backend(command, a);
}

void add_compare(CLI::App& app) {
  auto [command, a] =
      add_command(app, "compare", "Measure quants against their base model", compare);
  command.add_option("BASE", a.model, "The unquantized model")->required();
  command.add_option("QUANT", a.quants, "The models to measure")
      ->required()
      ->take_all()
      ->default_str("");
  add_scoring(command, a)->required();
  command.add_option("-o,--output", a.output, "How to print the results")
      ->transform(one_of({"md", "csv", "json", "jsonl"}));
  command.add_option("--json", a.json_file, "Also write them to this file, as JSON")
      ->check(not_empty());
  command.add_option("--svg", a.svg_file, "Plot divergence against size in this file")
      ->check(not_empty());
  a.precision = "exact";
  add_device(command, a);
  add_ignore_checksums(command, a.ignore_checksums);
}

void add_convert(CLI::App& app) {
  auto [command, a] =
      add_command(app, "convert", "Write a Hugging Face folder as GGUF, without loss", convert);
  a.type = "auto";
  command.add_option("FOLDER", a.input, "A Hugging Face folder")->required();
  command.add_option(
      "OUT,--outfile", a.output,
      "The GGUF file to write, or a folder for ggml-model-TYPE.gguf; if left out, FOLDER");
  command.add_option("--outtype", a.type, "The type of the matrices; auto keeps each as it is")
      ->transform(one_of({"auto", "f32", "f16", "bf16", "q8_0"}));
  add_threads(command, a.threads);
  add_opening(command, a);
  add_dry_run(command, a);
  add_split_options(command, a);
}

void add_speed_model(CLI::App& app) {
  auto [command, a] = add_command(
      app, "speed-model", "Write the standard speed model, of random weights", write_speed_model);
  command.add_option("OUT", a.output, "The GGUF file to write")->required();
  command.add_option("TYPE", a.type, "As for quantize --pure, with a Q6_K output matrix")
      ->required()
      ->default_str("");
  command.add_flag("--experts", a.experts, "Two layers of Qwen3-30B-A3B, not four of Llama 3.1 8B");
  add_repeated(command, "--custom-q", a.rules, "Rules as for quantize, in place of that Q6_K");
  add_threads(command, a.threads);
}

void add_perplexity(CLI::App& app) {
  auto [command, a] =
      add_command(app, "perplexity", "Measure perplexity and KL divergence", perplexity);
  add_model(command, a.model);
  add_scoring(command, a);
  CLI::Option* base =
      command.add_option("--kl-divergence-base,--save-all-logits", a.base_file,
                         "Write the logits to this file, or with --kl-divergence read them");
  command.add_flag("--kl-divergence", a.divergence, "Compare with the base file, on its text")
      ->needs(base);
  add_model_backend(command, a);
}

void add_bench(CLI::App& app) {
  auto [command, a] = add_command(
      app, "bench", "Measure a model's speed; -m and the counts take comma lists", bench);
  add_list(command, "-m,--model", a.models, "GGUF files or Hugging Face folders")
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
  add_list(command, "--ubatch-size", a.micro_batches, "Tokens computed at once (-ub)")
      ->check(count_from(1));
  add_list(command, "-b,--batch-size", a.batches, "A second bound on those")->check(count_from(1));
  add_list(command, "-t,--threads", a.thread_counts, "CPU threads")->transform(thread_count());
  add_results(command, a.repetitions, a.output);
  add_device(command, a);
  add_list(command, "--n-gpu-layers", a.gpu_layer_counts, kGpuLayersHelp)->transform(layer_count());
  add_no_repack(command, a);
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
  command
      .add_option("--memory", a.mebibytes,
                  "MiB of copies to rotate through; set it well above the cache")
      ->check(count_from(1));
  add_results(command, a.repetitions, a.output);
  add_threads(command, a.threads);
  add_backend(command, a);
}

void add_generate(CLI::App& app) {
  auto [command, a] = add_command(app, "generate", "Continue a text", generate);
  add_text(command, a);
  command.add_option("-n,--n-predict", a.count, "The most tokens to add; -1 to fill the context")
      ->transform(any_of_as({"-2"}, -1) & count_from(-1));
  command.add_option("-c,--ctx-size", a.context, "The most tokens in all; 0 for the model's own")
      ->check(count_from(0));
  command.add_option("--ubatch-size", a.micro_batch, "Tokens computed at once (-ub)")
      ->check(count_from(1));
  command.add_option("--temp", a.sampler.temperature, "Temperature; 0 takes the likeliest token")
      ->check(between(0, 100));
  command.add_option("--top-k", a.sampler.top_k, "Tokens to sample among; 0 for all")
      ->transform(any_of_as({"-1"}, 0) & count_from(0));
  command.add_option("--top-p", a.sampler.top_p, "Of those, the likeliest that make up this share")
      ->check(between(0, 1));
  command
      .add_option("--min-p", a.sampler.min_p, "And only those this likely, beside the likeliest")
      ->check(between(0, 1));
  command.add_flag("--display-prompt,!--no-display-prompt", a.shows_prompt,
                   "Print the prompt first (the default)");
  command.add_option("-s,--seed", a.sampler.seed, "The seed for sampling; -1 for a random one")
      ->transform(any_of_as({"-1"}, std::random_device{}()));
  add_threads(command, a.threads);
  add_model_backend(command, a);
}

void add_tokenize(CLI::App& app) {
  auto [command, a] =
      add_command(app, "tokenize", "Print a text's token ids, one to a line", tokenize);
  add_text(command, a);
  command.add_flag("--ids", a.as_list, "Print them as one list: [1, 2, 3]");
  command.add_flag("--show-count", a.shows_count, "Print their number after them");
  command.add_flag("--no-bos", a.no_bos, "Add no BOS, even if the model wants one");
  command.add_flag("--no-parse-special", a.no_parse_special, "Read control tokens as plain text");
}

void add_file_commands(CLI::App& app) {
  const auto add = [&](const char* name, const char* summary, void (*run)(const FileArguments&)) {
    const auto added = add_command(app, name, summary, run);
    added.first.add_option("MODEL", added.second.model, "A GGUF file or a Hugging Face folder")
        ->required();
    return added;
  };
  auto [inspecting, inspected] = add("inspect", "List keys and tensors", inspect);
  inspecting.add_flag("--json", inspected.json, "Print JSON, with every value whole");
  add("verify", "Check structure, finite weights and checksums", verify);
  auto [dumping, dumped] = add("dump", "Write one tensor as raw fp32 rows", dump);
  dumping.add_option("TENSOR", dumped.tensor, "Its GGUF name")->required();
  dumping.add_option("OUT", dumped.output, "The file to write")->required();
  add_ignore_checksums(dumping, dumped.ignore_checksums);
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
  for (const auto add :
       {add_quantize, add_convert, add_imatrix, add_perplexity, add_compare, add_bench,
        add_bench_matmul, add_speed_model, add_generate, add_tokenize, add_file_commands}) {
    add(app);
  }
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
