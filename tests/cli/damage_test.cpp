// Damage that leaves a file's header whole, and texts that must be read as they are.
#include <random>

#include "ggml/gguf.h"
#include "models/text/text.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("damage");

std::string with_middle_repeated(std::string bytes, size_t count) {
  const size_t middle = bytes.size() / 8 * 4;
  return bytes.insert(middle, bytes.substr(middle, count));
}

std::string with_tail_zeroed(std::string bytes, size_t count) {
  return bytes.replace(bytes.size() - count, count, count, '\0');
}

TEST_CASE("every command that uses the weights checks their checksums") {
  const Workspace work;
  std::string bytes = read_file(work.model);
  bytes[bytes.size() - 4] ^= 1;
  write_file(work.model, bytes);
  for (std::vector<std::string> command : std::vector<std::vector<std::string>>{
           {"perplexity", "-m", work.model, "-f", work.text, "-c", "64"},
           {"compare", work.model, work.model, "-f", work.text, "-c", "64"},
           {"imatrix", "-m", work.model, "-f", work.text, "-c", "64", "-o", work / "imatrix"},
           {"generate", "-m", work.model, "-p", "a", "-n", "1"},
           {"dump", work.model, "output.weight", work.out}}) {
    check_refusal(work, command, "tensor output.weight: its bytes do not match");
    command.emplace_back("--ignore-checksums");
    CHECK(run_tileq(command).status == 0);
  }
}

TEST_CASE("a badly resumed or unfinished download shows without checksums") {
  const Workspace work;
  edit_file(work.model, "tileq.checksums", "other.checksums");
  const std::string whole = read_file(work.model);
  write_file(work / "whole", whole);
  write_file(work.model, with_middle_repeated(whole, 1 << 16));
  check_refusal(work, {"verify", work.model}, concat("its tensors end at byte ", whole.size()));
  const auto bytes = static_cast<size_t>(read_gguf(work / "whole").tensor("output.weight").bytes());
  write_file(work.model, with_tail_zeroed(whole, bytes));
  check_contains(run_tileq({"verify", work.model}).log, "output.weight, holds zeros");
}

TEST_CASE("a hole in a GGUF or safetensors file is refused, but rows of zeros are not") {
  const Workspace work;
  edit_file(work.model, "tileq.checksums", "other.checksums");
  const fs::path folder = work.copy_checkpoint("llama");
  const std::string gguf = read_file(work.model);
  const std::string stored = read_file(folder / "model.safetensors");
  std::mt19937 engine(3);
  for (int i = 0; i < 6; ++i) {
    const size_t at = gguf.size() / 8192 * 4096 + size_t{4096} * (engine() % 200);
    write_file(work.model, std::string(gguf).replace(at, 1 << 16, 1 << 16, '\0'));
    check_refusal(work, {"quantize", work.model, work.out, "Q8_0"}, "are zeros");
  }
  write_file(folder / "model.safetensors", with_tail_zeroed(stored, stored.size() / 10));
  check_refusal(work, {"verify", folder}, "are zeros");
  check_refusal(work, {"convert", folder, work.out}, "are zeros");
  write_file(work.model, with_tail_zeroed(gguf, size_t{40} * 256 * sizeof(float)));
  check_contains(output_of({"verify", work.model}), "OK");
}

TEST_CASE("a base file with zeros or repeats anywhere in its records is refused") {
  const Workspace work;
  output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "64", "--kl-divergence-base",
             work.out});
  const std::string whole = read_file(work.out);
  constexpr size_t kRecordBytes = 8 + 300 * 2;
  std::vector<std::string> damaged = {with_tail_zeroed(whole, 5000), with_tail_zeroed(whole, 200),
                                      with_middle_repeated(whole, kRecordBytes)};
  damaged.push_back(std::string(whole).replace(512, 512, 512, '\0'));  // Among the tokens.
  std::mt19937 engine(1);
  for (int i = 0; i < 5; ++i)
    damaged.push_back(std::string(whole).replace(4096 + engine() % 60000, 512, 512, '\0'));
  for (const std::string& bytes : damaged) {
    write_file(work.out, bytes);
    check_refusal(
        work, {"perplexity", "-m", work.model, "--kl-divergence-base", work.out, "--kl-divergence"},
        "damaged");
  }
}

TEST_CASE("an imatrix of either form with zeros at its end, or a changed value, is refused") {
  const Workspace work;
  for (const std::string name : {"i.dat", "i.gguf"}) {
    output_of({"imatrix", "-m", work.model, "-f", work.text, "-c", "64", "-o", work / name});
    const std::string whole = read_file(work / name);
    const auto check = [&](const std::string& bytes, const std::string& cause) {
      write_file(work / name, bytes);
      check_refusal(work, {"quantize", "--imatrix", work / name, work.model, work.out, "Q4_0"},
                    cause);
    };
    check(with_tail_zeroed(whole, 600), "damaged");
    check(with_middle_repeated(whole, 64), "damaged");
    if (name == "i.gguf")
      check(std::string(whole).replace(whole.size() - 200, 4, "AAAA"), "checksum");
  }
}

TEST_CASE("a file's backslashes stay, unless --escape is given") {
  const Workspace work;
  const auto result = [&](const std::string& text, const char* flag) {
    write_file(work.text, replace_all(std::string(20, 'x'), "x", text));
    return output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "32", flag});
  };
  const std::string code = R"(puts("a\n");)";
  CHECK(result(code, "--strip-cr") == result(code, "--no-escape"));
  CHECK(result(code, "--strip-cr") != result(code, "--escape"));
  CHECK(result(code, "--escape") == result("puts(\"a\n\");", "--no-escape"));
  check_contains(result(R"("\xEF\xBB";)", "--strip-cr"), "Final estimate");
}

TEST_CASE("a few chunks take only the start of a text, and are those of the whole") {
  const Workspace work;
  std::mt19937 engine(2);
  const std::array<const char*, 7> parts = {"é", "\\xC3\\xA9", " ", "\r\n", "the", "中", "\\n"};
  for (int round = 0; round < 6; ++round) {
    std::string text;
    while (text.size() < 400000) text += parts[engine() % parts.size()];
    const auto result = [&](const std::string& bytes) {
      write_file(work.text, bytes);
      return output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "32", "--chunks",
                        "2", "--escape", "--strip-cr"});
    };
    CHECK(result(text + "\xFF") == result(text.substr(0, text.find(' ', 2000))));
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
