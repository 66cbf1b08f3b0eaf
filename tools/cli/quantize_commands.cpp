// The commands that write a GGUF file.
#include "base/letters.h"
#include "models/checkpoint/fused_gates.h"
#include "models/random_model.h"
#include "models/text/text.h"
#include "pipeline/quantize/partial_file.h"
#include "pipeline/quantize/prior.h"
#include "pipeline/quantize/splitting.h"
#include "pipeline/quantize/target.h"
#include "pipeline/quantize/write.h"
#include "tools/cli/common.h"
#include "tools/cli/process.h"
#include "tools/cli/quantize_inputs.h"
#include "tools/cli/quantize_report.h"

namespace tileq::cli {
namespace {

namespace fs = std::filesystem;

// Halves that were imported with different types or column orders can agree once they are
// converted.
bool agree_once_decoded(const Recipe& recipe, const ModelData& source, const Tensor& gate,
                        const Tensor& up) {
  const TypeChoice choice = choose_type(recipe, source, up);
  const bool must_fuse = recipe.engine == Engine::kLlamaCpp;  // Then both take the type of `up`.
  const bool is_copied =
      choice.rule != nullptr && choice.rule->format() == nullptr && choice.format == up.format;
  return (gate.format->is_coded() || up.format->is_coded()) && !is_copied &&
         !choice.format->is_grouped() &&
         (choose_type(recipe, source, gate).format == choice.format || must_fuse);
}

ModelData with_gates_fused(ModelData source, const Recipe& recipe) {
  if (source.metadata.text("general.architecture", "") != "phi3") return source;
  ModelData decoded;
  decoded.metadata = source.metadata;
  decoded.files = source.files;
  for (const Tensor& tensor : source.tensors()) {
    const std::string layer = tensor.name.substr(0, tensor.name.find(".ffn_"));
    const Tensor* gate = source.find(layer + ".ffn_gate.weight");
    const Tensor* up = source.find(layer + ".ffn_up.weight");
    const bool is_half = gate != nullptr && up != nullptr && (&tensor == gate || &tensor == up);
    decoded.add(is_half && agree_once_decoded(recipe, source, *gate, *up) ? as_floats(tensor)
                                                                          : tensor);
  }
  return recipe.preset.format == nullptr ? std::move(source) : fuse_gates(decoded);
}

class QuantizeJob {
 public:
  explicit QuantizeJob(const QuantizeArguments& arguments)
      : arguments_(arguments),
        recipe_(parse_recipe(arguments)),
        overrides_(parse_overrides(arguments)) {}

  void run(ModelData source) {
    const Stopwatch watch;
    const Splitting splitting(source, arguments_.keep_split,
                              static_cast<int64_t>(arguments_.shard_bytes),
                              arguments_.shard_tensors);
    prepare(std::move(source));
    plan();
    Target target{arguments_.target_bits, static_cast<int64_t>(arguments_.target_bytes)};
    target.shards = splitting.most_shards(source_, target.file_bytes);
    // A budget may change the number of shards, but most of what stops a file is the same for all.
    if (!arguments_.dry_run) {
      const fs::path first = paths(splitting.shards(quantization_->result()))[0];
      Inputs(source_.files).refuse(first);
      OutputFile(first, arguments_.output, 0).discard();
    }
    if (target.bits_per_weight > 0 || target.file_bytes > 0) meet(target);
    const Shards shards = splitting.shards(quantization_->result());
    log_plan(*quantization_, recipe_, source_);
    if (imatrix_) log_coverage(*quantization_);
    warn_of_large(shards);
    if (shards.empty() && names_a_shard(arguments_.output))
      log("warning: {} is named as a shard, but will hold the whole model; --keep-split writes "
          "shards",
          arguments_.output);
    const std::string engines = engines_line(*quantization_, source_);
    if (arguments_.dry_run) return print(plan_table(*quantization_, shards) + engines);
    write(shards);
    print(concat(closing_table(*quantization_), '\n', engines));
    log("wrote {} in {:.1f} s", first_and_more(paths(shards)), watch.seconds());
  }

 private:
  std::vector<std::string> paths(const Shards& shards) const {
    const auto files = shard_paths(arguments_.output, shards);
    return {files.begin(), files.end()};
  }

