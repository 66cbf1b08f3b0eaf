#include <random>

#include <nlohmann/json.hpp>

#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "pipeline/calibrate/imatrix.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("quantizing");

// A byte is a token.
std::string long_text(const Workspace& work) {
  std::mt19937 engine(1);
  std::string text(16500, ' ');
  for (char& c : text) c = "This line of text.0123\n"[engine() % 23];
  write_file(work / "long.txt", text + text.substr(0, 1000));
  return work / "long.txt";
}

nlohmann::json compared(const Workspace& work, const std::vector<std::string>& quants) {
  std::vector<std::string> arguments = {"compare", "-f", work.text, "-c",
                                        "64",      "-o", "json",    work.model};
  arguments.insert(arguments.end(), quants.begin(), quants.end());
  return nlohmann::json::parse(output_of(arguments));
}

TEST_CASE(
    "imatrices of parts merge into that of the whole, and either form gives the same tensors") {
  const Workspace work;
  const auto collect = [&](const std::string& name, const std::vector<std::string>& more) {
    std::vector<std::string> arguments = {"imatrix", "-m", work.model, "-f",       work.text,
                                          "-c",      "64", "-o",       work / name};
    arguments.insert(arguments.end(), more.begin(), more.end());
    return output_of(arguments);
  };
  const double perplexity = number_after(
      output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "64"}), "PPL = ");
  CHECK(number_after(collect("whole.gguf", {}), "PPL = ") == doctest::Approx(perplexity));
  collect("first.gguf", {"--chunks", "1"});
  collect("rest.gguf", {"--chunk", "1", "--no-ppl"});
  output_of({"imatrix", "--in-file", work / "first.gguf", "--in-file", work / "rest.gguf", "-o",
             work / "merged.dat"});
  const Imatrix whole = read_imatrix(work / "whole.gguf");
  const Imatrix merged = read_imatrix(work / "merged.dat");
  CHECK(whole.entries.size() == 14);
  CHECK(merged.chunks == whole.chunks);
  CHECK_FALSE(read_file(work / "merged.dat").starts_with("GGUF"));
  for (const auto& [name, entry] : whole.entries)
    CHECK(relative_difference(merged.entries.at(name).means(), entry.means()) < 1e-6);

  output_of({"imatrix", "--in-file", work / "merged.dat", "-o", work / "again", "--output-format",
             "gguf"});
  output_of({"quantize", "--imatrix", work / "merged.dat", "--hide-imatrix", work.model, work / "a",
             "IQ4_K"});
  output_of(
      {"quantize", "--imatrix", work / "again", "--hide-imatrix", work.model, work / "b", "IQ4_K"});
  CHECK((read_file(work / "a") == read_file(work / "b")));

  const Outcome partly = run_tileq({"quantize", "--imatrix", work / "again", "--exclude-weights",
                                    "ffn_down", work.model, work.out, "IQ4_K"});
  check_contains(partly.log, "no entry for blk.0.ffn_down.weight and 1 more");
  output_of({"quantize", work.model, work / "plain", "IQ4_K"});
  const auto row = [&](const char* file, const char* tensor) {
    return read_gguf(work / file).tensor(tensor).read(0, 8);
  };
  CHECK(row("out", "blk.0.ffn_down.weight") == row("plain", "blk.0.ffn_down.weight"));
  CHECK(row("out", "blk.0.ffn_up.weight") == row("a", "blk.0.ffn_up.weight"));
  CHECK(row("out", "blk.0.ffn_up.weight") != row("plain", "blk.0.ffn_up.weight"));
  CHECK(read_gguf(work.out).metadata.integer("quantize.imatrix.entries_count", 0, 99) == 12);
}

TEST_CASE("a dry run gives reasons and the exact size, and writes nothing") {
  const Workspace work;
  write_file(work / "rules", "\xEF\xBB\xBF# Keys\r\nattn_k=iq5_ks # Old Mac\rabsent=q8_0");
  std::vector<std::string> arguments = {"quantize",
                                        "--custom-q",
                                        "blk\\.1\\.attn_k=q2_K",
                                        "--tensor-type-file",
                                        work / "rules",
                                        "--ffn-up-type",
                                        "q5_1",
                                        "--leave-output-tensor",
                                        "--override-kv",
                                        "general.name=str:a=b:c",
                                        "--override-kv",
                                        "llama.context_length=int:128",
                                        work.model,
                                        "iq4_k",
                                        "1",
                                        "--dry-run"};
  const auto listing = work.listing();
  const Outcome dry = run_tileq(arguments);
  CHECK(work.listing() == listing);
  check_contains(dry.log, "warning: the rule absent=q8_0 matches no tensor");
  for (const char* reason : {"the rule attn_k=iq5_ks", "the IQ4_K mix", "--ffn-up-type",
                             "--leave-output-tensor", "never quantized"}) {
    check_contains(dry.out, reason);
  }
  arguments.pop_back();
  output_of(arguments);
  const fs::path out = work / "ggml-model-IQ4_K.gguf";
  CHECK(number_after(dry.out, "File size: ") == static_cast<double>(fs::file_size(out)));
  const ModelData written = read_gguf(out);
  CHECK(written.tensor("blk.1.attn_k.weight").format->name == "Q2_K");
  CHECK(written.metadata.text("general.name") == "a=b:c");
  CHECK(*written.metadata.find("llama.context_length") == Value::u32(128));
}

