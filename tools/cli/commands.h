// The commands, each with its arguments. They print results to stdout and throw to refuse.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "base/parallel.h"
#include "tools/evaluate/sampler.h"

namespace tileq::cli {

// Bad arguments, as opposed to bad files.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct BackendArguments {
  std::string backend = "cpu";
  std::string precision = "fast";
  int threads = default_threads();
  int gpu_layers = -1;  // All.
  bool no_repack = false;
};

struct QuantizeArguments {
  std::string input;
  std::string output;
  std::string type = "COPY";
  std::string output_type;
  std::string embedding_type;
  bool pure = false;
  bool allow_requantize = false;
  int effort = 1;
  int threads = default_threads();
};
void quantize(const QuantizeArguments& arguments);
void convert(const QuantizeArguments& arguments);
void write_speed_model(const QuantizeArguments& arguments);

struct TextFileArguments {
  std::string file;
  bool strip_cr = false;
};

struct PerplexityArguments : TextFileArguments, BackendArguments {
  std::string model;
  std::string base_file;
  bool divergence = false;
  bool escapes = true;
  int64_t context = 512;
  int64_t chunks = -1;
  int64_t batch = 2048;
  int64_t micro_batch = 512;
};
void perplexity(const PerplexityArguments& arguments);

struct BenchArguments : BackendArguments {
  std::vector<std::string> models;
  std::vector<int64_t> prompts = {512};
  std::vector<int64_t> generations = {128};
  std::vector<int64_t> both;  // Prompt and generated tokens, in turn.
  std::vector<int64_t> depths = {0};
  std::vector<int64_t> micro_batches = {512};
  std::vector<int> thread_counts = {default_threads()};
  int64_t batch = 2048;
  int repetitions = 5;
  std::string output = "md";
};
void bench(const BenchArguments& arguments);

struct BenchMatmulArguments : BackendArguments {
  std::vector<std::string> types = {"IQ4_K", "IQ5_K", "IQ6_K", "IQ4_KS", "Q4_0", "Q3_K"};
  std::vector<std::string> shapes = {"4096x4096"};
  std::vector<int64_t> tokens = {1, 4, 16, 64, 512};
  std::string method = "auto";
  bool act_order = false;
  int64_t mebibytes = 256;
  int repetitions = 5;
  std::string output = "md";
};
void bench_matmul(const BenchMatmulArguments& arguments);

struct TextArguments : TextFileArguments {
  std::string model;
  std::string prompt;
  bool escapes = true;
};

struct GenerateArguments : TextArguments, BackendArguments {
  int64_t count = 64;
  int64_t context = 0;
  int64_t micro_batch = 512;
  SamplerOptions sampler;
};
void generate(const GenerateArguments& arguments);

struct TokenizeArguments : TextArguments {
  bool as_list = false;
  bool no_bos = false;
  bool no_parse_special = false;
};
void tokenize(const TokenizeArguments& arguments);

struct FileArguments {
  std::string model;
  std::string tensor;
  std::string output;
  bool json = false;
};
void inspect(const FileArguments& arguments);
void verify(const FileArguments& arguments);
void dump(const FileArguments& arguments);

}  // namespace tileq::cli
