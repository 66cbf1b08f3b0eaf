// Little-endian fields in and out of a run of bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/half.h"

namespace tileq {

class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : bytes_(bytes) {}

  uint64_t position() const { return position_; }
  uint64_t remaining() const { return bytes_.size() - position_; }
  std::string_view since(uint64_t start) const { return bytes_.substr(start, position_ - start); }

  std::string_view take(uint64_t count) {
    if (count > remaining()) {
      fail("the file is cut short or damaged: it has ", bytes_.size(), " bytes, but ", count,
           " are needed at byte ", position_);
    }
    position_ += count;
    return since(position_ - count);
  }

  template <class T>
  T number() {
    return load_as<T>(take(sizeof(T)).data());
  }

  // A 64-bit length, then that many bytes.
  std::string_view text() { return take(number<uint64_t>()); }

 private:
  std::string_view bytes_;
  uint64_t position_ = 0;
};

template <class T>
void append_number(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

inline void append_text(std::string& bytes, std::string_view text) {
  append_number<uint64_t>(bytes, text.size());
  bytes += text;
}

}  // namespace tileq