TEST_CASE("a warning of too little text goes by the longest row that is multiplied") {
  // Latent attention's heads take 160 values together, but no row is as long.
  const Workspace work;
  const Outcome planned = run_tileq({"quantize", "--dry-run", "--calibration", long_text(work),
                                     data_path("families/deepseek-v3"), work.out, "Q4_0"});
  check_contains(planned.log, "thin calibration for rows of 64;");
}

TEST_CASE(
    "calibration and a budget beat the plain mix of the same size, and the recipe repeats them") {
  const Workspace work;
  const std::string text = long_text(work);
  output_of({"quantize", work.model, work / "plain", "IQ4_K"});
  const auto size = fs::file_size(work / "plain");
  const Outcome chosen = run_tileq({"quantize", "--calibration", text, "--target-size",
                                    std::to_string(size), work.model, work.out, "IQ4_K"});
  REQUIRE_MESSAGE(chosen.status == 0, chosen.log);
  check_contains(chosen.log, "thin calibration");
  CHECK(fs::file_size(work.out) <= size);
  CHECK(100 * fs::file_size(work.out) >= 99 * size);
  const auto records = compared(work, {work / "plain", work.out});
  CHECK(records[2]["kld"] < 0.5 * records[1]["kld"].get<double>());

  const size_t quote = chosen.out.find('\'') + 1;
  const std::string recipe = chosen.out.substr(quote, chosen.out.find('\'', quote) - quote);
  output_of({"quantize", "--calibration", text, "--custom-q", recipe, "-t", "3", work.model,
             work / "again", "IQ4_K"});
  const auto checksums = [](const std::string& path) {
    return read_gguf(path).metadata.texts(kChecksumsKey, kMaxTensors);
  };
  CHECK(checksums(work / "again") == checksums(work.out));
}

TEST_CASE(
    "a budget needs no text, leaves pinned tensors alone, and keeps to llama.cpp's types if TYPE "
    "does") {
  const Workspace work;
  output_of(
      {"quantize", "--target-bpw", "5", "--attn-v-type", "q8_0", work.model, work.out, "Q4_K_M"});
  const ModelData written = read_gguf(work.out);
  const double bits =
      8.0 * static_cast<double>(written.bytes()) / static_cast<double>(written.weights());
  CHECK(bits <= 5);
  CHECK(bits >= 4.95);
  CHECK(written.tensor("blk.0.attn_v.weight").format->name == "Q8_0");
  for (const Tensor& tensor : written.tensors()) CHECK(tensor.format->is_in_llama_cpp());
}

TEST_CASE("a stopped quantize says how to go on") {
  const Workspace work;
  const std::vector<std::string> arguments = {"quantize", "--resume", "--effort", "3",   "-t",
                                              "1",        work.model, work.out,   "Q2_K"};
  // The first line of progress comes after the first tensor, and meets a closed pipe.
  const std::string stop =
      R"(TILEQ_ISA=scalar bash -c '"$0" "$@" 2> >(sed /^reused/q >/dev/null)')";
  CHECK(run_tileq(arguments, stop).status != 0);
  REQUIRE(fs::exists(work.out + ".tileq-partial"));
  CHECK_FALSE(fs::exists(work.out));
  CHECK(number_after(run_tileq(arguments).log, "reused ") >= 1);
  CHECK_FALSE(fs::exists(work.out + ".tileq-partial"));
  check_contains(output_of({"verify", work.out}), "21 match");
}

TEST_CASE("compare agrees with the two passes of perplexity, and keeps names as text") {
  const Workspace work;
  const std::string quant = work / "<a|b&>.gguf";
  output_of({"quantize", work.model, quant, "Q3_K_S"});
  output_of({"perplexity", "-m", work.model, "-f", work.text, "-c", "64", "--kl-divergence-base",
             work.out});
  const std::string report = output_of({"perplexity", "-m", quant, "--kl-divergence-base", work.out,
                                        "--kl-divergence", "--precision", "exact"});
  const std::string table =
      output_of({"compare", work.model, quant, work.model, "-f", work.text, "-c", "64", "-ub", "20",
                 "--json", work / "json", "--svg", work / "svg"});
  const auto records = nlohmann::json::parse(read_file(work / "json"));
  const auto same = [&](const nlohmann::json& value, const char* label, double factor = 1) {
    CHECK(value.get<double>() * factor ==
          doctest::Approx(number_after(report, label)).epsilon(1e-3).scale(0));
  };
  same(records[0]["perplexity"], "Mean PPL(base)                :");
  same(records[1]["perplexity"], "Mean PPL(Q)                   :");
  same(records[1]["kld"], "Mean    KLD:");
  same(records[1]["kld_p99"], "99.0%   KLD:");
  same(records[1]["same_top"], "Same top p:", 100);
  CHECK(records[1]["bytes"] == fs::file_size(quant));
  CHECK(std::abs(records[2]["kld"].get<double>()) < 1e-6);
  CHECK(number_after(report, "Mean PPL(Q)-PPL(base)         :") ==
        doctest::Approx(records[1]["perplexity"].get<double>() -
                        records[0]["perplexity"].get<double>())
            .epsilon(0.01));
  CHECK(number_after(report, "Cor(ln(PPL(Q)), ln(PPL(base))):") > 90);
  CHECK(number_after(report, "Minimum Δp:") < number_after(report, "Median  Δp:"));
  CHECK(number_after(report, "Median  Δp:") < number_after(report, "Maximum Δp:"));
  check_contains(table, "a\\|b");
  check_contains(read_file(work / "svg"), "&lt;a|b&amp;&gt;</text>");
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
