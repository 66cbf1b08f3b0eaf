#include "pipeline/jobs/quantize.h"

namespace tileq {
namespace {

void list_types(OptionList& list, QuantizeOptions& o) {
  list.heading = "Types";
  list.add("--engine", &o.engine,
           "Whose mixes and fallbacks to follow; llama.cpp also keeps to its types. The default is "
           "llama.cpp if it has every type that is named")
      .one_of({"llama.cpp", "ik"});
  list.add("--pure", &o.pure, "Give TYPE to every matrix, in place of its mix");
  list.add("--custom-q", &o.rules, "REGEX=TYPE,...: the first that is found in a name holds");
  list.add("--tensor-type", &o.tensor_types, "REGEX=TYPE: the same, after those");
  list.add("--tensor-type-file", &o.rule_files,
           "A file of such rules or a model card's script, after those")
      .file();
  list.add("--output-tensor-type", &o.output_type, "The type of the output matrix");
  list.add("--token-embedding-type", &o.embedding_type, "The type of the embeddings");
  for (size_t role = 0; role < kRoles; ++role) {
    const std::string flag(role_flag(static_cast<Role>(role)));
    if (!flag.empty()) list.add(flag, &o.role_types[role], "The type of those matrices");
  }
  list.add("--leave-output-tensor", &o.leave_output, "Keep the output matrix as it is")
      .excludes("--output-tensor-type");
  list.add("--allow-requantize", &o.allow_requantize, "Accept tensors that are already quantized");
  list.add("--pad-feed-forward", &o.pad_feed_forward,
           "Add neurons of zeros up to a multiple of 256, so that ffn_down needs no fallback");
}

void list_target(OptionList& list, QuantizeOptions& o) {
  list.add("--target-bpw", &o.target_bits, "Choose the types for this many bits a weight")
      .between(1, 1e3)
      .shows("");
  list.add("--target-size", &o.target_bytes,
           "Or for a file of this many bytes, such as 4.5GB or 7.8GiB")
      .size()
      .between(1, 1e16)
      .shows("")
      .excludes("--target-bpw");
}

void list_repacking(OptionList& list, QuantizeOptions& o) {
  list.add("--repack", &o.repack,
           "Only interleave rows, as in IQ4_K_R4, or make them plain again; TYPE may be left out")
      .excludes("--engine");
  list.add("--repack-pattern", &o.repack_patterns,
           "REGEX,...: only tensors with one in their names")
      .needs("--repack");
}

void list_fitting(OptionList& list, QuantizeOptions& o) {
  list.heading = "Fitting";
  list.add("--effort", &o.effort, "More takes longer and leaves less error").between(0, kMaxEffort);
  list.add("--imatrix", &o.imatrix, "An importance matrix, of either form").file();
  list.add("--include-weights", &o.included, "Use only its entries with this in their names")
      .needs("--imatrix");
  list.add("--exclude-weights", &o.excluded, "Or all but those")
      .needs("--imatrix")
      .excludes("--include-weights");
  list.add("--hide-imatrix", &o.hide_imatrix, "Say nothing of it in the file");
  list.add("--calibration", &o.calibration.file,
           "Run this UTF-8 text or these conversations, and round with error feedback")
      .file();
  list.add("-c,--ctx-size", &o.context, "Its tokens in a chunk")
      .at_least(3)
      .shows("512")
      .needs("--calibration");
  list.add("--chunks", &o.chunks, "How many to take; 0 for 64,000 tokens, -1 for all")
      .at_least(-1)
      .needs("--calibration");
  list_reading(list, o.calibration);
  list_conversations(list, o.calibration);
  const size_t backend = list.options.size();
  list_device(list, o.run);
  list.options[backend].help = "Where to run the text of a calibration or a budget";
  list.options.back().help = "Run a calibration's text through integer kernels, or in floats";
  list.add("--sensitivities", &o.sensitivities,
           "Keep what a budget measures in this file or folder, or take it from there")
      .file();
  list.add("--donor", &o.donors, "Take over the tensors of this file that would come out the same")
      .file();
}

void list_splitting(OptionList& list, SplitOptions& o) {
  list.heading = "Splitting";
  list.add("--split-max-size", &o.shard_bytes,
           "Write shards of at most this size, such as 50G; 0 for no limit")
      .size()
      .between(0, 1e16)
      .shows("");
  list.add("--split-max-tensors", &o.shard_tensors, "Or of at most this many tensors")
      .at_least(0)
      .shows("");
  list.add("--keep-split", &o.keep_split, "Or shards with the same tensors as those of IN")
      .excludes("--split-max-size")
      .excludes("--split-max-tensors");
}

void list_dry_run(OptionList& list, bool& dry_run) {
  list.add("--dry-run", &dry_run,
           "Print each tensor's type, the size and an estimate, and write nothing");
}

}  // namespace

void list_options(OptionList& list, QuantizeOptions& options) {
  list.add("IN", &options.input, kModelHelp).required();
  list.add("OUT", &options.output,
           "The GGUF file to write; if left out, ggml-model-TYPE.gguf beside IN");
  std::string types;
  for (const Format& format : all_formats()) types += concat(format.name, ", ");
  list.add("TYPE", &options.type,
           "Required: " + types +
               "an interleaved type such as IQ4_K_R4, a preset such as Q3_K_S, or COPY");
  list.add("THREADS,-t,--threads", &options.run.threads, "CPU threads")
      .reads("0", usual_threads())
      .reads("-1", usual_threads())
      .between(1, kMaxThreads);
  list_opening(list, options.run);
  list_dry_run(list, options.dry_run);
  list.add("--resume", &options.resume, "Go on from where an interrupted run stopped");
  list_resources(list, options.run);
  list_types(list, options);
  list_target(list, options);
  list_repacking(list, options);
  list_fitting(list, options);
  list_splitting(list, options.split);
}

void list_shared_options(OptionList& list, QuantizeOptions& options) {
  list_types(list, options);
  list_fitting(list, options);
  list_splitting(list, options.split);
}

void list_options(OptionList& list, ConvertOptions& options) {
  list.add("FOLDER", &options.input, "A Hugging Face folder, or OWNER/NAME on the hub").required();
  list.add("OUT,--outfile", &options.output,
           "The GGUF file to write, or a folder for ggml-model-TYPE.gguf; if left out, FOLDER");
  list.add("--outtype", &options.type, "The type of the matrices; auto keeps each as it is")
      .one_of({"auto", "f32", "f16", "bf16", "q8_0"});
  list_threads(list, options.run);
  list_opening(list, options.run);
  list_dry_run(list, options.dry_run);
  list_splitting(list, options.split);
}

void list_options(OptionList& list, SpeedModelOptions& options) {
  list.add("OUT", &options.output, "The GGUF file to write").required();
  list.add("TYPE", &options.type, "As for quantize --pure, with a Q6_K output matrix").required();
  list.add("--architecture", &options.architecture,
           "Layers of a real model of this architecture, such as deepseek2 or qwen35");
  list.add("--experts", &options.experts, "Two layers of Qwen3-30B-A3B, not four of Llama 3.1 8B");
  list.add("--custom-q", &options.rules, "Rules as for quantize, in place of that Q6_K");
  list_threads(list, options.run);
}

}  // namespace tileq
