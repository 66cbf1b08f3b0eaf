#include <random>

#include "models/checkpoint/json_file.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("cuda-commands");

// Rounding moves each token's loss by about 0.03, so it takes hundreds of different ones to average
// that well below the limit. Folded kernels round more, and get more.
TEST_CASE("perplexity is within 0.5% of the CPU's, for prompts and token by token") {
  const Workspace work;
  std::mt19937 engine(1);
  std::string letters(2100, 0);
  for (char& letter : letters) letter = static_cast<char>('0' + engine() % 43);
  write_file(work.text, letters);
  output_of({"quantize", work.model, work.out, "IQ4_K"});
  for (const auto& run : {std::pair("512", "32"), {"1", "8"}}) {
    const auto perplexity = [&](const char* backend) {
      return number_after(
          output_of({"perplexity", "-m", work.out, "-f", work.text, "-c", "64", "-ub", run.first,
                     "--chunks", run.second, "--backend", backend}),
          "PPL = ");
    };
    CHECK(std::fabs(perplexity("cuda-emulated") / perplexity("cpu") - 1) < 0.005);
  }
}

TEST_CASE("-ngl puts the last layers on the device, and the log counts their launches") {
  const Workspace work;
  const std::vector<std::string> generate = {"generate", "-m", work.model, "-p", "Once", "-n", "4"};
  for (const auto& [layers, attentions] : {std::pair("0", ""),
                                           {"1", "attend 4"},
                                           {"2", "attend 8"},
                                           {"99", "attend 8"},
                                           {"-1", "attend 8"}}) {
    auto arguments = generate;
    arguments.insert(arguments.end(), {"--backend", "cuda-emulated", "-ngl", layers});
    const Outcome outcome = run_tileq(arguments);
    CHECK(outcome.out == output_of(generate));
    check_contains(outcome.log, attentions);
    CHECK((outcome.log.find("of which 3 replayed") == std::string::npos) == (*attentions == 0));
  }
}

TEST_CASE("-ts, -ot and --cpu-moe spread a mixture over GPUs and the CPU") {
  const std::vector<std::string> generate = {
      "generate", "-m", data_path("families/glm4-moe"), "-p", "The", "-n", "3"};
  for (const auto& [options, logged] :
       {std::pair<std::vector<std::string>, std::string>{{"-ts", "1,0,1"}, "; then "},
        {{"-ts", "1,1", "-ngl", "2", "-cmoe"}, "from layer 2"},
        {{"-ot", "token_embd|exps=CPU"}, "stay on the CPU"},
        {{"--n-cpu-moe", "2", "--no-op-offload"}, "may stream 0"}}) {
    auto arguments = generate;
    arguments.insert(arguments.end(), options.begin(), options.end());
    check_contains(run_tileq(arguments).log, "no effect without --backend cuda");
    arguments.insert(arguments.end(), {"--backend", "cuda-emulated"});
    const Outcome outcome = run_tileq(arguments);
    CHECK(outcome.out == output_of(generate));
    check_contains(outcome.log, logged);
  }
  const Json runs = Json::parse(output_of(
      {"bench", "-m", generate[2], "-p", "0", "-n", "1", "-r", "1", "-o", "json", "--backend",
       "cuda-emulated", "-ts", "1/1,1", "-ot", "blk.[0-1].attn_q=CPU", "--no-op-offload", "1"}));
  REQUIRE(runs.size() == 2);
  CHECK(runs[0]["tensor_split"] == "1/1");
}

TEST_CASE(
    "a value after one of those flags is read as the peers read it, and others are left alone") {
  const std::string model = data_path("families/glm4-moe");
  for (const auto& [word, is_on] : {std::pair{"1", true}, {"0", false}, {"off,on", true}}) {
    const Json runs = Json::parse(output_of(
        {"bench", "-m", model, "-p", "0", "-n", "1", "-r", "1", "-o", "json", "-cmoe", word}));
    CHECK((runs[0]["n_cpu_moe"] > 0) == is_on);
  }
  CHECK(run_tileq({"chat", "-m", "missing.gguf", "--reasoning", "off"}).status == 1);
}

