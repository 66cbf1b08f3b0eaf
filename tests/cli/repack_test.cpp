// Interleaved types, as the command writes and reads them.
#include "ggml/bundles.h"
#include "ggml/gguf.h"
#include "quants/interleaved.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("repack");

std::string stored_type(const std::string& path, const std::string& stem) {
  return std::string(read_gguf(path).tensor(stem + ".weight").format->name);
}

int64_t stored_file_type(const std::string& path) {
  return read_gguf(path).metadata.integer("general.file_type", 0, 999);
}

void check_same_weights(const std::string& path, const std::string& other_path) {
  const ModelData model = read_gguf(path);
  const ModelData other = read_gguf(other_path);
  for (const Tensor& tensor : model.tensors()) {
    CAPTURE(tensor.name);
    CHECK((deinterleaved(tensor).read(0, tensor.rows()) ==
           deinterleaved(other.tensor(tensor.name)).read(0, tensor.rows())));
  }
}

// Of no architecture, with noise in these shapes.
void write_shapes(const std::string& path,
                  const std::map<std::string, std::vector<int64_t>>& shapes) {
  ModelData model;
  for (const auto& [stem, shape] : shapes) {
    const int64_t weights = Tensor{stem, nullptr, shape, {}}.weights();
    model.add(tensor_in_memory(stem + ".weight", shape, gaussian(weights, 1)));
  }
  write_gguf(model, path);
}

TEST_CASE("--repack interleaves every type that has a twin, and then gives the same file back") {
  const Workspace work;
  ModelData model;
  model.metadata.set("general.file_type", Value::u32(15));
  for (const Format& format : interleaved_formats()) {
    Tensor stack = random_bits(format_named(format.fallback), 256, 32, format.gguf_id);
    stack.name = concat(format.name, ".weight");
    stack.shape = {256, 16, 2};
    model.add(stack);
  }
  write_gguf(model, work.model);
  output_of({"quantize", "--repack", "-t", "3", work.model, work.out});
  for (const Format& format : interleaved_formats()) {
    CHECK(stored_type(work.out, std::string(format.name)) ==
          (format.interleaving->has_twin() ? format.name : format.fallback));
  }
  CHECK(stored_file_type(work.out) == 214);
  check_same_weights(work.model, work.out);
  check_contains(output_of({"verify", work.out}), "25 match");
  output_of({"quantize", "--repack", work.out, work / "back"});
  CHECK((read_file(work / "back") == read_file(work.model)));
}

TEST_CASE("patterns choose the tensors to repack, and TYPE the way") {
  const Workspace work;
  const std::string plain = work / "plain";
  const std::string part = work / "part";
  output_of({"quantize", "--effort", "0", work.model, plain, "Q8_0"});
  // With nothing to go back from, any TYPE interleaves, as in ik_llama.cpp.
  output_of(
      {"quantize", "--repack", "--repack-pattern", "ffn_up,attn_[kv],embd", plain, part, "Q8_0"});
  CHECK(stored_type(part, "blk.1.ffn_up") == "Q8_0_R8");
  CHECK(stored_type(part, "blk.0.attn_v") == "Q8_0_R8");
  CHECK(stored_type(part, "blk.0.attn_q") == "Q8_0");
  CHECK(stored_type(part, "token_embd") == "Q8_0");
  output_of({"quantize", "--repack", part, work.out, "q8_0"});
  CHECK((read_file(work.out) == read_file(plain)));
  output_of({"quantize", "--repack", part, work.out, "COPY"});
  CHECK(stored_type(work.out, "blk.0.attn_q") == "Q8_0_R8");
  check_contains(run_tileq({"quantize", "--repack", work.out, part, "Q8_0_R8"}).log,
                 "no tensor can be repacked");
  CHECK((read_file(work.out) == read_file(part)));

  const auto scores = [&](const std::string& path) {
    return output_of(
        {"perplexity", "-m", path, "-f", work.text, "-c", "32", "--chunks", "1", "--no-repack"});
  };
  CHECK(scores(work.out) == scores(plain));
  // Naming the twin is no requantizing.
  output_of({"quantize", work.out, part, "Q8_0"});
  CHECK((read_file(part) == read_file(plain)));
}

TEST_CASE("--repack takes no types") {
  const Workspace work;
  const auto check = [&](std::vector<std::string> words, const std::string& cause) {
    words.insert(words.begin(), {"quantize", work.model, work.out});
    check_refusal(work, words, cause, 2);
  };
  check({"--repack", "--custom-q", "attn=q4_0"}, "--repack changes only layouts");
  check({"--repack", "--repack-pattern", "("}, "--repack-pattern");
  check({"--repack-pattern", "attn", "Q4_0"}, "--repack");
  check({"--repack", "Q4_9"}, "unknown type");
}

