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

// The machine's memory, or less if the process's control groups have a limit.
int64_t memory_limit();
// What the machine could give now, without swapping.
int64_t available_memory();
// What this process holds now.
int64_t resident_memory();

}  // namespace tileq
