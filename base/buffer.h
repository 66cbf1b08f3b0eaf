#pragma once

#include <cstdint>
#include <memory>

namespace tileq {

// Zeroed, page-aligned memory, on huge pages where the system allows. Pages cost nothing until
// they are touched.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t bytes);

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }
  int64_t size() const { return static_cast<int64_t>(memory_.get_deleter().bytes); }

  struct Unmap {
    size_t bytes;
    void operator()(void* address) const;
  };

 private:
  std::unique_ptr<void, Unmap> memory_{nullptr, Unmap{0}};
};

// The machine's memory, or less if the process's control group has a limit.
int64_t memory_limit();

}  // namespace tileq
