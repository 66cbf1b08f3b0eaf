#include "tests/support.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <random>

#include "base/mapped_file.h"
#include "base/os/os.h"
#include "models/random_weights.h"
#include "quants/encode.h"
#include "quants/grouped.h"

namespace tileq::test {

fs::path data_path(const std::string& name) {
  const char* moved = std::getenv("TILEQ_TEST_DATA");
  return fs::path(moved != nullptr ? moved : TILEQ_TEST_DATA) / name;
}

Folder::Folder()
    : path_(fs::temp_directory_path() /
            os::from_utf8(concat("tileq тест ", std::random_device{}()))) {
  fs::create_directory(path_);
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Folder::operator/(const std::string& name) const { return path_ / os::from_utf8(name); }

std::vector<std::string> Folder::listing() const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(path_))
    names.push_back(os::to_utf8(entry.path().filename()));
  std::sort(names.begin(), names.end());
  return names;
}

fs::path Folder::copy_checkpoint(const std::string& name) const {
  fs::remove_all(path_ / name);
  fs::copy(data_path("checkpoints") / name, path_ / name);
  return path_ / name;
}

std::string read_file(const fs::path& path) { return std::string(MappedFile(path).text()); }

void write_file(const fs::path& path, std::string_view bytes) {
  fs::remove(path);
  std::ofstream(path, std::ios::binary) << bytes;
}

void edit_file(const fs::path& path, std::string_view from, std::string_view to) {
  std::string bytes = read_file(path);
  const size_t found = bytes.find(from);
  REQUIRE_MESSAGE(found != std::string::npos, std::string(from));
  write_file(path, bytes.replace(found, from.size(), to));
}

std::string refusal(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

void check_contains(const std::string& text, const std::string& part) {
  CHECK_MESSAGE(text.find(part) != std::string::npos, "'", part, "' is not in: ", text);
}

void check_refused(const std::string& cause, const std::function<void()>& work) {
  check_contains(refusal(work), cause);
}

std::vector<const Format*> coded_formats() {
  std::vector<const Format*> formats;
  for (const Format& format : all_formats()) {
    if (format.is_coded()) formats.push_back(&format);
  }
  return formats;
}

std::vector<const Format*> unpacked_formats() {
  std::vector<const Format*> formats = coded_formats();
  for (const Format& format : inner_formats()) formats.push_back(&format);
  for (const char* name :
       {"GPTQ2_G32_Z", "GPTQ2_G128", "GPTQ3_G64_Z_BF16", "GPTQ3_ROW_Z", "GPTQ4_G96",
        "GPTQ4_G64_Z_F32", "GPTQ4_G128_Z", "GPTQ8_G32_Z", "GPTQ8_G128", "NF4_G64", "FP4_G32"}) {
    formats.push_back(&format_named(name));
  }
  return formats;
}

std::vector<const Format*> kernel_formats() {
  std::vector<const Format*> formats = unpacked_formats();
  for (const Format& format : all_formats()) {
    if (!format.is_coded()) formats.push_back(&format);
  }
  return formats;
}

std::vector<float> gaussian(int64_t count, uint32_t seed, float deviation) {
  std::vector<float> values(count);
  fill_gaussian(values, seed, deviation);
  return values;
}

Tensor encoded(const Format& format, int64_t columns, std::span<const float> weights) {
  const int64_t rows = std::ssize(weights) / columns;
  std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
  Encoder(format, columns).encode(weights, bytes.data());
  return tensor_in_memory("matrix", format, {columns, rows}, std::move(bytes));
}

Tensor every_e4m3(int64_t rows) {
  constexpr int64_t kFinite = 254;
  std::vector<uint8_t> bytes(rows * kFinite);
  for (int64_t i = 0; i < std::ssize(bytes); ++i) {
    const int64_t turn = (i + i / kFinite) % kFinite;
    bytes[i] = static_cast<uint8_t>(turn < 0x7F ? turn : turn + 1);
  }
  return tensor_in_memory("matrix", format_named("F8_E4M3"), {kFinite, rows}, std::move(bytes));
}

Tensor random_bits(const Format& format, int64_t columns, int64_t rows, uint32_t seed) {
  if (!format.is_coded()) return encoded(format, columns, gaussian(columns * rows, seed));
  std::mt19937 engine(seed);
  std::uniform_real_distribution<float> scale(-0.01F, 0.01F);
  std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(engine());
  for (int64_t r = 0; r < rows; ++r) {
    uint8_t* row = &bytes[r * format.row_bytes(columns)];
    if (format.is_grouped()) {
      GroupedRow terms(format, columns);
      terms.read(format, row);
      for (float& each : terms.scales) each = scale(engine);
      terms.write(format, row);
      continue;
    }
    for (int64_t first = 0; first < columns; first += kSpanWeights) {
      Terms terms = format.read_terms(row, first, span_weights(columns, first));
      terms.scale = scale(engine);
      terms.minimum_scale = scale(engine);
      for (float& each : terms.float_scales) each = scale(engine);
      for (float& each : terms.float_minimums) each = scale(engine);
      format.write_terms(terms, first, span_weights(columns, first), row);
    }
  }
  return tensor_in_memory("matrix", format, {columns, rows}, std::move(bytes));
}

double relative_difference(std::span<const float> actual, std::span<const float> expected) {
  REQUIRE(actual.size() == expected.size());
  double difference = 0;
  double total = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    difference += std::pow(double{actual[i]} - expected[i], 2);
    total += double{expected[i]} * expected[i];
  }
  return std::sqrt(difference / total);
}

}  // namespace tileq::test
