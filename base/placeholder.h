// What a download that went wrong leaves under a file's name.
#pragma once

#include <string_view>

namespace tileq {

// Refuses a pointer of Git LFS or git-annex.
void refuse_pointer(std::string_view contents);

// Refuses those, and a server's error page. For files that are not free text.
void refuse_placeholder(std::string_view contents);

}  // namespace tileq
