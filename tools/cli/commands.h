// The commands. Each calls a job of the pipeline and prints its result, or throws to refuse.
// `Arguments` add to a job's options those that only concern printing.
#pragma once

#include <string>
#include <vector>

#include "pipeline/chat/dialogue.h"
#include "pipeline/jobs/compare.h"
#include "pipeline/jobs/files.h"
#include "pipeline/jobs/generate.h"
#include "pipeline/jobs/imatrix.h"
#include "pipeline/jobs/ladder.h"
#include "pipeline/jobs/quantize.h"
#include "pipeline/jobs/scoring.h"

namespace tileq::cli {

void quantize(const QuantizeOptions& options);
void convert(const ConvertOptions& options);
void speed_model(const SpeedModelOptions& options);
void ladder(const LadderOptions& arguments);

void perplexity(const PerplexityOptions& options);
void imatrix(const ImatrixOptions& options);

struct CompareArguments : CompareOptions {
  std::string output = "md";
  std::string json_file;
  std::string svg_file;
};
void compare(const CompareArguments& arguments);

struct BenchArguments : RunOptions {
  std::vector<std::string> models;
  std::vector<int64_t> prompts = {512};
  std::vector<int64_t> generations = {128};
  std::vector<int64_t> both;   // Prompt and generated tokens, in turn.
  std::vector<int64_t> after;  // Likewise, where the prompt is not timed.
  std::vector<int64_t> depths = {0};
  std::vector<int64_t> micro_batches = {512};
  std::vector<int> thread_counts = {usual_threads()};
  std::vector<int64_t> batches = {2048};
  std::vector<int> gpu_layer_counts = {-1};
  std::vector<int> cpu_expert_layer_counts = {0};
  std::vector<std::string> tensor_splits = {"0"};
  std::vector<int64_t> sequence_counts = {1};
  std::vector<std::string> key_types = {"f16"};
  std::vector<std::string> value_types = {"f16"};
  int repetitions = 5;
  std::string output = "md";
};
void bench(const BenchArguments& arguments);

struct BenchMatmulArguments : RunOptions {
  std::vector<std::string> types = {"IQ4_K", "IQ5_K", "IQ6_K", "IQ4_KS", "Q4_0", "Q3_K"};
  std::vector<std::string> shapes = {"4096x4096"};
  std::vector<int64_t> tokens = {1, 4, 16, 64, 512};
  std::string method = "auto";
  bool act_order = false;
  int64_t outliers = 0;
  float outlier_size = 1000;
  int64_t experts = 0;
  int64_t experts_used = 8;
  int64_t mebibytes = 256;
  int repetitions = 5;
  std::string output = "md";
};
void bench_matmul(const BenchMatmulArguments& arguments);

struct BenchAttentionArguments : RunOptions {
  int64_t heads = 32;
  int64_t key_heads = 8;
  int64_t head_size = 128;
  int64_t depth = 8192;
  std::vector<int64_t> tokens = {1, 512};
  int64_t mebibytes = 256;
  int repetitions = 5;
  std::string output = "md";
};
void bench_attention(const BenchAttentionArguments& arguments);

void generate(const GenerateOptions& options);

struct ChatArguments : DialogueOptions {
  bool is_single_turn = false;
  bool is_multiline = false;
};
void chat(const ChatArguments& arguments);

struct TokenizeArguments : TokenizeOptions {
  bool as_list = false;
  bool shows_count = false;
};
void tokenize(const TokenizeArguments& arguments);

struct InspectArguments : FileOptions {
  bool json = false;
};
void inspect(const InspectArguments& arguments);
void verify(const FileOptions& options);
void dump(const DumpOptions& options);

}  // namespace tileq::cli
