#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ggml/bytes.h"

namespace tileq {

// In the order of their GGUF ids.
enum class ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

std::string_view value_type_name(ValueType type);
bool is_integer(ValueType type);
// A number or a bool.
constexpr bool is_packed(ValueType type) {
  return type != ValueType::kString && type != ValueType::kArray;
}

inline constexpr int kMaxNesting = 8;
inline constexpr int64_t kMaxTextBytes = 64 << 20;
inline constexpr int64_t kMaxArrayNumbers = 1 << 24;
inline constexpr int64_t kMaxArrayTexts = 1 << 22;  // And arrays.

// A metadata value, held as the bytes that GGUF stores. So it takes no more memory than its file
// did, and one that we do not understand is written back as it came.
class Value {
 public:
  using Scalar = std::variant<uint64_t, int64_t, double, bool, std::string_view>;

  static Value u32(int64_t value);
  // Refuses a type that is no integer, or too small.
  static Value integer(ValueType type, int64_t value);
  static Value f32(double value);
  static Value flag(bool value);
  static Value text(std::string_view value);
  static Value array(const std::vector<int32_t>& values);
  static Value array(const std::vector<float>& values);
  static Value array(const std::vector<std::string>& values);

  // From little-endian numbers or bools.
  static Value number(ValueType type, const void* bytes);
  static Value numbers(ValueType type, const void* bytes, int64_t count);
  // Refuses one that is not of that type.
  static Value array(ValueType type, const std::vector<Value>& values);

  // Reads a type and a value, checking all of it.
  static Value read(ByteReader& reader);
  // Checks the same, and moves past it without a copy.
  static void skip(ByteReader& reader);
  void append_to(std::string& bytes) const;

  ValueType type() const { return type_; }
  bool operator==(const Value&) const = default;

  // These refuse a value of another kind. Integers of any width are one kind, and count as reals.
  Scalar scalar() const;
  int64_t as_integer() const;
  double as_real() const;
  bool as_flag() const;
  std::string_view as_text() const;
  ValueType element_type() const;
  int64_t element_count() const;
  // At most the first `limit`.
  std::vector<Value> elements(int64_t limit) const;
  // The bytes of a number or a bool, or of an array of them.
  std::string_view packed() const;

 private:
  Value(ValueType type, std::string_view bytes) : type_(type), bytes_(bytes) {}
  [[noreturn]] void refuse(std::string_view wanted) const;

  ValueType type_;
  std::string bytes_;
};

}  // namespace tileq
