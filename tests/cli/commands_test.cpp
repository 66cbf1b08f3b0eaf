#include <algorithm>
#include <cstring>

#include "ggml/gguf.h"
#include "models/checkpoint/json_file.h"
#include "models/text/text.h"
#include "tests/cli/command.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("commands");

TEST_CASE("quantize, verify and measure: more bits give less divergence") {
  const Workspace work;
  const std::string base = work / "base";
  check_contains(output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "64",
                            "--kl-divergence-base", base}),
                 "Final estimate: PPL = ");
  const auto divergence = [&](const std::string& model) {
    return number_after(output_of({"perplexity", "-m", model, "--kl-divergence-base", base,
                                   "--kl-divergence", "-ub", "20", "-fa", "--precision", "exact"}),
                        "Mean    KLD:");
  };
  CHECK(std::abs(divergence(work.model)) < 2e-5);
  double previous = 1;
  for (const char* type : {"q3_k_s", "iq4_k", "iq5_k", "iq6_k"}) {
    check_contains(output_of({"quantize", "--pure", work.model, work.out, type}), "| ffn_down ");
    check_contains(output_of({"verify", work.out}), "21 match their checksums");
    const double current = divergence(work.out);
    CHECK(current < previous / 2);
    CHECK(current > 0);
    previous = current;
  }
}

TEST_CASE("a quantized file is the same bytes for any thread count and instruction set") {
  const Workspace work;
  output_of({"quantize", work.model, work.out, "IQ4_K", "1"});
  const std::string expected = read_file(work.out);
  CHECK(run_tileq({"quantize", "-t", "5", work.model, work.out, "IQ4_K"}, "TILEQ_ISA=scalar")
            .status == 0);
  CHECK(read_file(work.out) == expected);
}

TEST_CASE("a folder quantizes to the same file as its conversion, and fallbacks are logged") {
  const Folder folder;
  const std::string source = data_path("checkpoints/llama-3");
  output_of({"convert", source, folder / "16.gguf"});
  output_of({"quantize", folder / "16.gguf", folder / "a", "IQ5_K"});
  const Outcome direct = run_tileq({"quantize", source, folder / "b", "IQ5_K"});
  check_contains(direct.log, "rows of 32 are not whole IQ5_K blocks of 256, so Q6_0 is used");
  CHECK(read_file(folder / "a") == read_file(folder / "b"));
  output_of({"convert", source, folder / "c", "--outtype", "F16"});
  CHECK(read_gguf(folder / "c").tensor("output.weight").format->name == "F16");
}

TEST_CASE("a byte order mark or no last newline changes nothing, and CRLF is named or stripped") {
  const Workspace work;
  std::vector<std::string> command = {"perplexity", "-m", work.model, "-f", work.text,
                                      "-c",         "32", "--chunks", "3"};
  const std::string expected = output_of(command);
  check_contains(expected, ",[3]");
  const std::string clean = read_file(work.text);
  write_file(work.text, "\xEF\xBB\xBF" + clean.substr(0, clean.size() - 1));
  CHECK(output_of(command) == expected);

  write_file(work.text, replace_all(clean, "\n", "\r\n"));
  const Outcome kept = run_tileq(command);
  check_contains(kept.log, "CRLF");
  CHECK(kept.out != expected);
  command.emplace_back("--strip-cr");
  CHECK(output_of(command) == expected);
}

TEST_CASE("tokenize and generate") {
  const Workspace work;
  CHECK(output_of({"tokenize", "-m", work.model, "-p", "the"}) == "256\n101\n");
  CHECK(output_of({"tokenize", "-m", work.model, "-p", "a<|endoftext|>", "--ids"}) ==
        "[97, 299]\n");
  CHECK(output_of({"tokenize", "-m", work.model, "-p", R"(a\n)", "--ids"}) == "[97, 10]\n");
  CHECK(run_tileq({"tokenize", "-m", work.model, "-f", "/dev/stdin"}, "printf a |").out == "97\n");
  const std::string shorter = output_of({"generate", "-m", work.model, "-p", "Once", "-n", "20"});
  CHECK(shorter.starts_with("Once"));
  CHECK(shorter.size() >= 25);
  CHECK(output_of({"generate", "-m", work.model, "-p", "Once", "-n", "20", "-ub", "1", "-t",
                   "3"}) == shorter);
  check_contains(run_tileq({"generate", "-m", work.model, "-p", "Once", "-c", "8", "-n", "-1", "-s",
                            "-1", "-t", "2", "-t", "-1"})
                     .log,
                 "5 tokens");
}

TEST_CASE("--no-repack holds no weights and changes no result, and says if it cannot work") {
  const Workspace work;
  output_of({"quantize", work.model, work.out, "IQ4_K", "--effort", "0"});
  std::vector<std::string> command = {"perplexity", "-m", work.out, "-f", work.text, "-c", "64"};
  const std::string expected = output_of(command);
  command.emplace_back("-nr");
  const Outcome mapped = run_tileq(command);
  CHECK(mapped.out == expected);
  check_contains(mapped.log, "weights 5.00 KiB");  // The five norms.
  check_contains(run_tileq({"generate", "-m", data_path("checkpoints/llama"), "-p", "a", "-n", "1",
                            "--no-repack"})
                     .log,
                 "no effect on a folder");
}

