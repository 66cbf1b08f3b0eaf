#include "models/checkpoint/vocabulary/piece_model.h"

#include <protozero/pbf_reader.hpp>

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/placeholder.h"

namespace tileq {
namespace {

using Reader = protozero::pbf_reader;

constexpr uint32_t integer_field(uint32_t number) {
  return protozero::tag_and_type(number, protozero::pbf_wire_type::varint);
}
constexpr uint32_t bytes_field(uint32_t number) {
  return protozero::tag_and_type(number, protozero::pbf_wire_type::length_delimited);
}

// From sentencepiece_model.proto.
constexpr uint32_t kPiece = bytes_field(1);
constexpr uint32_t kTrainer = bytes_field(2);
constexpr uint32_t kNormalizer = bytes_field(3);
constexpr uint32_t kText = bytes_field(1);
constexpr uint32_t kScore = protozero::tag_and_type(2U, protozero::pbf_wire_type::fixed32);
constexpr uint32_t kType = integer_field(3);
constexpr uint32_t kModelType = integer_field(3);
constexpr uint32_t kSpaceAsSuffix = integer_field(24);
constexpr uint32_t kByteFallback = integer_field(35);
constexpr uint32_t kNormalization = bytes_field(2);
constexpr uint32_t kAddPrefix = integer_field(3);
constexpr uint32_t kRemoveExtraSpaces = integer_field(4);
constexpr uint32_t kMarkSpaces = integer_field(5);
constexpr uint64_t kUnigram = 1;
constexpr uint64_t kBpe = 2;

// The last value of a field, or for one of bytes, their number.
uint64_t setting(const std::string& message, uint32_t field, uint64_t fallback) {
  for (Reader reader(message); reader.next();) {
    if (reader.tag_and_type() != field) {
      reader.skip();
    } else {
      fallback = reader.has_wire_type(protozero::pbf_wire_type::varint) ? reader.get_uint64()
                                                                        : reader.get_view().size();
    }
  }
  return fallback;
}

PieceModel::Piece parse_piece(Reader reader) {
  PieceModel::Piece piece;
  uint64_t type = kNormalToken;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case kText:
        piece.text = reader.get_string();
        break;
      case kScore:
        piece.score = reader.get_float();
        break;
      case kType:
        type = reader.get_uint64();
        break;
      default:
        reader.skip();
    }
  }
  // SentencePiece merges through unused pieces and cuts them up again, which GGUF cannot say.
  if (type < kNormalToken || type > kByteToken || type == kUnusedToken) {
    fail("the piece '", piece.text, "' has the type ", type, ", which is not supported");
  }
  piece.type = static_cast<TokenType>(type);
  return piece;
}

void check_settings(const std::string& trainer, const std::string& normalizer) {
  if (setting(trainer, kModelType, kUnigram) != kBpe) {
    fail("its model_type is not BPE, the only kind of SentencePiece that tileq has");
  }
  for (const auto& [departs, name] :
       {std::pair{setting(trainer, kByteFallback, 0) == 0, "byte_fallback=false"},
        {setting(trainer, kSpaceAsSuffix, 0) != 0, "treat_whitespace_as_suffix"},
        {setting(normalizer, kNormalization, 0) != 0, "a normalization rule other than identity"},
        {setting(normalizer, kRemoveExtraSpaces, 1) != 0, "remove_extra_whitespaces"},
        {setting(normalizer, kMarkSpaces, 1) == 0, "escape_whitespaces=false"}}) {
    if (departs) fail("it was trained with ", name, ", which is not supported");
  }
}

PieceModel parse_model(std::string_view bytes) {
  PieceModel model;
  // Messages that come again are merged, which is the same as joining their bytes.
  std::string trainer;
  std::string normalizer;
  for (Reader reader(bytes.data(), bytes.size()); reader.next();) {
    switch (reader.tag_and_type()) {
      case kPiece:
        model.pieces.push_back(parse_piece(reader.get_message()));
        break;
      case kTrainer:
        trainer += reader.get_string();
        break;
      case kNormalizer:
        normalizer += reader.get_string();
        break;
      default:
        reader.skip();
    }
    if (std::ssize(model.pieces) > kMaxVocabulary) fail("it has over ", kMaxVocabulary, " pieces");
  }
  if (model.pieces.empty()) fail("it is not a SentencePiece model: it has no pieces");
  check_settings(trainer, normalizer);
  model.space_prefix = setting(normalizer, kAddPrefix, 1) != 0;
  return model;
}

}  // namespace

PieceModel read_piece_model(const std::filesystem::path& path) {
  const MappedFile file(path);
  auto model = concerning(path.string(), [&] {
    refuse_placeholder(file.text());
    try {
      return parse_model(file.text());
    } catch (const protozero::end_of_buffer_exception&) {
      fail("the file is cut short, or is not a SentencePiece model");
    } catch (const protozero::varint_too_long_exception&) {
      fail("it is not a SentencePiece model: an integer has over 10 bytes");
    } catch (const protozero::exception& error) {
      fail("it is not a SentencePiece model: ", error.what());
    }
  });
  file.check_unchanged();
  return model;
}

}  // namespace tileq
