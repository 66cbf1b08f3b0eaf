#include "models/text/text_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/placeholder.h"
#include "models/text/text.h"

namespace tileq {
namespace {

// A zero is valid UTF-8, but these patterns of them are not text.
void refuse_zeros(std::string_view text) {
  constexpr size_t kLookedAt = 32;
  const std::string_view opening = text.substr(0, kLookedAt);
  if (opening.size() == kLookedAt && std::ranges::count(opening, '\0') == kLookedAt / 2) {
    fail("every other byte is zero, as in UTF-16; save it as UTF-8");
  }
  if (const auto at = find_zeroed_sector(text)) {
    fail("it has a run of zeros from byte ", *at, ", as an unfinished download does");
  }
}

void check_size(size_t bytes) {
  if (bytes > kMaxTextFileBytes) fail("it is above the limit of ", kMaxTextFileBytes, " bytes");
}

}  // namespace

TextFile::TextFile(const std::filesystem::path& path)
    : path_(path), file_(std::fopen(path.c_str(), "rbe"), std::fclose) {
  if (!file_) fail("cannot read ", path.string(), ": ", std::strerror(errno));
  if (std::filesystem::is_directory(path)) fail("cannot read ", path.string(), ": it is a folder");
  stamp_ = FileStamp(path, fileno(file_.get()));
}

void TextFile::read_to(size_t bytes) {
  check_size(std::min<size_t>(bytes, stamp_.size()));
  for (std::array<char, 1 << 16> piece; !has_ended_ && bytes_.size() <= bytes;) {
    const size_t count = std::fread(piece.data(), 1, piece.size(), file_.get());
    if (std::ferror(file_.get()) != 0) fail(std::strerror(errno));
    check_size(bytes_.size() + count);
    bytes_.append(piece.data(), count);
    has_ended_ = count < piece.size();
  }
}

std::string TextFile::start(size_t bytes) {
  concerning(path_.string(), [&] { read_to(bytes); });
  stamp_.check();
  std::string_view text = std::string_view(bytes_).substr(0, bytes);
  if (!is_within(bytes)) text = text.substr(0, whole_characters(text));
  concerning(path_.string(), [&] {
    refuse_utf16(text);
    refuse_pointer(text);
    refuse_zeros(text);
    check_utf8(text);
  });
  return std::string(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0));
}

std::string read_text(const std::filesystem::path& path) { return TextFile(path).start(SIZE_MAX); }

}  // namespace tileq
