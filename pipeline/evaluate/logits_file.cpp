#include "pipeline/evaluate/logits_file.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "base/placeholder.h"
#include "ggml/bytes.h"

namespace tileq {
namespace {

constexpr std::string_view kSignature = "_logits_";
constexpr float kWindow = 24;
constexpr int64_t kCodesAt = 2 * sizeof(float);

int64_t header_bytes(int64_t tokens) {
  return std::ssize(kSignature) + (3 + tokens) * int64_t{sizeof(int32_t)};
}
int64_t record_bytes(int64_t vocabulary) {
  return kCodesAt + round_up(vocabulary, 2) * int64_t{sizeof(uint16_t)};
}

bool sums_to_one(std::span<const float> log_probabilities) {
  constexpr float kPeerFloor = -16;  // llama.cpp raises the smaller ones, which are thus unknown.
  constexpr double kRounding = 2e-3;
  double known = 0;
  double unknown = 0;
  for (const float value : log_probabilities) {
    if (value > kPeerFloor) {
      known += std::exp(value);
    } else {
      ++unknown;
    }
  }
  return known < 1 + kRounding && known + unknown * std::exp(kPeerFloor) > 1 - kRounding;
}

}  // namespace

int64_t logits_file_bytes(const Chunks& chunks, int64_t vocabulary) {
  return header_bytes(std::ssize(chunks.tokens)) +
         checked_product(chunks.count() * chunks.scored(), record_bytes(vocabulary));
}

bool is_logits_file(const std::filesystem::path& path) {
  return MappedFile(path).text().starts_with(kSignature);
}

LogitsWriter::LogitsWriter(const std::filesystem::path& path, const Chunks& chunks,
                           int64_t vocabulary, std::span<const std::filesystem::path> inputs)
    : records_at_(header_bytes(std::ssize(chunks.tokens))),
      file_(path, logits_file_bytes(chunks, vocabulary), inputs) {
  std::string header(kSignature);
  for (const int64_t size : {chunks.context, vocabulary, chunks.count()}) {
    append_number(header, static_cast<int32_t>(size));
  }
  for (const int32_t token : chunks.tokens) append_number(header, token);
  file_.write(0, header.data(), std::ssize(header));
}

std::string logits_record(std::span<const float> logits, double log_total) {
  const auto [smallest, largest] = std::ranges::minmax(logits);
  const float floor = std::max(smallest, largest - kWindow);
  const float step = (largest - floor) / UINT16_MAX;
  const float inverse = std::isnormal(step) ? 1 / step : 0;
  std::string bytes(record_bytes(std::ssize(logits)), '\0');
  store_as(bytes.data(), step);
  store_as(&bytes[sizeof(float)], static_cast<float>(floor - log_total));
  for (size_t i = 0; i < logits.size(); ++i) {
    const float code = std::max(0.0F, logits[i] - floor) * inverse + 0.5F;
    store_as(&bytes[kCodesAt + i * sizeof(uint16_t)], static_cast<uint16_t>(code));
  }
  return bytes;
}

void LogitsWriter::write(int64_t record, std::string_view bytes) {
  file_.write(records_at_ + record * std::ssize(bytes), bytes.data(), std::ssize(bytes));
}

LogitsReader::LogitsReader(const std::filesystem::path& path) : file_(path) {
  concerning(path.string(), [&] { parse_header(); });
}

void LogitsReader::parse_header() {
  refuse_placeholder(file_.text());
  ByteReader reader(file_.text());
  if (!file_.text().starts_with(kSignature)) fail("it is not a KL divergence base file");
  reader.take(kSignature.size());
  chunks_.context = reader.number<int32_t>();
  vocabulary_ = reader.number<int32_t>();
  const int64_t count = reader.number<int32_t>();
  if (chunks_.context < kMinChunkTokens || vocabulary_ < 1 || count < 1) {
    fail("its header is damaged: ", count, " chunks of ", chunks_.context,
         " tokens, from a vocabulary of ", vocabulary_);
  }
  const std::string_view tokens =
      reader.take(checked_product(count * chunks_.context, sizeof(int32_t)));
  if (find_zeroed_sector(tokens)) fail("it is damaged: its tokens hold a run of zeros");
  chunks_.tokens.resize(count * chunks_.context);
  std::memcpy(chunks_.tokens.data(), tokens.data(), tokens.size());
  if (const int64_t needed = logits_file_bytes(chunks_, vocabulary_); file_.size() != needed) {
    fail("the file is ", file_.size() < needed ? "cut short" : "damaged", ": its header calls for ",
         needed, " bytes, but it has ", file_.size());
  }
  read(count * chunks_.scored() - 1);  // An unfinished download shows here, before any work.
}

Baseline::Record LogitsReader::read(int64_t record) const {
  std::vector<uint8_t> bytes(record_bytes(vocabulary_));
  file_.take(header_bytes(std::ssize(chunks_.tokens)) + record * std::ssize(bytes),
             std::ssize(bytes), bytes.data());
  const auto step = load_as<float>(bytes.data());
  Record result{std::vector<float>(vocabulary_), load_as<float>(&bytes[sizeof(float)])};
  for (int64_t i = 0; i < vocabulary_; ++i) {
    result.log_probabilities[i] =
        result.floor +
        step * static_cast<float>(load_as<uint16_t>(&bytes[kCodesAt + i * sizeof(uint16_t)]));
  }
  // The largest probability is at most 1, give or take rounding.
  if (!(step >= 0 && std::isfinite(result.floor) && result.floor + step * UINT16_MAX < 0.1F) ||
      !sums_to_one(result.log_probabilities)) {
    fail("record ", record, " of the KL divergence base file is damaged");
  }
  return result;
}

}  // namespace tileq