void check_commands_on_gpu(const std::string& checkpoint) {
  const Folder work;
  const std::string text = work / "text";
  const std::string quant = work / "quant";
  const std::string imatrix = work / "imatrix";
  write_file(text, read_file(data_path("../../scripts/sample.txt")).substr(0, 300));
  const auto on_gpu = [](std::vector<std::string> words) {
    words.insert(words.end(), {"--backend", "cuda-emulated"});
    return output_of(words);
  };
  on_gpu({"imatrix", "-m", checkpoint, "-f", text, "-c", "16", "--chunks", "1", "-o", imatrix});
  const Outcome guided =
      run_tileq({"quantize", "--pure", "--imatrix", imatrix, checkpoint, quant, "Q8_0"});
  REQUIRE_MESSAGE(guided.status == 0, guided.log);
  CHECK_MESSAGE(guided.log.find("has no entry") == std::string::npos, guided.log);
  const Json records = Json::parse(on_gpu(
      {"compare", "-f", text, "-c", "16", "--chunks", "1", "-o", "json", checkpoint, quant}));
  CHECK(records.at(1)["kld"].get<double>() < 0.05);
  const std::vector<std::string> generate = {"generate", "-m", checkpoint, "-p", "The", "-n", "2"};
  CHECK(on_gpu(generate) == output_of(generate));
  CHECK(Json::parse(on_gpu({"bench", "-m", checkpoint, "-p", "0", "-n", "1", "-d", "2", "-npl", "2",
                            "-r", "1", "-o", "json"}))
            .size() == 1);
}

TEST_CASE("the commands run each family on the device") {
  for (const fs::path& path : family_folders()) {
    SUBCASE(path.filename().c_str()) { check_commands_on_gpu(path); }
  }
}

TEST_CASE("the benchmarks name the device and its kernels") {
  const Workspace work;
  const Json run =
      Json::parse(output_of({"bench", "-m", work.model, "-p", "3", "-n", "0", "-r", "1", "-o",
                             "json", "--backend", "cuda-emulated", "-ngl", "1"}))[0];
  CHECK(run["backends"] == "CUDA (emulated)");
  CHECK(run["gpu_info"] == "emulated GPU");
  CHECK(run["n_gpu_layers"] == 1);
  for (const auto& [backend, launches] : {std::pair{"cpu", 0}, {"cuda-emulated", 2 * 5 + 5}}) {
    // Five for each layer, and the embeddings, the angles, two choices of rows and the output.
    CHECK(Json::parse(output_of({"bench", "-m", work.model, "-p", "0", "-n", "2", "-r", "2", "-o",
                                 "json", "--backend", backend}))[0]["launches_per_token"] ==
          launches);
  }

  const Json records = Json::parse(
      output_of({"bench-matmul", "--type", "iq4_k", "--shape", "256x2048", "-n", "1,4,20,70",
                 "--memory", "1", "-r", "1", "-o", "json", "--backend", "cuda-emulated"}));
  REQUIRE(records.size() == 4);
  for (const int i : {0, 1, 2, 3}) {
    CHECK(records[i]["method"] == std::array{"gemv", "float", "folded", "wgmma-folded"}[i]);
    CHECK(records[i]["error"].get<double>() > 0.0001);
    CHECK(records[i]["error"].get<double>() < 0.012);
  }
  for (const char* baseline : {"cublas", "cublas-f16"})
    CHECK(run_tileq({"bench-matmul", "--method", baseline}).status == 2);
  const Outcome layered = run_tileq({"bench-matmul", "--type", "q4_0", "--shape", "16x256", "-n",
                                     "1", "--memory", "1", "-r", "1", "-ngl", "1"});
  check_contains(layered.log, "-ngl has no effect");
}

TEST_CASE("bench-matmul measures outlier channels on both backends") {
  for (const char* backend : {"cpu", "cuda-emulated"}) {
    const auto record = [&](const char* outliers) {
      return Json::parse(output_of({"bench-matmul", "--type", "iq6_k", "--shape", "256x2048", "-n",
                                    "20", "--memory", "1", "-r", "1", "-o", "json", "--backend",
                                    backend, "--outliers", outliers}))[0];
    };
    const Json with = record("64");
    CHECK(with["outliers"] == 64);
    CHECK(with["error"].get<double>() < 0.03);
    CHECK(with["error"] != record("0")["error"]);
  }
  CHECK(run_tileq({"bench-matmul", "--shape", "16x256", "--outliers", "257"}).status == 2);
  CHECK(run_tileq({"bench-matmul", "--outlier-size", "nan"}).status == 2);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
