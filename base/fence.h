// AddressSanitizer does not watch memory from mmap unless it is told where that ends.
#pragma once

#include <cstddef>

// Null unless the program has it. Only in ELF may a symbol be left undefined.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#ifdef __ELF__
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __asan_poison_memory_region(const volatile void*,
                                                                           size_t);
[[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(const volatile void*,
                                                                             size_t);
}
#else
inline void (*const __asan_poison_memory_region)(const volatile void*, size_t) = nullptr;
inline void (*const __asan_unpoison_memory_region)(const volatile void*, size_t) = nullptr;
#endif
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace tileq {

// How much more to map, so that an overrun lands in it.
inline size_t fence_bytes() { return __asan_poison_memory_region == nullptr ? 0 : 4096; }

inline void raise_fence(const void* start, size_t bytes) {
  if (fence_bytes() > 0)
    __asan_poison_memory_region(static_cast<const char*>(start) + bytes, fence_bytes());
}

inline void lower_fence(const void* start, size_t bytes) {
  if (fence_bytes() > 0)
    __asan_unpoison_memory_region(static_cast<const char*>(start) + bytes, fence_bytes());
}

}  // namespace tileq
