#include "tests/fuzz/targets.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/backend.h"
#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "models/checkpoint/card/model_card.h"
#include "models/checkpoint/checkpoint.h"
#include "models/checkpoint/generation_config.h"
#include "models/checkpoint/vocabulary/vocabulary.h"
#include "models/context.h"
#include "models/tokenizer/tokenizer.h"
#include "pipeline/calibrate/imatrix.h"
#include "pipeline/evaluate/logits_file.h"
#include "pipeline/quantize/quantize.h"
#include "tests/support.h"

namespace tileq::test::fuzz {
namespace {

// A broken property is no refusal.
void expect(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

fs::path saved(const Folder& folder, std::string_view bytes) {
  write_file(folder / "input", bytes);
  return folder / "input";
}

void use_tokenizer(const Metadata& metadata, const std::string& text) {
  const Tokenizer tokenizer(metadata);
  for (const bool special : {true, false}) {
    for (const int32_t id : tokenizer.encode(text, {.parse_special = special})) {
      expect(id >= 0 && id < tokenizer.size(), "ids are in the vocabulary");
      tokenizer.decode(id, special);
    }
  }
}

void read_values(const Value& value) {
  if (value.type() != ValueType::kArray) return static_cast<void>(value.scalar());
  for (const Value& element : value.elements(16)) read_values(element);
}

void run_gguf(std::string_view input) {
  const Folder folder;
  const size_t cut = input.find(kNextShard);
  write_file(shard_path(folder / "input", 0, 2), input.substr(0, cut));
  if (cut != std::string_view::npos)
    write_file(shard_path(folder / "input", 1, 2), input.substr(cut + kNextShard.size()));
  const ModelData model = read_gguf(shard_path(folder / "input", 0, 2));
  for (const auto& entry : model.metadata.entries()) read_values(entry.second);
  refusal([&] { verify_tensors(model); });
  if (model.metadata.find("tokenizer.ggml.tokens") != nullptr) {
    refusal([&] { use_tokenizer(model.metadata, "the <|endoftext|> 12 é"); });
  }
  write_gguf(model, folder / "copy");
  expect(refusal([&] { read_gguf(folder / "copy"); }) == "accepted", "what is written can be read");
  const Quantization quantized(model, {.preset = preset_named("Q4_K_M"), .allow_requantize = true},
                               {.effort = 0});
  for (const Tensor& tensor : quantized.result().tensors()) tensor.read(tensor.rows() - 1, 1);
}

void save_files(const Folder& folder, const Bundle& files) {
  for (const char* name :
       {"config.json", "quantize_config.json", "model.safetensors", "model.safetensors.index.json",
        "shard", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json",
        "special_tokens_map.json", "vocab.json", "merges.txt", "chat_template.json",
        "generation_config.json", "README.md"}) {
    if (files.contains(name)) write_file(folder / name, files.at(name));
  }
}

// The weights would drown all else, so they come from a fixture. The input has their header, and
// "@OFFSET" parts that overwrite some.
std::string safetensors_of(Bundle& files) {
  const fs::path fixture = data_path(files["fixture"]) / "model.safetensors";
  if (files["fixture"].find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-/") !=
          std::string::npos ||
      files["fixture"].starts_with('/') || files["fixture"].size() > 64) {
    fail("that is no fixture");
  }
  std::string data = read_file(fixture);
  data.erase(0, 8 + load_as<uint64_t>(data.data()));
  for (const auto& [name, bytes] : files) {
    if (!name.starts_with('@')) continue;
    const size_t at = std::min<size_t>(std::strtoull(name.c_str() + 1, nullptr, 10), data.size());
    bytes.copy(data.data() + at, data.size() - at);
  }
  std::string whole;
  append_text(whole, files["header"]);
  return whole + data;
}

void run_checkpoint(std::string_view input) {
  const Folder folder;
  Bundle files = unbundled(input);
  const bool is_sharded = files.contains("model.safetensors.index.json");
  files.emplace(is_sharded ? "shard" : "model.safetensors", safetensors_of(files));
  save_files(folder, files);
  const ModelData model = open_model(folder / "", Need::kWeights);
  for (const Tensor& tensor : model.tensors()) {
    for (const int64_t row : {int64_t{0}, tensor.rows() - 1}) tensor.decode(row, 1);
  }
}

void run_imatrix(std::string_view input) {
  const Folder folder;
  Imatrix imatrix = read_imatrix(saved(folder, input));
  const Imatrix same = imatrix;
  imatrix.merge(same);
  coverage_report(imatrix.coverage());
  for (const auto& [name, entry] : imatrix.entries) {
    const Tensor tensor{name, &format_named("F32"), {std::ssize(entry.sums), 1}, {}};
    refusal([&] { imatrix.importance(tensor); });
  }
  for (const ImatrixForm form : {ImatrixForm::kLegacy, ImatrixForm::kGguf}) {
    write_imatrix(imatrix, folder / "copy", form);
    expect(refusal([&] { read_imatrix(folder / "copy"); }) == "accepted",
           "what is written can be read");
  }
}

void run_logits(std::string_view input) {
  const Folder folder;
  const LogitsReader reader(saved(folder, input));
  const Chunks& chunks = reader.chunks();
  chunks.inputs(chunks.count() - 1, 0);
  for (int64_t record = 0; record < chunks.count() * chunks.scored(); ++record) {
    expect(std::ranges::max(reader.read(record).log_probabilities) < 0.1F,
           "probabilities are at most 1");
  }
}

void run_tokenizer(std::string_view input) {
  const Folder folder;
  Bundle files = unbundled(input);
  save_files(folder, files);
  ModelData model;
  model.metadata.set("general.architecture", Value::text("llama"));
  model.add({"token_embd.weight", &format_named("F32"), {1, 384}, {}});
  model.metadata.set("general.name", Value::text("tiny-1b7-chat"));
  const Json config = {{"eos_token_id", 2}};
  import_vocabulary(folder / "", config, {},
                    read_generation_config(folder / "", config, model).stop_ids, Need::kWholeFile,
                    model);
  import_model_card(folder / "", config, model);
  use_tokenizer(model.metadata, files["text"]);
}

std::vector<int32_t> narrow_integers(const Json& list) {
  std::vector<int32_t> numbers;
  for (const Json& number : list) numbers.push_back(static_cast<int32_t>(integer_of(number)));
  return numbers;
}

Value value_of(const Json& json) {
  if (json.is_string()) return Value::text(json.get<std::string>());
  if (json.is_number_float()) return Value::f32(std::clamp(json.get<double>(), -3e38, 3e38));
  if (json.is_number()) return Value::integer(ValueType::kI64, json.get<int64_t>());
  return json.is_boolean() ? Value::flag(json.get<bool>()) : Value::array(narrow_integers(json));
}

// A model is described in JSON, so that its keys and its tensors can change apart.
ModelData described_model(const Json& json) {
  constexpr int64_t kMostWeights = 1 << 18;
  ModelData model;
  for (const auto& entry : json.at("keys").items())
    model.metadata.set(entry.key(), value_of(entry.value()));
  for (const auto& entry : json.at("tensors").items()) {
    const Format* format = &format_named(required<std::string>(entry.value(), "type"));
    Tensor tensor{entry.key(), format, required<std::vector<int64_t>>(entry.value(), "shape"), {}};
    check_shape(tensor);
    if (tensor.weights() > kMostWeights - model.weights()) fail("the model is too large to fuzz");
    // In any format, these bytes are finite and mostly positive.
    tensor.read_rows = [stride = tensor.row_bytes()](int64_t first, int64_t count, uint8_t* out) {
      for (int64_t r = 0; r < count; ++r)
        std::memset(out + r * stride, static_cast<int>(0x31 + (first + r) % 11), stride);
    };
    model.add(std::move(tensor));
  }
  return model;
}

void run_model(std::string_view input) {
  const auto [data, tokens, is_exact] = concerning_json("input", [&] {
    const Json json = parse_json(input);
    return std::tuple(described_model(json), narrow_integers(json.at("tokens")),
                      json.at("exact").get<bool>());
  });
  const auto backend = cpu::make_backend(
      {.threads = 1, .precision = is_exact ? Precision::kExact : Precision::kFast});
  Context(data, *backend, {9, 2, 16}).evaluate(tokens, 0, std::min<int64_t>(3, std::ssize(tokens)));
}

}  // namespace

const std::vector<Target>& targets() {
  static const std::vector<Target> all = {{"gguf", run_gguf, gguf_seeds, false},
                                          {"checkpoint", run_checkpoint, checkpoint_seeds, true},
                                          {"imatrix", run_imatrix, imatrix_seeds, false},
                                          {"logits", run_logits, logits_seeds, false},
                                          {"tokenizer", run_tokenizer, tokenizer_seeds, true},
                                          {"model", run_model, model_seeds, true}};
  return all;
}

}  // namespace tileq::test::fuzz