TEST_CASE("an interleaved type has the weights and the errors of its plain one, however guided") {
  const Workspace work;
  const std::string imatrix = work / "imatrix";
  output_of(
      {"imatrix", "-m", work.model, "-f", work.text, "-c", "32", "--chunks", "1", "-o", imatrix});
  const auto total = [&](const std::string& out, const char* type, const char* threads) {
    const std::string table = output_of({"quantize", "--pure", "--effort", "0", "--imatrix",
                                         imatrix, work.model, out, type, threads});
    const size_t end = table.rfind('%');
    return table.substr(end - 5, 5);
  };
  CHECK(total(work.out, "iq4_ks_r4", "3") == total(work / "plain", "IQ4_KS", "1"));
  check_same_weights(work.out, work / "plain");
  CHECK(stored_type(work.out, "blk.0.attn_q") == "IQ4_KS_R4");
  CHECK(stored_file_type(work.out) == 345);
}

TEST_CASE("every interleaved type is a preset and a rule's type, and has its mix") {
  const Workspace work;
  write_shapes(work / "one", {{"blk.0.ffn_up", {256, 16}}});
  for (const Format& format : interleaved_formats()) {
    const std::string name(format.name);
    check_contains(output_of({"quantize", "--dry-run", work / "one", work.out, name}), name);
  }
  const auto types = [&](const char* preset, const std::string& stem) {
    const std::string plan = output_of(
        {"quantize", "--dry-run", "--custom-q", "attn_q=q6_k_r4", work.model, work.out, preset});
    const size_t line = plan.find(" " + stem + ".weight");
    return plan.substr(line, plan.find('\n', line) - line);
  };
  check_contains(types("IQ4_KS_R4", "blk.0.attn_v"), " IQ5_K_R4 ");
  check_contains(types("IQ4_K_R4", "blk.0.attn_v"), " IQ5_K ");
  check_contains(types("IQ2_M_R4", "blk.0.attn_k"), " IQ2_S_R4 ");
  check_contains(types("IQ2_K_R4", "blk.0.attn_output"), " IQ3_K_R4 ");
  check_contains(types("Q4_0", "blk.0.attn_q"), " Q6_K_R4 ");
}

TEST_CASE("a tensor that ik_llama.cpp could not run interleaved falls back, and the log says why") {
  const Workspace work;
  write_shapes(work.model, {{"token_embd", {256, 16}},
                            {"fits", {256, 8, 2}},
                            {"experts", {256, 2, 4}},
                            {"twelve", {256, 12}},
                            {"narrow", {96, 8}}});
  const Outcome outcome = run_tileq({"quantize", "--pure", work.model, work.out, "Q4_K_R4"});
  CHECK(stored_type(work.out, "fits") == "Q4_K_R4");
  for (const char* stem : {"token_embd", "experts", "twelve"})
    CHECK(stored_type(work.out, stem) == "Q4_K");
  CHECK(stored_type(work.out, "narrow") == "Q5_0");
  check_contains(outcome.log, "embeddings are never interleaved, so Q4_K is used");
  check_contains(outcome.log, "a multiple of 8 rows for Q4_K_R4, not 12, so Q4_K is used");
  const std::string log =
      run_tileq({"quantize", "--dry-run", "--pure", work.model, work.out, "IQ1_S_R4"}).log;
  check_contains(log, "a multiple of 128 columns for IQ1_S_R4, not 96, so IQ4_NL is used");
  check_contains(log, "a multiple of 4 rows for IQ1_S_R4, not 2, so IQ1_S is used");
}

TEST_CASE("a budget that is smaller than any plain type allows takes IQ1_S_R4") {
  const Workspace work;
  const auto quantize = [&](const char* type) {
    return run_tileq({"quantize", "--token-embedding-type", "iq1_s", "--target-bpw", "1.587",
                      work.model, work.out, type});
  };
  check_contains(quantize("IQ1_KT").log, "the model takes from");
  const Outcome outcome = quantize("IQ1_S_R4");
  REQUIRE_MESSAGE(outcome.status == 0, outcome.log);
  CHECK(stored_type(work.out, "blk.0.ffn_down") == "IQ1_S_R4");
  CHECK(!output_of({"generate", "-m", work.out, "-p", "Once", "-n", "2"}).empty());
}

TEST_CASE("a tensor that is not whole bundles is listed and copied, but not decoded") {
  const Workspace work;
  ModelData model;
  model.add(tensor_in_memory("odd.weight", format_named("Q4_0_R8"), {32, 3},
                             std::vector<uint8_t>(54, 0xFF)));
  write_gguf(model, work.model);
  check_contains(output_of({"inspect", work.model}), "Q4_0_R8");
  check_contains(output_of({"verify", work.model}), "but for the values of 1");
  const std::string cause = "odd.weight has 3 rows, but Q4_0_R8 needs a multiple of 8";
  check_refusal(work, {"quantize", work.model, work.out, "Q4_0"}, cause);
  check_refusal(work, {"dump", work.model, "odd.weight", work.out}, cause);
  output_of({"quantize", work.model, work.out, "COPY"});
  CHECK((read_file(work.out) == read_file(work.model)));
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
