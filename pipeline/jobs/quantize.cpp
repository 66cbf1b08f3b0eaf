#include "pipeline/jobs/quantize.h"

#include "base/letters.h"
#include "models/random_model.h"
#include "models/text/text.h"
#include "pipeline/hub.h"
#include "pipeline/jobs/quantize_inputs.h"
#include "pipeline/jobs/quantize_job.h"
#include "pipeline/quantize/lossless.h"

namespace tileq {
namespace {

namespace fs = std::filesystem;

QuantizeResult write_one(QuantizeJob& job, ModelData source) {
  job.open(std::move(source));
  return job.run()[0];
}

// llama.cpp's converter takes a folder, or a name with a place for the type.
std::string converted_name(const ConvertOptions& options, const ModelData& source) {
  const Tensor* embeddings = source.find("token_embd.weight");
  const std::string type = to_lower(
      options.type == "auto" && embeddings != nullptr ? embeddings->format->name : options.type);
  if (const auto hub = hub_name(options.input);
      hub && (options.output.empty() || fs::is_directory(options.output))) {
    return fs::path(options.output) / concat(hub->title(), '-', type, ".gguf");
  }
  const fs::path name = options.output.empty() ? options.input : options.output;
  if (fs::is_directory(name)) return name / concat("ggml-model-", type, ".gguf");
  return replace_all(replace_all(name.string(), "{ftype}", type), "{outtype}", type);
}

// Noise with its matrices already in the types that the recipe gives them.
ModelData in_chosen_types(const ModelData& noise, Recipe recipe, int threads) {
  recipe.engine = default_engine(recipe, noise);
  ModelData model;
  model.metadata = noise.metadata;
  for (const Tensor& tensor : noise.tensors()) {
    const Format& format = *choose_type(recipe, noise, tensor).format;
    model.add(format.is_coded() ? encoded_by_sampling(tensor, format, threads) : tensor);
  }
  return model;
}

}  // namespace

std::string default_output(const std::string& input, const std::string& type) {
  const std::string_view name = as_usage([&] { return preset_named(type); }).name;
  const std::string ending = concat('-', name.empty() ? "COPY" : name, ".gguf");
  if (const auto hub = hub_name(input)) return hub->title() + ending;
  const fs::path folder = fs::is_directory(input) ? fs::path(input) : fs::path(input).parent_path();
  return folder / ("ggml-model" + ending);
}

QuantizeResult quantize_model(const QuantizeOptions& options, Monitor& monitor) {
  check_options(options);
  if (options.type.empty() && !options.repack) throw UsageError("TYPE is required");
  QuantizeJob job({options}, Leftovers::kResumable, monitor);
  return write_one(job, open_and_warn(options.input, Need::kWholeFile, monitor));
}

QuantizeResult convert_model(const ConvertOptions& options, Monitor& monitor) {
  check_options(options);
  QuantizeOptions settings{.input = options.input,
                           .type = options.type == "auto" ? "COPY" : options.type,
                           .run = options.run,
                           .dry_run = options.dry_run,
                           .pure = true,
                           .split = options.split};
  ModelData source = open_and_warn(options.input, Need::kWholeFile, monitor);
  if (!options.dry_run) refuse_damage(source, options.input, options.run);
  if (options.type == "auto")
    source = repacked_for_engines(std::move(source), options.run.threads, monitor);
  settings.output = converted_name(options, source);
  QuantizeJob job({settings}, Leftovers::kNone, monitor);
  return write_one(job, std::move(source));
}

QuantizeResult write_speed_model(const SpeedModelOptions& options, Monitor& monitor) {
  check_options(options);
  QuantizeOptions settings{.output = options.output,
                           .type = options.type,
                           .run = options.run,
                           .pure = true,
                           .rules = options.rules};
  const Format* format = parse_recipe(settings, monitor).preset.format;
  if (format != nullptr && format->is_coded() && options.rules.empty())
    settings.output_type = "Q6_K";
  if (options.experts && !options.architecture.empty())
    throw UsageError("--experts and --architecture both choose the model; give one of them");
  const std::string& usual = usual_speed_architecture(options.experts).name;
  const ModelData noise =
      speed_model_of(options.architecture.empty() ? usual : options.architecture);
  QuantizeJob job({settings}, Leftovers::kNone, monitor);
  return write_one(job,
                   in_chosen_types(noise, parse_recipe(settings, monitor), options.run.threads));
}

}  // namespace tileq
