#include "base/placeholder.h"

#include <algorithm>

#include "base/error.h"
#include "base/letters.h"

namespace tileq {

bool is_present(const std::filesystem::path& path) {
  return std::filesystem::exists(std::filesystem::symlink_status(path));
}

void refuse_pointer(std::string_view contents) {
  if (contents.starts_with("version https://git-lfs")) {
    fail("it is a Git LFS pointer, not the file itself; run 'git lfs pull'");
  }
  if (contents.starts_with("/annex/objects/")) {
    fail("it is a git-annex pointer, not the file itself; run 'git annex get'");
  }
}

void refuse_placeholder(std::string_view contents) {
  refuse_pointer(contents);
  constexpr size_t kLookedAt = 256;
  std::string start = to_lower(contents.substr(0, kLookedAt));
  start.erase(0, start.find_first_not_of("\xEF\xBB\xBF \t\r\n"));
  const auto starts_with_one_of = [&](std::initializer_list<std::string_view> openings) {
    return std::ranges::any_of(openings, [&](auto opening) { return start.starts_with(opening); });
  };
  if (starts_with_one_of({"<!doctype html", "<html"})) {
    fail("it is an HTML page, not the file itself; download it again, from its direct link");
  }
  if (starts_with_one_of({"<?xml", "{\"error\"", "entry not found", "repository not found",
                          "invalid username or password", "access to model", "found. redirect"})) {
    fail("it is a server's message, not the file itself: ", contents.substr(0, kLookedAt));
  }
}

std::optional<size_t> find_zeroed_sector(std::string_view contents) {
  constexpr size_t kSector = 512;
  const size_t at = contents.find(std::string(kSector, '\0'));
  return at == std::string_view::npos ? std::nullopt : std::optional(at);
}

}  // namespace tileq
