#include <fmt/format.h>

#include <random>

#include <nlohmann/json.hpp>

#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "tests/cli/command.h"
#include "tests/pipeline/calibrating.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("ladder");

Words ladder(const Workspace& work) {
  return {"ladder", "-f", work.text, "--score-ctx-size", "64", work.model, work.out};
}

std::string log_of(const Words& arguments) {
  const Outcome outcome = run_tileq(arguments);
  REQUIRE_MESSAGE(outcome.status == 0, outcome.log);
  return outcome.log;
}

int count_in(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::string calibration_text(const Workspace& work, uint32_t seed = 1) {
  std::mt19937 engine(seed);
  std::string text(16400, ' ');
  for (char& c : text) c = "This line of text.0123\n"[engine() % 23];
  const std::string path = work / concat("calibration-", seed, ".txt");
  write_file(path, text);
  return path;
}

std::string imatrix_of(const Workspace& work, const std::string& context) {
  const std::string path = work / (context + ".dat");
  output_of({"imatrix", "-m", work.model, "-f", work.text, "-c", context, "-o", path});
  return path;
}

TEST_CASE("each rung is the file that quantize makes, from one calibration and one measuring") {
  const Workspace work;
  write_file(work / "mine.sh", "llama-quantize --custom-q attn_v=q8_0 a.gguf b.gguf IQ3_K");
  const Words shared = {"--calibration", calibration_text(work), "--effort", "0"};
  const std::string log =
      log_of(ladder(work) + shared + Words{"q4_k", work / "mine.sh", "5.0", "900kB:q4_0"});
  CHECK(count_in(log, "measuring each") == 1);
  CHECK(count_in(log, "calibrating on") == 1);
  const std::map<std::string, Words> rungs = {
      {"Q4_K_M", {"Q4_K_M"}},
      {"mine", {"IQ3_K", "--tensor-type-file", work / "mine.sh"}},
      {"5bpw", {"IQ4_K", "--target-bpw", "5"}},
      {"900kB-Q4_0", {"Q4_0", "--target-size", "900kB", "--sensitivities", work.out}}};
  for (const auto& rung : rungs) {
    const std::string& name = rung.first;
    CAPTURE(name);
    output_of(Words{"quantize", work.model, work / "alone"} + rung.second + shared);
    CHECK((read_file(work / "alone") == read_file(concat(work.out, "/model-", name, ".gguf"))));
  }

  const Metadata keys = read_gguf(work.out + "/model-5bpw.gguf").metadata;
  CHECK(keys.text("tileq.quantize.method") == "calibration, budget");
  CHECK(keys.integer("tileq.quantize.effort", 0, 3) == 0);
  CHECK(keys.text("tileq.quantize.recipe") == "--engine ik --target-bpw 5 IQ4_K");
  auto tokens =
      nlohmann::json::parse(output_of({"tokenize", "-m", work.model, "-f", shared[1], "--ids"}))
          .get<std::vector<int32_t>>();
  tokens.resize(tokens.size() / 256 * 256);
  CHECK(keys.integer("tileq.quantize.calibration.tokens", 0, 99999) == std::ssize(tokens));
  if (keys.flag("tokenizer.ggml.add_bos_token", false)) {
    for (size_t i = 0; i < tokens.size(); i += 256) tokens[i] = tokens[0];
  }
  Hasher hasher;
  hasher.add(tokens);
  CHECK(keys.text("tileq.quantize.calibration.xxh3") == fmt::format("{:016x}", hasher.hash()));

  const std::string card = read_file(work.out + "/README.md");
  for (const char* part :
       {" tokens of calibration-1.txt", "--engine ik --custom-q attn_v=q8_0 IQ3_K",
        "tileq (calibration, budget)", "The types that the budget chose", "](kld.svg)"}) {
    check_contains(card, part);
  }
  check_contains(card,
                 "tileq ladder --file text.txt --score-ctx-size 64 --effort 0 --calibration "
                 "calibration-1.txt model.gguf out q4_k mine.sh 5.0 900kB:q4_0\n");
  CHECK(count_in(card, work.out) == 0);
}

TEST_CASE("a ladder that is run again does only what is new, and keeps the publisher's words") {
  const Workspace work;
  const Words first = ladder(work) + Words{"--imatrix", imatrix_of(work, "64"), "Q4_0", "5bpw"};
  log_of(first);
  const fs::path kept = work.out + "/model-Q4_0.gguf";
  const auto written = fs::last_write_time(kept);
  const fs::path card = work.out + "/README.md";
  write_file(card, "Before.\n" + read_file(card) + "After.\n");
  const fs::path damaged = work.out + "/model-5bpw.gguf";
  const std::string whole = read_file(damaged);
  write_file(damaged, whole.substr(0, whole.size() - 100) + std::string(100, 'x'));

  const std::string log = log_of(first + Words{"Q8_0", "6bpw"});
  CHECK(count_in(log, "measuring each") == 0);
  CHECK(count_in(log, "its scores are in") == 2);
  CHECK(fs::last_write_time(kept) == written);
  CHECK((read_file(damaged) == whole));
  const std::string text = read_file(card);
  CHECK(text.starts_with("Before.\n---\n"));
  CHECK(text.ends_with("-->\nAfter.\n"));
  CHECK(count_in(text, "## Files") == 1);
  CHECK(text.find("| model-Q8_0") < text.find("| model-6bpw"));
  CHECK(text.find("| model-6bpw") < text.find("| model-5bpw"));

  write_file(work / "twin.txt", "llama-quantize --custom-q attn_v=q4_0 a.gguf b.gguf Q4_0");
  check_contains(log_of(first + Words{work / "twin.txt"}), "took over 16 of");

  // Another effort makes other files, whose old scores no longer hold.
  CHECK(count_in(log_of(first + Words{"--effort", "0"}), "its scores are in") == 0);
}

TEST_CASE("others' files join the card, and the model's and the makers' words stay text") {
  const Workspace work;
  ModelData model = small_llama();
  model.metadata.set("general.license", Value::text("mit\"\n---\nx: <b>"));
  model.metadata.set("general.languages", Value::array(std::vector<std::string>{"no", "en"}));
  write_gguf(model, work.model);
  const std::string theirs = work / "![a](b).gguf";
  output_of({"quantize", work.model, theirs, "Q4_0"});
  log_of(ladder(work) + Words{"--other", "<i>*me*=" + theirs, "--base-model", "some/model",
                              "--split-max-tensors", "12", "IQ4_K"});
  const std::string card = read_file(work.out + "/README.md");
  CHECK(card.starts_with(R"(---
base_model: "some/model"
base_model_relation: "quantized"
license: "mit\"\\n---\\nx: <b>"
language: ["no","en"]
)"));
  check_contains(card, R"(| !\[a\](b).gguf)");
  check_contains(card, R"(| \<i\>\*me\*)");
  check_contains(card, "| model-IQ4_K-00001-of-00002.gguf");
  check_contains(read_file(work.out + "/kld.svg"), "&lt;i&gt;*me*</text>");
  check_contains(read_file(work.out + "/kld.svg"), ">IQ4_K</text>");
}

TEST_CASE("a card names no folder and no hidden imatrix, and credits a file to its own maker") {
  const Workspace work;
  const std::string theirs = work / "model-Q4_0.gguf";
  fs::copy(work.model, theirs);
  log_of(ladder(work) + Words{"--other", theirs, "--imatrix", imatrix_of(work, "64"),
                              "--hide-imatrix", "--override-kv", "general.quantized_by=str:Me",
                              "Q4_0"});
  const std::string card = read_file(work.out + "/README.md");
  CHECK(count_in(card, "| model-Q4_0.gguf") == 2);
  CHECK(count_in(card, "| other") == 1);
  CHECK(count_in(card, "imatrix") == 0);
  CHECK(count_in(card + read_file(work.out + "/kld.svg"), fs::path(theirs).parent_path()) == 0);
}

TEST_CASE("a rung that is refused costs the others nothing") {
  const Workspace work;
  write_gguf(
      edited(small_llama(), "blk.1.ffn_down.weight",
             [](int64_t row, int64_t column, float& w) { w = row + column == 0 ? 1e6F : w; }),
      work.model);
  const Outcome refused = run_tileq(ladder(work) + Words{"Q8_0", "F16"});
  CHECK(refused.status == 1);
  check_contains(refused.log, "model-F16.gguf: ");
  CHECK(number_after(log_of(ladder(work) + Words{"Q8_0"}), "reused ") > 10);
}

TEST_CASE("a ladder refuses before any work, and a dry run leaves nothing") {
  const Workspace work;
  const Words start = ladder(work);
  check_refusal(work, start + Words{"Q4_0", "Q9_K"}, "the rung 'Q9_K' is no type", 2);
  check_refusal(work, start + Words{"4500000"}, "a size needs a unit", 2);
  check_refusal(work, start + Words{"nan"}, "bits per weight go from 1", 2);
  check_refusal(work, start + Words{"4.50", "4.5bpw"}, "would both be", 2);
  check_refusal(work, start + Words{"5bpw", "1kB"}, "the model takes from");
  check_refusal(work, start + Words{"Q4_0", "--score-ctx-size", "9999"}, "the text has");
  check_refusal(work, start + Words{"Q4_0", "--other", work / "absent.gguf"}, "absent.gguf");
  const auto listing = work.listing();
  const std::string sizes = output_of(start + Words{"Q4_0", "--dry-run"});
  CHECK(work.listing() == listing);

  fs::create_directory(work.out);
  write_file(work.out + "/README.md", "Mine.");
  check_refusal(work, start + Words{"Q4_0"}, "not a card that tileq wrote");
  fs::rename(work.out + "/README.md", work.out + "/scores.json");
  check_refusal(work, start + Words{"Q4_0"}, "not a file of tileq's scores");
  fs::rename(work.out + "/scores.json", work.out + "/kld.svg");
  check_refusal(work, start + Words{"Q4_0"}, "belongs to no card");
  fs::remove(work.out + "/kld.svg");
  const std::string made = work.out + "/model-Q4_0.gguf";
  fs::copy(work.model, made);
  check_refusal(work, start + Words{"Q4_0"}, "does not say that tileq made it");
  fs::remove(made);
  log_of(start + Words{"Q4_0"});
  check_contains(sizes, std::to_string(fs::file_size(made)));
  check_refusal(work, start + Words{"Q4_0", "--other", made}, "model-Q4_0.gguf");
}

TEST_CASE("a donor gives the tensors that would come out the same, and no others") {
  const Workspace work;
  const Words guided = {"quantize", "--imatrix", imatrix_of(work, "64"), work.model};
  const Words changed_rules = {"IQ4_K", "--custom-q", "attn_k=q8_0"};
  output_of(guided + Words{work.out, "IQ4_K"});
  const auto taken = [&](const Words& start, const Words& end) {
    const Outcome with = run_tileq(start + Words{work / "with", "--donor", work.out} + end);
    CHECK(with.out == output_of(start + Words{work / "without"} + end));
    CHECK((read_file(work / "with") == read_file(work / "without")));
    return number_after(with.log, "took over ");
  };
  CHECK(taken(guided, changed_rules) == 14);
  CHECK(taken(guided, {"IQ4_K", "--effort", "0"}) == 0);
  // The embeddings have no importances, and the first attention's do not depend on the context.
  CHECK(taken({"quantize", "--imatrix", imatrix_of(work, "32"), work.model}, {"IQ4_K"}) == 4);
  // The second layer's attention is fitted by what the first layer writes.
  CHECK(taken(guided, {"IQ4_K", "--exclude-weights", "blk.0.ffn_down"}) == 12);

  output_of(guided + Words{work / "edited"} + changed_rules);
  output_of(guided + Words{work.out, "--donor", work.out} + changed_rules);
  CHECK((read_file(work.out) == read_file(work / "edited")));

  const Words again = {"quantize", work.model, work / "again", "IQ4_K", "--donor"};
  check_refusal(work, again + Words{data_path("written-by-0.1.gguf")}, "does not record how");
  std::string bytes = read_file(work.out);
  bytes[bytes.size() - 100] ^= 1;
  write_file(work.out, bytes);
  check_refusal(work, again + Words{work.out}, "checksum");
  // Fresh checksums do not make the changed tensor pass for the fitted one.
  output_of({"quantize", "--ignore-checksums", work.out, work / "changed", "COPY"});
  fs::rename(work / "changed", work.out);
  CHECK(taken(guided, changed_rules) == 15);
}

TEST_CASE("sensitivities serve any target and any rules, but no other imatrix") {
  const Workspace work;
  const Words budget = {"quantize", work.model, work.out, "IQ4_K", "--dry-run", "--target-bpw"};
  const Words kept = {"--sensitivities", work / "kept"};
  check_contains(log_of(budget + Words{"5", "--attn-q-type", "q8_0"} + kept), "measuring each");
  const Outcome reused = run_tileq(budget + Words{"4.5"} + kept);
  CHECK(count_in(reused.log, "measuring each") == 0);
  // Only the estimate tells that no trials are needed.
  const auto plan_in = [](const std::string& out) { return out.substr(0, out.find("The job")); };
  CHECK(plan_in(reused.out) == plan_in(output_of(budget + Words{"4.5"})));
  const std::string imatrix = imatrix_of(work, "64");
  check_refusal(work, budget + Words{"5", "--imatrix", imatrix} + kept, "another imatrix");
  check_refusal(work, budget + Words{"5", "--sensitivities", work.model}, "no sensitivities");
  check_refusal(work, budget + Words{"5", "--sensitivities", work / "no/file"}, "no/file");
}

TEST_CASE("a file tells how its present weights were made") {
  const Workspace work;
  const auto keys_after = [&](const Words& words) {
    output_of(Words{"quantize", "--allow-requantize"} + words);
    return read_gguf(words[1]).metadata;
  };
  const Words first = {work.model, work.out, "Q8_0", "--calibration", calibration_text(work)};
  CHECK(keys_after(first).text("tileq.quantize.method") == "calibration");
  CHECK(keys_after({work.out, work / "b", "COPY"}).text("tileq.quantize.method") == "calibration");
  CHECK(keys_after({work.out, work / "b", "F16"}).find("tileq.quantize.method") == nullptr);
  const Metadata again = keys_after({work.out, work / "b", "Q4_0", "--custom-q", "v\\.w=q5_0"});
  CHECK(again.text("tileq.quantize.method") == "plain");
  CHECK(again.text("tileq.quantize.recipe") ==
        R"(--engine llama.cpp --allow-requantize --custom-q 'v\.w=q5_0' Q4_0)");
  CHECK(again.find("tileq.quantize.calibration.xxh3") == nullptr);
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
