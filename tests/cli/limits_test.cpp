// Memory past the limits, and on large inputs. scripts/check_scaling.py measures the time.
#include <fstream>

#include "base/arithmetic.h"
#include "ggml/gguf.h"
#include "models/tokenizer/token_type.h"
#include "pipeline/quantize/quantize.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("limits");

constexpr int64_t kMostBytes = 100'000'000;
constexpr uint64_t kLarge = uint64_t{5} << 30;

template <class... Fields>
std::string packed(const Fields&... fields) {
  std::string bytes;
  const auto append = [&]<class Field>(const Field& field) {
    if constexpr (std::is_array_v<Field>) {
      append_text(bytes, field);
    } else {
      append_number(bytes, field);
    }
  };
  (append(fields), ...);
  return bytes;
}

template <class... Fields>
std::string gguf(uint64_t tensors, uint64_t keys, const Fields&... fields) {
  return "GGUF" + packed(3, tensors, keys, fields...);
}

// The rest is a hole, so that no count is refused merely for running past the end.
void write_large(const fs::path& path, const std::string& start, uint64_t bytes = kLarge) {
  write_file(path, start);
  fs::resize_file(path, bytes);
}

void check_cheap_refusal(const std::vector<std::string>& arguments, const std::string& cause) {
  const Outcome outcome = run_tileq(arguments);
  CHECK(outcome.status == 1);
  check_contains(outcome.log, cause);
  CHECK_MESSAGE(outcome.peak_bytes < kMostBytes, cause);
}

TEST_CASE("a GGUF file that is one past a limit") {
  const Workspace work;
  constexpr auto kString = ValueType::kString;
  constexpr auto kArray = ValueType::kArray;
  std::string nested = gguf(0, 1, "k", kArray);
  for (int depth = 0; depth <= kMaxNesting; ++depth) nested += packed(kArray, int64_t{1});
  for (const auto& [start, cause] : std::vector<std::pair<std::string, std::string>>{
           {gguf(0, kMaxKeys + 1), "keys is 65537"},
           {gguf(kMaxTensors + 1, 0), "tensors is 262145"},
           {gguf(0, 1, kMaxNameBytes + 1), "name is 1025"},
           {gguf(0, 1, "k", kString, kMaxTextBytes + 1), "string is 67108865"},
           {gguf(0, 1, "k", kArray, kString, kMaxArrayTexts + 1), "array is 4194305"},
           {gguf(0, 1, "k", kArray, ValueType::kF64, kMaxArrayNumbers + 1), "array is 16777217"},
           {nested, "more than 8 deep"},
           {gguf(1, 0, "w", 5), "rank is 5"},
           {gguf(1, 0, "w", 1, kMaxRowWeights + 1), "16777217 long"},
           {gguf(0, 1, "split.count", ValueType::kU16, uint16_t{16385}), "16385"}}) {
    write_large(work.model, start);
    check_cheap_refusal({"inspect", work.model}, cause);
  }
}

TEST_CASE("keys within the limits are not copied before one that is past them") {
  const Workspace work;
  std::ofstream file(work.model, std::ios::binary);
  file << gguf(0, 4);
  for (const int64_t extra : {0, 0, 0, 1}) {
    file << packed("k", ValueType::kString, kMaxTextBytes + extra);
    file.seekp(kMaxTextBytes + extra, std::ios::cur);
  }
  file << "end" << std::flush;
  check_cheap_refusal({"inspect", work.model}, "string is 67108865");
}

TEST_CASE("a model, a context or a text that is past a limit") {
  const Workspace work;
  check_cheap_refusal({"bench", "-m", work.model, "-p", "16777216", "-d", "1", "-n", "0"},
                      "context of 16777217");
  write_large(work.text, "text", (1 << 30) + 1);
  check_cheap_refusal({"tokenize", "-m", work.model, "-f", work.text}, "above the limit");
  for (const auto& [key, value] : {std::pair{"llama.block_count", 4097},
                                   {"llama.expert_count", 4097},
                                   {"llama.attention.key_length", 513}}) {
    ModelData model;
    model.metadata = small_llama().metadata;
    model.metadata.set(key, Value::u32(value));
    model.metadata.erase("llama.attention.value_length");
    write_gguf(model, work.model);
    check_cheap_refusal({"bench", "-m", work.model}, std::to_string(value));
  }
}

TEST_CASE("JSON that is too long or too deep") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  write_large(path / "model.safetensors", packed(uint64_t{100 << 20} + 1));
  check_cheap_refusal({"inspect", path}, "104857601 bytes");
  write_large(path / "config.json", "{");
  check_cheap_refusal({"inspect", path}, "above the limit");
  write_file(path / "config.json", R"({"[\"[": )" + std::string(1000000, '['));
  check_cheap_refusal({"inspect", path}, "more than 64 deep");
}

TEST_CASE("JSON with one entry too many, in a file of nearly the largest size") {
  const Folder folder;
  const fs::path path = folder.copy_checkpoint("llama");
  std::ofstream tokenizer(path / "tokenizer.json");
  tokenizer << R"({"model": {"merges": [)";
  for (int64_t i = 0; i < kMaxVocabulary; ++i) tokenizer << R"(["left, [", "a right"], )";
  tokenizer << R"(["a", "b"]]}})" << std::flush;
  check_cheap_refusal({"tokenize", "-m", path, "-p", "a"}, "limit of 4194304 entries");

  std::string header = R"({"__metadata__": {})";
  for (int64_t i = 0; i < kMaxTensors; ++i) header += ",\"" + std::to_string(i) + "\": {}";
  write_file(path / "model.safetensors", packed(header.size() + 1) + header + "}");
  check_cheap_refusal({"inspect", path}, "limit of 262144 entries");
}

TEST_CASE("a tensor of over 4 GiB and 2^31 weights is read to its last row, and so is the next") {
  const Workspace work;
  constexpr int64_t kRows = (1 << 19) + 1;
  constexpr int64_t kBytes = kRows * 4096 * 2;
  std::string header =
      gguf(2, 0, "w", 2, int64_t{4096}, kRows, 1, int64_t{0}, "next", 1, int64_t{1}, 0, kBytes);
  header.resize(round_up(std::ssize(header), 32));
  write_large(work.model, header, header.size() + kBytes - 2);
  std::ofstream(work.model, std::ios::app | std::ios::binary) << "\xFF\x7F" << packed(5.0F);
  check_cheap_refusal({"verify", work.model}, "row 524288 holds a NaN");
  output_of({"dump", work.model, "next", work.out});
  CHECK(read_file(work.out) == packed(5.0F));
  const Quantization plan(read_gguf(work.model), {}, {});
  CHECK(GgufWriter(plan.result()).place(1).offset > kBytes);
  check_refused("row 524288", [&] { plan.result().tensor("w").read(kRows - 1, 1); });
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