  void warn_of_large(const Shards& shards) const {
    if (arguments_.shard_bytes == 0) return;
    const GgufWriter layout(quantization_->result(), shards);
    const auto largest = std::ranges::max(layout.files(), {}, &GgufWriter::File::bytes);
    if (static_cast<double>(largest.bytes) <= arguments_.shard_bytes) return;
    log("warning: a shard has {} bytes, above --split-max-size, since {} cannot be split",
        largest.bytes, largest.count == 0 ? "the keys" : source_.tensors()[largest.first].name);
  }

  void prepare(ModelData source) {
    for (const Override& each : overrides_) each.apply(source.metadata);
    if (arguments_.engine.empty()) recipe_.engine = default_engine(recipe_, source);
    source_ = with_gates_fused(std::move(source), recipe_);
    for (const std::string& path : arguments_.rule_files) source_.files.emplace_back(path);
    if (!arguments_.imatrix.empty()) {
      imatrix_ = load_imatrix(arguments_, source_);
      source_.files.emplace_back(arguments_.imatrix);
      if (!arguments_.file.empty()) {
        log("warning: --calibration takes the place of the imatrix");
        imatrix_.reset();
      }
    }
    if (!arguments_.file.empty()) {
      calibration_.emplace(
          Calibration{load_calibration_text(arguments_, source_), backend(), arguments_.threads});
      source_.files.emplace_back(arguments_.file);
    }
  }

  const Backend& backend() {
    if (!backend_) backend_ = open_backend(arguments_, source_);
    return *backend_;
  }

  void plan() {
    quantization_ = std::make_unique<Quantization>(source_, recipe_,
                                                   EncodeOptions{.effort = arguments_.effort});
    if (arguments_.hide_imatrix || recipe_.guided) {
      for (const char* key : {"file", "dataset", "entries_count", "chunks_count"})
        quantization_->metadata().erase(concat("quantize.imatrix.", key));
    }
    if (imatrix_) apply_imatrix(*imatrix_, arguments_, *quantization_);
    if (!calibration_) guess_output_importance(source_, *quantization_);
    for (const Override& each : overrides_) each.apply(quantization_->metadata());
  }

  void meet(const Target& target) {
    for (const Conversion& each : quantization_->conversions()) {
      if (each.type.is_open) check_requantizing(recipe_, each.source);
    }
    TargetSearch search(*quantization_, *base_type(recipe_), target);
    const Backend& device = backend();
    log("measuring each tensor's sensitivity, on {}",
        calibration_ ? arguments_.file : "a text that the model writes");
    {
      std::optional<ProgressBar> bar;
      recipe_.budgeted = search.choose(source_, device, calibration_ ? &*calibration_ : nullptr,
                                       arguments_.threads, [&](int64_t done, int64_t stages) {
                                         if (!bar) bar.emplace(stages);
                                         bar->show(done);
                                       });
    }
    if (!search.landed())
      log("warning: no choice of types for these few tensors comes within 1% of the target");
    print(fmt::format("--custom-q '{}'\n\n", rules_text(recipe_.budgeted)));
    plan();
  }

  bool can_resume() const { return arguments_.resumable && has_earlier_work(arguments_.output); }
  std::string partial_name() const { return partial_path(arguments_.output); }
  std::string resume_advice() const { return "--resume goes on from " + partial_name(); }

  void write(const Shards& shards) {
    if (!arguments_.resume && can_resume())
      log("warning: starting afresh; --resume would have reused {}", partial_name());
    const std::string_view isa = isa_name(quantization_->options().isa);
    log("writing {} tensors with {} threads and {} kernels", source_.tensors().size(),
        arguments_.threads, isa);
    if (calibration_)
      log("calibrating on {} chunks of {} tokens", calibration_->text.count(),
          calibration_->text.context);
    const OnStop on_stop([&] { return can_resume() ? resume_advice() : ""; });
    int64_t done = 0;
    Coverage coverage;
    try {
      ProgressBar bar(source_.weights());
      // Only running the model depends on how it is computed.
      write_quantized(
          source_, *quantization_, arguments_.output,
          {.threads = arguments_.threads,
           .calibration = calibration_ ? &*calibration_ : nullptr,
           .resumable = arguments_.resumable,
           .resume = arguments_.resume,
           .circumstances = calibration_ ? concat(TILEQ_VERSION, ' ', arguments_.backend, ' ',
                                                  arguments_.precision, ' ', isa)
                                         : TILEQ_VERSION,
           .shards = shards,
           .progress = [&](int64_t weights) { bar.show(done += weights); },
           .on_reused =
               [&](int64_t tensors) {
                 log("reused {} of {} tensors", tensors, source_.tensors().size());
               },
           .on_calibrated = [&](const Coverage& seen) { coverage = seen; }});
    } catch (const std::exception&) {
      if (done > 0 && can_resume()) log_line(resume_advice());
      throw;
    }
    log_experts(coverage);
  }