TEST_CASE("bench has llama-bench's fields") {
  const Workspace work;
  const Json records =
      Json::parse(output_of({"bench", "-m", work.model, "-p", "8,20", "-n", "4", "-pg", "3,2", "-d",
                             "0,5", "-r", "2", "-ngl", "0", "-fa", "1", "-o", "json"}));
  REQUIRE(records.size() == 8);
  CHECK(records[7]["test"] == "pp3+tg2 @ d5");
  for (const char* field :
       {"build_commit", "build_number",   "cpu_info",   "gpu_info", "model_filename", "model_type",
        "model_size",   "model_n_params", "n_batch",    "n_ubatch", "n_threads",      "type_k",
        "type_v",       "n_gpu_layers",   "flash_attn", "n_prompt", "n_gen",          "test_time",
        "avg_ns",       "stddev_ns",      "avg_ts",     "stddev_ts"}) {
    CHECK_MESSAGE(records[0].contains(field), field);
  }
  CHECK(records[1]["samples_ts"][0].get<double>() ==
        doctest::Approx(20e9 / records[1]["samples_ns"][0].get<double>()).epsilon(1e-4));
  CHECK(std::ranges::count(output_of({"bench", "-m", work.model, "-p", "8", "-n", "0", "-t", "1,2",
                                      "-r", "1", "-o", "csv"}),
                           '\n') == 3);
}

TEST_CASE("bench counts the tokens of all its parallel sequences") {
  const Workspace work;
  const Json records =
      Json::parse(output_of({"bench", "-m", work.model, "-p", "0", "-n", "4", "-d", "3", "-npl",
                             "1,5", "-ctk", "f16,Q8_0", "-r", "1", "-o", "json"}));
  REQUIRE(records.size() == 4);
  const Json& last = records[3];
  CHECK(last["test"] == "tg4 @ d3 x 5");
  CHECK(last["n_parallel"] == 5);
  CHECK(last["type_k"] == "q8_0");
  CHECK(last["type_v"] == "f16");
  CHECK(last["samples_ts"][0].get<double>() ==
        doctest::Approx(20e9 / last["samples_ns"][0].get<double>()).epsilon(1e-4));
}

TEST_CASE("each cache type moves the logits a little, and only those of compare's quants") {
  const Workspace work;
  const auto divergence = [&](const char* keys, const char* values) {
    const Json records =
        Json::parse(output_of({"compare", work.model, work.model, "-f", work.text, "-c", "64",
                               "-ctk", keys, "-ctv", values, "-o", "json"}));
    return records[1]["kld"].get<double>();
  };
  CHECK(std::abs(divergence("f16", "f16")) < 1e-9);
  for (const double each : {divergence("q8_0", "f16"), divergence("f16", "q8_0")}) {
    CHECK(each > 1e-7);
    CHECK(each < 0.01);
  }
}

TEST_CASE("bench-matmul counts every use of an expert, and bench-attention every position") {
  const auto first = [](std::vector<std::string> words) {
    words.insert(words.end(), {"--memory", "1", "-r", "1", "-o", "json"});
    return Json::parse(output_of(words))[0];
  };
  const auto operations = [](const Json& record) {
    return record["gops"].get<double>() * record["microseconds"].get<double>() * 1e3;
  };
  const Json experts = first({"bench-matmul", "--type", "Q4_0", "--shape", "64x64", "-n", "5",
                              "--experts", "4", "--experts-used", "3"});
  CHECK(operations(experts) == doctest::Approx(2 * 64 * 64 * 5 * 3));
  const Json attention = first({"bench-attention", "--heads", "4", "--kv-heads", "2", "--head-size",
                                "32", "-d", "600", "-n", "3"});
  CHECK(operations(attention) == doctest::Approx(4 * 4 * 32 * (601 + 602 + 603)));
  CHECK(attention["method"] == "float");
}

TEST_CASE("--numa binds the threads, and changes no result") {
  const Workspace work;
  std::vector<std::string> words = {"perplexity", "-m", work.model, "-f", work.text, "-c", "64"};
  const std::string expected = output_of(words);
  words.insert(words.end(), {"--numa", ""});
  for (const char* policy : {"distribute", "isolate"}) {
    words.back() = policy;
    const Outcome outcome = run_tileq(words);
    CHECK(outcome.out == expected);
    check_contains(outcome.log, " NUMA node");
  }
  check_contains(run_tileq(words, "OMP_PROC_BIND=true ").log, "--numa has no effect");
}

TEST_CASE("bench-matmul reports the kernel and its error") {
  const Json records =
      Json::parse(output_of({"bench-matmul", "--type", "iq4_k", "--shape", "64x512", "-n", "1,40",
                             "--memory", "1", "-r", "1", "-o", "json"}));
  REQUIRE(records.size() == 2);
  CHECK(records[0]["method"] == "direct");
  CHECK(records[1]["method"] == "folded");
  CHECK(records[0]["error"].get<double>() > 0.001);
  CHECK(records[0]["error"].get<double>() < records[1]["error"].get<double>());
}

TEST_CASE("inspect, verify and dump need no metadata, and print a file's text as text") {
  const Workspace work;
  ModelData model;
  Tensor tensor = random_bits(format_named("IQ4_KS"), 256, 3, 1);
  tensor.name = "w\x1b[31m|\n";
  model.add(tensor);
  model.metadata.set("note", Value::text("\x1b]0;title\a\xFF"));
  write_gguf(model, work.model);

  const std::string listing = output_of({"inspect", work.model});
  check_contains(listing, "4.375");
  CHECK(listing.find_first_of("\x1b\a\xFF") == std::string::npos);
  CHECK(Json::parse(output_of({"inspect", "--json", work.model}))["tensors"][0]["name"] ==
        tensor.name);
  check_contains(output_of({"verify", work.model}), "1 match");
  output_of({"dump", work.model, tensor.name, work.out});
  const std::vector<float> expected = tensor.decode(0, 3);
  CHECK(read_file(work.out) == std::string(reinterpret_cast<const char*>(expected.data()),
                                           expected.size() * sizeof(float)));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
