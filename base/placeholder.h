// What a download that went wrong leaves under a file's name.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace tileq {

// Also true of a link whose target is missing, so that an optional file is not silently lost.
bool is_present(const std::filesystem::path& path);

// Refuses a pointer of Git LFS or git-annex.
void refuse_pointer(std::string_view contents);

// Refuses those, and a server's error page. For files that are not free text.
void refuse_placeholder(std::string_view contents);

// Where a disk sector's worth of zeros starts, if anywhere.
std::optional<size_t> find_zeroed_sector(std::string_view contents);

}  // namespace tileq
