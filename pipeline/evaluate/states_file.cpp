#include "pipeline/evaluate/states_file.h"

#include "ggml/checksums.h"
#include "ggml/gguf.h"
#include "models/model_graph.h"
#include "pipeline/model_hashes.h"
#include "quants/encode.h"

namespace tileq {
namespace {

constexpr const char* kStatesType = "hidden states";
constexpr const char* kModelKey = "tileq.states.model";
constexpr const char* kRowsKey = "tileq.states.rows";
constexpr const char* kHeadKey = "tileq.states.head";
constexpr const char* kOverridesKey = "tileq.states.overrides";
constexpr const char* kSettingsKey = "tileq.states.settings";
constexpr const char* kContextKey = "tileq.states.context";
constexpr const char* kTokensKey = "tileq.states.tokens";
constexpr const char* kStatesTensor = "states";

const Tensor& output_matrix(const ModelData& model) {
  return model.tensor(model.find("output.weight") != nullptr ? "output.weight"
                                                             : "token_embd.weight");
}

std::string head_checksum(const ModelData& model) {
  const Tensor& matrix = output_matrix(model);
  Hasher hasher(matrix);
  hasher.add_rows(matrix, 0, matrix.rows());
  return hash_text(hasher.hash());
}

}  // namespace

bool is_states_file(const std::filesystem::path& path) {
  return MappedFile(path).text().starts_with("GGUF") &&
         read_gguf(path).metadata.find(kModelKey) != nullptr;
}

int64_t states_file_bytes(const Chunks& chunks, int64_t width) {
  if (std::ssize(chunks.tokens) > kMaxArrayNumbers)
    fail("a file of hidden states can hold a text of at most ", kMaxArrayNumbers, " tokens");
  return chunks.count() * (4 * chunks.context + 2 * chunks.scored() * width);
}

void write_states_file(const std::filesystem::path& path, const Chunks& chunks,
                       const ChunkStates& states, const ModelData& model,
                       const StatesOrigin& origin) {
  const std::string& model_path = origin.model_path;
  ModelData file;
  file.files = model.files;
  Metadata& keys = file.metadata;
  keys.set("general.type", Value::text(kStatesType));
  keys.set(kModelKey, Value::text(std::filesystem::exists(model_path)
                                      ? std::filesystem::absolute(model_path).string()
                                      : model_path));
  keys.set(kRowsKey, Value::text(hash_text(sampled_hash(model))));
  keys.set(kHeadKey, Value::text(head_checksum(model)));
  if (!origin.overrides.empty()) keys.set(kOverridesKey, Value::array(origin.overrides));
  keys.set(kSettingsKey, Value::text(origin.settings));
  keys.set(kContextKey, Value::u32(chunks.context));
  keys.set(kTokensKey, Value::array(chunks.tokens));

  const Format& format = format_named("F16");
  const int64_t width = output_matrix(model).columns();
  const int64_t scored = chunks.scored();
  const auto read = [&](int64_t first, int64_t count, uint8_t* out) {
    for (int64_t row = first; row < first + count;) {
      const int64_t rows = std::min(first + count - row, scored - row % scored);
      const std::vector<float> own = states(row / scored);
      concerning("the hidden states", [&] {
        Encoder(format, width)
            .encode(std::span(own).subspan(row % scored * width, rows * width),
                    out + (row - first) * format.row_bytes(width), row);
      });
      row += rows;
    }
  };
  file.add({kStatesTensor, &format, {width, chunks.count() * scored}, read});
  write_gguf(file, path);
}

StatesFile::StatesFile(const std::filesystem::path& path) : path_(path), file_(read_gguf(path)) {
  concerning(path_, [&] {
    const Metadata& keys = file_.metadata;
    if (keys.find(kModelKey) == nullptr) fail("it is not a KL divergence base file");
    origin_ = {keys.text(kModelKey), {}, keys.text(kSettingsKey)};
    if (keys.find(kOverridesKey) != nullptr)
      origin_.overrides = keys.texts(kOverridesKey, kMaxKeys);
    chunks_.context = keys.integer(kContextKey, kMinChunkTokens, kMaxContext);
    for (const int64_t token : keys.integers(kTokensKey, kMaxArrayNumbers))
      chunks_.tokens.push_back(static_cast<int32_t>(token));
    if (file_.tensor(kStatesTensor).rows() != chunks_.count() * chunks_.scored())
      fail("it is damaged: its hidden states are not as many as its scored tokens");
    if (const auto problems = verify_checksums(file_).problems; !problems.empty())
      fail(problems[0]);
  });
}

void StatesFile::check_model(const ModelData& model) const {
  if (file_.metadata.text(kRowsKey) != hash_text(sampled_hash(model)) ||
      file_.metadata.text(kHeadKey) != head_checksum(model) ||
      file_.tensor(kStatesTensor).columns() != output_matrix(model).columns()) {
    fail(path_, " holds the hidden states of another model, which was at ", origin_.model_path);
  }
}

ChunkStates StatesFile::states() const {
  return [tensor = file_.tensor(kStatesTensor), scored = chunks_.scored()](int64_t chunk) {
    return tensor.decode(chunk * scored, scored);
  };
}

}  // namespace tileq
