#include <cmath>

#include "ggml/gguf.h"
#include "models/text/text.h"
#include "pipeline/calibrate/imatrix.h"
#include "tests/cli/command.h"
#include "tests/support.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("refusals");

std::vector<std::vector<std::string>> running_commands(const Workspace& work) {
  return {{"perplexity", "-m", work.model, "-f", work.text, "-c", "16", "--kl-divergence-base",
           work.out},
          {"generate", "-m", work.model, "-p", "a"},
          {"bench", "-m", work.model, "-p", "2", "-n", "0"}};
}

TEST_CASE("a file that is cut, empty or something else") {
  const Workspace work;
  const std::string whole = read_file(work.model);
  auto commands = running_commands(work);
  commands.insert(commands.end(), {{"quantize", work.model, work.out, "Q4_0"},
                                   {"inspect", work.model},
                                   {"verify", work.model},
                                   {"dump", work.model, "output.weight", work.out},
                                   {"tokenize", "-m", work.model, "-p", "a"}});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {whole.substr(0, 10), "cut short"},
      {whole.substr(0, 2000), "cut short"},
      {whole.substr(0, whole.size() - 1), "cut short"},
      {"", "empty"},
      {"PK\3\4", "not a GGUF file"}};
  for (const auto& [bytes, cause] : cases) {
    write_file(work.model, bytes);
    for (const auto& command : commands) check_refusal(work, command, cause);
  }
}

TEST_CASE("an unknown architecture or tokenizer") {
  const Workspace work;
  edit_file(work.model, "gpt-2", "xyz-9");
  check_refusal(work, running_commands(work)[0], "pre-tokenizer 'xyz-9'");
  edit_file(work.model, "xyz-9", "gpt-2");
  edit_file(work.model, "llama", "mamba");
  for (const auto& command : running_commands(work)) {
    check_refusal(work, command, "architecture 'mamba'");
  }
}

TEST_CASE("a NaN weight, in a matrix or in a vector") {
  for (const auto& [name, cause] :
       {std::pair{"blk.1.ffn_up.weight", "blk.1.ffn_up.weight: row 511"},
        {"output_norm.weight", "output_norm.weight: row 0"}}) {
    const Workspace work;
    const ModelData source = small_llama();
    ModelData model;
    model.metadata = source.metadata;
    for (const Tensor& tensor : source.tensors()) {
      auto weights = tensor.decode(0, tensor.rows());
      if (tensor.name == name) weights.back() = NAN;
      model.add(tensor_in_memory(tensor.name, tensor.shape, weights));
    }
    write_gguf(model, work.model);
    check_refusal(work, {"quantize", work.model, work.out, "IQ4_K"}, cause);
    check_refusal(work, {"verify", work.model}, cause);
    for (const auto& command : running_commands(work)) check_refusal(work, command, cause);
  }
}

TEST_CASE("a changed weight or name fails verification") {
  const Workspace work;
  std::string bytes = read_file(work.model);
  bytes[bytes.size() - 4] ^= 1;
  write_file(work.model, bytes);
  check_refusal(work, {"verify", work.model}, "tensor output.weight: its bytes do not match");
  check_refusal(work, {"quantize", work.model, work.out, "COPY"}, "its bytes do not match");
  check_refusal(work, {"quantize", work.model, work.out, "Q8_0"}, "--ignore-checksums");
  const Folder other;
  output_of({"quantize", "--ignore-checksums", work.model, other / "edited", "COPY"});
  check_contains(output_of({"verify", other / "edited"}), "21 match");
  bytes[bytes.size() - 4] ^= 1;
  bytes[bytes.rfind("attn_q")] = 'x';
  write_file(work.model, bytes);
  check_refusal(work, {"verify", work.model},
                "blk.1.attn_q.weight: it has a checksum, but is missing");
}

TEST_CASE("a recipe file with a bad rule, or that is not UTF-8, is named") {
  const Workspace work;
  const std::vector<std::string> command = {
      "quantize", "--tensor-type-file", work.text, work.model, work.out, "Q4_0"};
  write_file(work.text, "attn_k=q8_0\nattn_v\n");
  check_refusal(work, command, "text.txt: the rule attn_v", 2);
  write_file(work.text, "attn_k=q8_0\n# caf\xE9\n");
  check_refusal(work, command, "on line 2");
}

