
#include "ggml/gguf.h"
#include "models/mix.h"
#include "models/random_model.h"
#include "quants/engine.h"
#include "tests/cli/command.h"

namespace tileq::test {
namespace {

TEST_SUITE_BEGIN("engines");

// Four queries share a key, and only ffn_down has rows of whole K-quant blocks.
struct OddRows : Workspace {
  OddRows() {
    write_gguf(random_model({.architecture = &architecture_named("llama"),
                             .context = 64,
                             .width = 96,
                             .layers = 2,
                             .feed_forward = 256,
                             .heads = 4,
                             .kv_heads = 1,
                             .head_size = 32},
                            300),
               model);
  }

  // Its last line.
  std::string quantize(std::vector<std::string> words) const {
    const std::string type = words.back();
    words.pop_back();
    words.insert(words.begin(), {"quantize", "--effort", "0"});
    words.insert(words.end(), {model, out, type});
    const std::string table = output_of(words);
    return table.substr(table.find("Runs in"));
  }
  std::string_view type_of(const std::string& role) const {
    return read_gguf(out).tensor("blk.0." + role + ".weight").format->name;
  }
};

constexpr const char* kEverywhere = "Runs in: llama.cpp, ik_llama.cpp, tileq\n";
constexpr const char* kOnlyInLlamaCpp = "Runs in: llama.cpp, tileq\n";
constexpr const char* kOnlyInIk = "Runs in: ik_llama.cpp, tileq\n";

TEST_CASE("llama.cpp's presets keep to its types, and so does any other when it is the engine") {
  const OddRows work;
  std::vector<std::string> presets = {"Q2_K_S", "Q3_K_S", "Q3_K_L", "Q4_K_S", "Q5_K_S",
                                      "IQ3_KL", "IQ2_M",  "IQ3_XS", "IQ3_M"};
  for (const Format* format : coded_formats()) presets.emplace_back(format->name);
  for (const std::string& preset : presets) {
    CAPTURE(preset);
    const bool is_its_own = preset_named(preset).format->is_in_llama_cpp();
    const bool ik_lacks_it = !reads(Engine::kIk, *preset_named(preset).format);
    CHECK(
        (is_its_own ? work.quantize({preset}) : work.quantize({"--engine", "llama.cpp", preset})) ==
        (ik_lacks_it ? kOnlyInLlamaCpp : kEverywhere));
    const ModelData written = read_gguf(work.out);
    CHECK(written.metadata.integer("general.file_type", 0, 999) < 128);
    for (const Tensor& tensor : written.tensors()) CHECK(tensor.format->gguf_id < 128);
  }
}

TEST_CASE("each engine has its own mixes and fallbacks") {
  const OddRows work;
  const auto check = [&](const std::vector<std::string>& words, const char* role, const char* type,
                         const char* engines) {
    CAPTURE(words.back());
    CHECK(work.quantize(words) == engines);
    CHECK(work.type_of(role) == type);
  };
  check({"Q5_K_M"}, "attn_q", "Q5_1", kEverywhere);
  check({"--engine", "ik", "Q5_K_M"}, "attn_q", "Q6_0", kOnlyInIk);
  check({"Q3_K_S"}, "attn_q", "Q4_0", kEverywhere);
  check({"--engine", "ik", "Q3_K_S"}, "attn_q", "IQ4_NL", kEverywhere);
  check({"IQ4_XS"}, "attn_v", "Q5_1", kEverywhere);
  check({"--attn-v-type", "q5_k", "Q8_0"}, "attn_v", "Q5_1", kEverywhere);
  check({"--custom-q", "absent=iq4_k", "Q5_K_M"}, "attn_q", "Q5_1", kEverywhere);
  check({"--custom-q", "ffn_down=iq4_k", "Q5_K_M"}, "ffn_down", "IQ4_K", kOnlyInIk);
  CHECK(work.type_of("attn_q") == "Q6_0");
  for (const auto& [theirs, nearest] : {std::pair{"iq2_k", "Q2_K"},
                                        {"iq3_k", "Q3_K"},
                                        {"iq2_ks", "Q2_K"},
                                        {"iq2_kt", "IQ2_XXS"},
                                        {"iq4_ks", "IQ4_XS"},
                                        {"iq4_k", "Q4_K"},
                                        {"iq5_ks", "Q5_K"},
                                        {"q6_0", "Q6_K"},
                                        {"iq6_k", "Q6_K"}}) {
    check({"--engine", "llama.cpp", "--ffn-down-type", theirs, "Q8_0"}, "ffn_down", nearest,
          kEverywhere);
  }
}

TEST_CASE("a tensor that is left alone becomes floats if llama.cpp lacks its type") {
  const Workspace work;
  output_of({"quantize", "--pure", work.model, work / "ik", "IQ6_K"});
  check_contains(output_of({"quantize", "--allow-requantize", "--leave-output-tensor", work / "ik",
                            work.out, "Q4_0"}),
                 kEverywhere);
  CHECK(read_gguf(work.out).tensor("output.weight").format->name == "F16");
  check_contains(output_of({"quantize", work / "ik", work.out, "COPY"}), kOnlyInIk);
}

TEST_CASE("an overridden key gets the type that engines expect") {
  const Workspace work;
  for (const auto& [key, text, value] : std::vector<std::tuple<std::string, std::string, Value>>{
           {"tokenizer.ggml.eot_token_id", "int:5", Value::u32(5)},
           {"general.sampling.top_k", "int:5", Value::integer(ValueType::kI32, 5)},
           {"llama.attention.causal", "int:1", Value::flag(true)},
           {"own.b", "str:x,y,own.b=str:y,z", Value::text("y,z")},
           {"own.offset", "int:-5", Value::integer(ValueType::kI32, -5)},
           {"llama.rope.freq_base", "int:5", Value::f32(5)},
           {"llama.rope.scaling.factor", "int:5", Value::f32(5)},
           {"tokenizer.ggml.add_bos_token", "int:0", Value::flag(false)}}) {
    output_of({"quantize", "--override-kv", concat(key, '=', text), work.model, work.out, "COPY"});
    const std::string name = key;
    CHECK_MESSAGE(*read_gguf(work.out).metadata.find(key) == value, name);
  }
  check_refusal(
      work,
      {"quantize", "--override-kv", "llama.block_count=float:2", work.model, work.out, "COPY"},
      "the type u32");
  for (const char* key : {"tokenizer.ggml.eot_token_id=float:5",
                          "tokenizer.ggml.eot_token_id=int:-1", "general.name=int:3"})
    check_refusal(work, {"quantize", "--override-kv", key, work.model, work.out, "COPY"},
                  "--override-kv");
}

TEST_CASE("a path in Latin-1 is valid UTF-8 in a file") {
  const Workspace work;
  const std::string text = work / "caf\xE9.txt";
  const std::string imatrix = work / "caf\xE9.gguf";
  fs::copy_file(work.text, text);
  output_of({"imatrix", "-m", work.model, "-f", text, "-c", "64", "-o", imatrix});
  output_of({"quantize", "--imatrix", imatrix, work.model, work.out, "Q4_0"});
  for (const std::string& name : {read_gguf(imatrix).metadata.texts("imatrix.datasets", 1)[0],
                                  read_gguf(work.out).metadata.text("quantize.imatrix.file"),
                                  read_gguf(work.out).metadata.text("quantize.imatrix.dataset")}) {
    check_contains(name, "caf\\xe9");
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace tileq::test
