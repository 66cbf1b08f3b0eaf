#include "models/checkpoint/vocabulary/piece_model.h"

#include <map>

#include "base/mapped_file.h"
#include "base/placeholder.h"
#include "ggml/bytes.h"

namespace tileq {
namespace {

// Field numbers, from sentencepiece_model.proto.
enum ModelField { kPiece = 1, kTrainer = 2, kNormalizer = 3 };
enum PieceField { kText = 1, kScore = 2, kType = 3 };
enum TrainerField { kModelType = 3, kSpaceAsSuffix = 24, kByteFallback = 35 };
enum NormalizerField { kRules = 2, kAddPrefix = 3, kRemoveExtraSpaces = 4, kMarkSpaces = 5 };
constexpr uint64_t kUnigram = 1;
constexpr uint64_t kBpe = 2;

// One of the two is set, as the wire type says.
struct Field {
  uint64_t integer = 0;
  std::string_view bytes{};
};

uint64_t read_varint(ByteReader& reader) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = reader.number<uint8_t>();
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  fail("it is not a SentencePiece model: an integer has over 10 bytes");
}

std::pair<uint64_t, Field> read_field(ByteReader& reader) {
  const uint64_t tag = read_varint(reader);
  switch (tag % 8) {
    case 0:
      return {tag / 8, {.integer = read_varint(reader)}};
    case 1:
      return {tag / 8, {.bytes = reader.take(8)}};
    case 2:
      return {tag / 8, {.bytes = reader.take(read_varint(reader))}};
    case 5:
      return {tag / 8, {.bytes = reader.take(4)}};
    default:
      fail("it is not a SentencePiece model: a field has the wire type ", tag % 8);
  }
}

// The last value of each field.
class Message {
 public:
  void merge(std::string_view bytes) {
    for (ByteReader reader(bytes); reader.remaining() > 0;) {
      const auto [number, field] = read_field(reader);
      fields_[number] = field;
    }
  }
  uint64_t integer(uint64_t number, uint64_t fallback) const {
    return fields_.contains(number) ? fields_.at(number).integer : fallback;
  }
  std::string_view bytes(uint64_t number) const {
    return fields_.contains(number) ? fields_.at(number).bytes : std::string_view();
  }

 private:
  std::map<uint64_t, Field> fields_;
};

PieceModel::Piece parse_piece(std::string_view bytes) {
  Message message;
  message.merge(bytes);
  const std::string_view text = message.bytes(kText);
  const uint64_t type = message.integer(kType, kNormalToken);
  // SentencePiece merges through unused pieces and cuts them up again, which GGUF cannot say.
  if (type < kNormalToken || type > kByteToken || type == kUnusedToken) {
    fail("the piece '", text, "' has the type ", type, ", which is not supported");
  }
  const std::string_view score = message.bytes(kScore);
  return {std::string(text), score.empty() ? 0 : ByteReader(score).number<float>(),
          static_cast<TokenType>(type)};
}

void check_settings(const Message& trainer, const Message& normalizer) {
  if (trainer.integer(kModelType, kUnigram) != kBpe) {
    fail("its model_type is not BPE, the only kind of SentencePiece that tileq has");
  }
  for (const auto& [departs, setting] :
       {std::pair{trainer.integer(kByteFallback, 0) == 0, "byte_fallback=false"},
        {trainer.integer(kSpaceAsSuffix, 0) != 0, "treat_whitespace_as_suffix"},
        {!normalizer.bytes(kRules).empty(), "a normalization rule other than identity"},
        {normalizer.integer(kRemoveExtraSpaces, 1) != 0, "remove_extra_whitespaces"},
        {normalizer.integer(kMarkSpaces, 1) == 0, "escape_whitespaces=false"}}) {
    if (departs) fail("it was trained with ", setting, ", which is not supported");
  }
}

PieceModel parse_model(std::string_view bytes) {
  refuse_placeholder(bytes);
  PieceModel model;
  Message trainer;
  Message normalizer;
  for (ByteReader reader(bytes); reader.remaining() > 0;) {
    const auto [number, field] = read_field(reader);
    if (number == kPiece) model.pieces.push_back(parse_piece(field.bytes));
    if (number == kTrainer) trainer.merge(field.bytes);
    if (number == kNormalizer) normalizer.merge(field.bytes);
    if (std::ssize(model.pieces) > kMaxVocabulary) fail("it has over ", kMaxVocabulary, " pieces");
  }
  if (model.pieces.empty()) fail("it is not a SentencePiece model: it has no pieces");
  check_settings(trainer, normalizer);
  model.space_prefix = normalizer.integer(kAddPrefix, 1) != 0;
  return model;
}

}  // namespace

PieceModel read_piece_model(const std::filesystem::path& path) {
  const MappedFile file(path);
  auto model = concerning(path.string(), [&] { return parse_model(file.text()); });
  file.check_unchanged();
  return model;
}

}  // namespace tileq