TEST_CASE("no room for the output, or no folder for it") {
  const Workspace work;
  write_file(work.out, "an earlier result");
  const std::string limit = "ulimit -f 20;";
  check_refusal(work, {"quantize", work.model, work.out, "Q4_0"}, "File too large", 1, limit);
  check_refusal(work, {"dump", work.model, "output.weight", work.out}, "File too large", 1, limit);
  check_refusal(work, running_commands(work)[0], "File too large", 1, limit);
  check_refusal(work, {"convert", data_path("checkpoints/llama"), work.out}, "File too large", 1,
                limit);
  check_refusal(work,
                {"imatrix", "-m", work.model, "-f", work.text, "-c", "16", "--chunks", "1", "-o",
                 work / "new"},
                "File too large", 1, limit);
  check_refusal(work, running_commands(work)[0], "not a KL divergence base file");
  CHECK(read_file(work.out) == "an earlier result");
  check_refusal(work, {"quantize", work.model, work / "absent/out", "Q4_0"},
                "absent/out: No such file");
  check_refusal(work, {"inspect", work.model}, "No space left", 1,
                R"(sh -c '"$0" "$@" >/dev/full')");
}

TEST_CASE("output onto an input, under any name") {
  const Workspace work;
  fs::create_symlink(work.model, work / "symbolic");
  fs::create_hard_link(work.model, work / "hard");
  for (const char* name : {"model.gguf", "./model.gguf", "symbolic", "hard"}) {
    check_refusal(work, {"quantize", work.model, work / name, "Q4_0"}, "same file as the input");
    check_refusal(work, {"dump", work.model, "output.weight", work / name},
                  "same file as the input");
  }
  for (const std::string& input : {work.model, work.text}) {
    check_refusal(work,
                  {"perplexity", "-m", work.model, "-f", work.text, "-c", "16",
                   "--kl-divergence-base", input},
                  "same file as the input");
  }
  const fs::path checkpoint = work.copy_checkpoint("llama");
  for (const char* name : {"model.safetensors", "config.json", "tokenizer.json"}) {
    check_refusal(work, {"convert", checkpoint, checkpoint / name}, "same file as the input");
  }
}

TEST_CASE("an interrupted command leaves nothing behind") {
  const Workspace work;
  check_refusal(work, {"speed-model", work.out, "F16", "-t", "1"}, "stopped", 128 + 15,
                "timeout --preserve-status 2");
}

TEST_CASE("Ctrl-C or a kill spares the earlier output, and leaves nothing that opens") {
  for (const std::string signal : {"INT", "KILL"}) {
    const Workspace work;
    write_file(work.out, "an earlier result");
    const Outcome outcome = run_tileq({"speed-model", "--experts", work.out, "F16", "-t", "1"},
                                      "timeout --preserve-status --signal " + signal + " 1");
    CHECK(outcome.status == 128 + (signal == "INT" ? 2 : 9));
    CHECK(read_file(work.out) == "an earlier result");
    for (const std::string& name : work.listing()) {
      if (name != "model.gguf") check_refused("not a GGUF file", [&] { read_gguf(work / name); });
    }
  }
}

TEST_CASE("requests that cannot be met") {
  const Workspace work;
  check_refusal(work, {"perplexity", "-m", work.model, "-f", work.text}, "needs at least 1024");
  check_refusal(work, {"generate", "-m", work.model, "-p", "abc", "-c", "2"},
                "the prompt has 3 tokens");
  check_refusal(work, {"generate", "-m", work.model, "-p", "a", "--backend", "cuda"},
                "--backend cuda: ", 1, "CUDA_VISIBLE_DEVICES=-1");
  check_refusal(work, {"generate", "-m", work.model, "-p", "a"}, "TILEQ_ISA is 'mmx'", 1,
                "TILEQ_ISA=mmx");
  check_refusal(work, {"dump", work.model, "absent", work.out}, "no tensor absent");
}

