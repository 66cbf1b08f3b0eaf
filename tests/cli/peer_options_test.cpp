#include <sstream>

#include <nlohmann/json.hpp>

#include "pipeline/calibrate/imatrix.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("peer-options");

// With the words of `line` after them.
std::vector<std::string> plus(std::vector<std::string> words, const std::string& line) {
  std::istringstream stream(line);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

TEST_CASE("options that cannot change the result are ignored, with a note") {
  const Workspace work;
  const std::vector<std::string> plain = {"perplexity", "-m", work.model, "-f",
                                          work.text,    "-c", "64"};
  const std::string expected = output_of(plain);
  for (const std::string line :
       {"-fmoe -rtr -fa -mla 3 -amb 512 --numa numactl --no-mmap -ctk f16 -ctv F16",
        "-fa on -ot exps=CPU -ts 1,1 -mg 0 --seed 1337 --temp 0.6 --top_p 0.9 -ser -1,0",
        "--flash-attn=off --threads-batch 4 --alias -fmoe --rope-freq-base 0.0 -ngl all"}) {
    const Outcome outcome = run_tileq(plus(plain, line));
    CHECK_MESSAGE(outcome.out == expected, outcome.log);
    check_contains(outcome.log, "note: ignoring " + line.substr(0, line.find_first_of(" =")));
  }
  CHECK(output_of({"tokenize", "-m", work.model, "-p", "-fmoe", "--ids"}).starts_with("["));
}

TEST_CASE("those that would change it are refused by name") {
  const Workspace work;
  const auto check = [&](const std::vector<std::string>& command, const std::string& line) {
    check_refusal(work, plus(command, line), line + " would change the result", 2);
  };
  for (const char* line :
       {"-ctk-first q8_0", "-ser 6,1", "--hellaswag", "--ppl-stride 16", "--lora a"})
    check({"perplexity", "-m", work.model, "-f", work.text}, line);
  for (const char* line : {"-cnv", "--presence-penalty 0.5", "--rope-scale 4"})
    check({"generate", "-m", work.model, "-p", "a"}, line);
  check({"bench", "-m", work.model}, "-embd 1");
  for (const char* line : {"bench -ctk f16,q4_0", "generate -p a -ctv q4_0"})
    check_refusal(work, plus(plus({}, line), "-m absent"), "q4_0 not in {f16,q8_0}", 2);
  for (const char* line : {"--symmetric-q40", "--prune-layers 1"})
    check({"quantize", work.model, work.out, "Q4_0"}, line);
}

TEST_CASE("convert names its output as llama.cpp's converter lets it") {
  const Folder folder;
  const fs::path source = folder.copy_checkpoint("llama");
  output_of({"convert", source, "--outtype", "f16", "--split-max-size", "0"});
  CHECK(fs::exists(source / "ggml-model-f16.gguf"));
  output_of({"convert", source, "--outtype", "q8_0", "--outfile", folder / "m-{ftype}.gguf"});
  CHECK(fs::exists(folder / "m-q8_0.gguf"));
}

TEST_CASE("bench takes lists and ranges") {
  const Workspace work;
  const auto records = nlohmann::json::parse(output_of(
      plus({"bench", "-m", work.model},
           "-r 1 -o json -fa on,off -mmp 0 -rtr 1 -b 4,8 -ngl 0,99 -n 0 -p 1-2,4-16*4,20-29+9 "
           "-gp 5,3")));
  std::string tests;
  for (size_t i = 0; i < 7; ++i) tests += records[i]["test"].get<std::string>() + ';';
  CHECK(tests == "pp1;pp2;pp4;pp16;pp20;pp29;tg3 @ d5;");
  CHECK(records.size() == 28);
  CHECK(records[7]["n_batch"] == 8);
  check_refusal(work, {"bench", "-m", work.model, "-p", "1-9*1"}, "more than 4096 values", 2);
}

TEST_CASE("--override-kv changes the model that runs") {
  const Workspace work;
  const std::string key = "llama.rope.freq_base=float:30";
  const auto score = [&](const std::string& model, const std::string& line) {
    return output_of(plus({"perplexity", "-m", model, "-f", work.text, "-c", "64"}, line));
  };
  output_of({"quantize", "--override-kv", key, work.model, work.out, "COPY"});
  CHECK(score(work.model, "-okv " + key) == score(work.out, ""));
  CHECK(score(work.model, "") != score(work.out, ""));
}

TEST_CASE("imatrix --parse-special reads a control token as one token") {
  const Workspace work;
  std::string text;
  for (int i = 0; i < 64; ++i) text += "<|end|>";
  write_file(work.text, text);
  const auto chunks = [&](const std::string& line) {
    output_of(plus({"imatrix", "-m", data_path("checkpoints/qwen2"), "-f", work.text, "-c", "16",
                    "-o", work.out},
                   line));
    return read_imatrix(work.out).chunks;
  };
  CHECK(chunks("--parse-special") == 4);
  CHECK(chunks("") > 8);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
