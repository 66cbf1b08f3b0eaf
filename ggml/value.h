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

  // Reads a type and a value, checking all of it.
  static Value read(ByteReader& reader);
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

 private:
  Value(ValueType type, std::string_view bytes) : type_(type), bytes_(bytes) {}
  [[noreturn]] void refuse(std::string_view wanted) const;

  ValueType type_;
  std::string bytes_;
};

}  // namespace tileq