  const QuantizeArguments& arguments_;
  Recipe recipe_;
  std::vector<Override> overrides_;
  ModelData source_;
  std::optional<Imatrix> imatrix_;
  std::unique_ptr<Backend> backend_;
  std::optional<Calibration> calibration_;
  std::unique_ptr<Quantization> quantization_;
};

// llama-quantize lets OUT be left out, and then TYPE and THREADS come a place early.
QuantizeArguments with_output_named(QuantizeArguments arguments) {
  const auto is_number = [](const std::string& word) {
    return word.find_first_not_of("0123456789") == std::string::npos;
  };
  const bool starts_with_type = find_preset(arguments.output).has_value();
  if (arguments.type.empty() && !starts_with_type) throw UsageError("TYPE is required");
  if (!starts_with_type || !is_number(arguments.type)) return arguments;
  if (!arguments.type.empty()) {
    arguments.threads = arguments.type.size() > 4 ? 0 : std::stoi(arguments.type);
    if (arguments.threads < 1 || arguments.threads > kMaxThreads)
      throw UsageError(concat("THREADS must be from 1 to ", kMaxThreads));
  }
  arguments.type = arguments.output;
  const std::string_view name = preset_named(arguments.type).name;
  const fs::path folder = fs::is_directory(arguments.input)
                              ? fs::path(arguments.input)
                              : fs::path(arguments.input).parent_path();
  arguments.output = folder / concat("ggml-model-", name.empty() ? "COPY" : name, ".gguf");
  return arguments;
}

ModelData open_source(const QuantizeArguments& arguments) {
  ModelData source = open_and_warn(arguments.input, Need::kWholeFile);
  // Damage would otherwise come out with fresh checksums.
  if (!arguments.dry_run) refuse_damage(source, arguments.input, arguments);
  return source;
}

// llama.cpp's converter takes a folder, or a name with a place for the type.
std::string converted_name(const QuantizeArguments& arguments, const ModelData& source) {
  const Tensor* embeddings = source.find("token_embd.weight");
  const std::string type =
      to_lower(arguments.type == "auto" && embeddings != nullptr ? embeddings->format->name
                                                                 : arguments.type);
  const fs::path name = arguments.output.empty() ? arguments.input : arguments.output;
  if (fs::is_directory(name)) return name / concat("ggml-model-", type, ".gguf");
  return replace_all(replace_all(name.string(), "{ftype}", type), "{outtype}", type);
}

}  // namespace

void quantize(const QuantizeArguments& arguments) {
  const QuantizeArguments settings = with_output_named(arguments);
  QuantizeJob job(settings);  // Bad usage is refused before the source is read.
  job.run(open_source(settings));
}

void convert(const QuantizeArguments& arguments) {
  ModelData source = open_source(arguments);
  QuantizeArguments settings = arguments;
  settings.output = converted_name(arguments, source);
  settings.pure = true;
  if (settings.type == "auto") settings.type = "COPY";
  QuantizeJob(settings).run(std::move(source));
}

void write_speed_model(const QuantizeArguments& arguments) {
  QuantizeArguments settings = arguments;
  settings.pure = true;
  const Format* format = parse_recipe(arguments).preset.format;
  if (format != nullptr && format->is_coded() && arguments.rules.empty())
    settings.output_type = "Q6_K";
  QuantizeJob(settings).run(arguments.experts ? expert_speed_model() : standard_speed_model());
}

}  // namespace tileq::cli