TEST_CASE("guidance and budgets that cannot serve are refused before any work") {
  const Workspace work;
  const auto check = [&](const char* flag, const std::string& value, const std::string& cause) {
    check_refusal(work, {"quantize", flag, value, work.model, work.out, "IQ4_K"}, cause);
  };
  const auto bytes_of = [](float value) {
    std::string bytes;
    append_number(bytes, value);
    return bytes;
  };
  check("--calibration", work.text, "needs 16000 tokens, but would have 256");
  check("--target-bpw", "1.5",
        "the target is 1.500 bits a weight, but with these options the model takes from 1.592");
  check("--target-bpw", "40", "to 32.000 bits a weight");
  check("--target-size", "1.5kB", "the target is 1500 bytes");
  check("--imatrix", work.model, "no imatrix");
  check("--imatrix", work.text, "no imatrix");
  for (const auto& [name, size, value, cause] :
       {std::tuple{"blk.1.ffn_down.weight", 256, 1.0,
                   "has 256 values, but tensor blk.1.ffn_down.weight is 512 x 256"},
        {"blk.1.ffn_down.weight", 512, 3.0, "value 0 of the entry blk.1.ffn_down.weight is"},
        {"blk.7.ffn_down.weight", 512, 1.0, "none of its 1 entries"}}) {
    Imatrix imatrix;
    imatrix.entries[name] = {std::vector<double>(size, value), {512}};
    for (const ImatrixForm form : {ImatrixForm::kLegacy, ImatrixForm::kGguf}) {
      write_imatrix(imatrix, work / "imatrix", form);
      // The writer refuses a NaN, so one takes the place of each sum of 3, or of its mean.
      std::string bytes = read_file(work / "imatrix");
      for (const float stored : {3.0F, 3.0F / 512})
        bytes = replace_all(bytes, bytes_of(stored), bytes_of(NAN));
      write_file(work / "imatrix", bytes);
      check("--imatrix", work / "imatrix", cause);
    }
  }
  check_refusal(work, {"imatrix", "--in-file", work / "imatrix", "-o", work.model},
                "was left alone");
  check_refusal(
      work, {"compare", work.model, data_path("checkpoints/llama"), "-f", work.text, "-c", "16"},
      "its tokens are not those of");
  check_refusal(
      work, {"compare", work.model, work.model, "-f", work.text, "-c", "16", "--svg", work.text},
      "same file as the input");
  fs::copy_file(work.model, work / "other");
  check_refusal(
      work,
      {"compare", work.model, work.model, "-f", work.text, "-c", "16", "--json", work / "other"},
      "was left alone");
}

TEST_CASE("bad usage has its own status") {
  const Workspace work;
  check_refusal(work, {"quantize", work.model, work.out, "IQ9_K"}, "unknown type 'IQ9_K'", 2);
  check_refusal(work, {"quantize", "--output-tensor-type", "q6", work.model, work.out, "Q4_0"},
                "unknown type 'q6'", 2);
  check_refusal(work, {"quantize", work.model, work.out, "q8_k_r8"}, "can copy Q8_K_R8 weights", 2);
  check_refusal(work, {"quantize", work.model, work.out}, "TYPE is required", 2);
  check_refusal(work, {"quantize", work.model}, "TYPE is required", 2);
  check_refusal(work, {"quantize", "--efort", "1", work.model, work.out, "Q4_0"}, "--efort", 2);
  check_refusal(work, {"perplexity", "-m", work.model}, "-f", 2);
  check_refusal(work, {"bench", "-m", work.model, "-t", "0"}, "--threads", 2);
  check_refusal(work, {"bench-matmul", "--experts", "4"}, "8 of 4 experts", 2);
  check_refusal(work, {"bench-attention", "--kv-heads", "5"}, "5 KV heads", 2);
  check_refusal(work, {"bench-matmul", "--shape", "64"}, "ROWSxCOLUMNS", 2);
  check_refusal(work, {"quantize", work.model, "Q4_0", "0"}, "THREADS must be", 2);
  for (const auto& [flag, value, cause] :
       {std::tuple{"--custom-q", "attn=iq9_k", "unknown type 'iq9_k'"},
        {"--custom-q", "attn(=q8_0", "the rule attn(=q8_0: missing closing parenthesis"},
        {"--tensor-type", "attn", "PATTERN=TYPE"},
        {"--ffn-down-type", "q7", "unknown type 'q7'"},
        {"--override-kv", "a=int:1.5", "no number"},
        {"--override-kv", "a=u8:1", "int, float, bool or str"},
        {"--target-size", "3parsecs", "--target-size"},
        {"--target-bpw", "nan", "--target-bpw"},
        {"--chunks", "40", "--calibration"}}) {
    check_refusal(work, {"quantize", flag, value, work.model, work.out, "Q4_0"}, cause, 2);
  }
  check_refusal(work, {"imatrix", "-m", work.model}, "-f", 2);
  check_refusal(work, {"bench", "-m", work.model, "-mpp", "0"}, "-mpp is unknown", 2);
  check_refusal(work, {"serve", "-m", "x"}, "the command 'serve' is unknown", 2);
  check_refusal(work, {"verify", work.model, "one", "two"}, "not expected: one two", 2);
  for (const char* flag : {"--temp", "--top-p", "--min-p"})
    check_refusal(work, {"generate", "-m", work.model, "-p", "a", flag, "nan"}, flag, 2);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
