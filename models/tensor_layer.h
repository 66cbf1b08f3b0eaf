// Which layer a GGUF tensor's name puts it in.
#pragma once

#include <charconv>
#include <cstdint>
#include <string_view>

namespace tileq {

// The N of "blk.N.", or -1 for a tensor outside the layers.
inline int64_t tensor_layer(std::string_view name) {
  if (!name.starts_with("blk.")) return -1;
  unsigned layer = 0;
  const auto read = std::from_chars(name.data() + 4, name.data() + name.size(), layer);
  return read.ec == std::errc() ? int64_t{layer} : -1;
}

}  // namespace tileq
