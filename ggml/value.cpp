#include "ggml/value.h"

#include <array>
#include <limits>

namespace tileq {
namespace {

struct TypeFacts {
  std::string_view name;
  uint64_t least_bytes;
};

constexpr std::array<TypeFacts, 13> kTypes = {{{"u8", 1},
                                               {"i8", 1},
                                               {"u16", 2},
                                               {"i16", 2},
                                               {"u32", 4},
                                               {"i32", 4},
                                               {"f32", 4},
                                               {"bool", 1},
                                               {"string", 8},
                                               {"array", 12},
                                               {"u64", 8},
                                               {"i64", 8},
                                               {"f64", 8}}};

const TypeFacts& facts(ValueType type) { return kTypes[static_cast<size_t>(type)]; }

ValueType read_type(ByteReader& reader) {
  const auto id = reader.number<uint32_t>();
  if (id >= kTypes.size()) fail("the value type ", id, " is unknown");
  return static_cast<ValueType>(id);
}

void check_limit(std::string_view what, uint64_t value, uint64_t limit) {
  if (value > limit) fail(what, " is ", value, ", above the limit of ", limit);
}

void check_count(ValueType element, uint64_t count) {
  check_limit("the length of an array", count,
              is_packed(element) ? kMaxArrayNumbers : kMaxArrayTexts);
}

std::string_view take_value(ByteReader& reader, ValueType type, int depth) {
  const uint64_t start = reader.position();
  if (type == ValueType::kString) {
    check_limit("the length of a string", reader.text().size(), kMaxTextBytes);
  } else if (type != ValueType::kArray) {
    reader.take(facts(type).least_bytes);
  } else {
    if (depth == kMaxNesting) fail("arrays are nested more than ", kMaxNesting, " deep");
    const ValueType element = read_type(reader);
    const auto count = reader.number<uint64_t>();
    if (count > reader.remaining() / facts(element).least_bytes) {
      fail("the file is cut short or damaged: an array of ", count, " does not fit in the ",
           reader.remaining(), " bytes left");
    }
    check_count(element, count);
    if (!is_packed(element)) {
      for (uint64_t i = 0; i < count; ++i) take_value(reader, element, depth + 1);
    } else {
      reader.take(count * facts(element).least_bytes);
    }
  }
  return reader.since(start);
}

template <class T>
std::string bytes_of(T value) {
  std::string bytes;
  append_number(bytes, value);
  return bytes;
}

std::string array_header(ValueType element, uint64_t count) {
  check_count(element, count);
  return bytes_of(element) + bytes_of(count);
}

}  // namespace

std::string_view value_type_name(ValueType type) { return facts(type).name; }

bool is_integer(ValueType type) { return facts(type).name[0] == 'u' || facts(type).name[0] == 'i'; }

Value Value::u32(int64_t value) {
  if (value < 0 || value > std::numeric_limits<uint32_t>::max()) {
    fail(value, " does not fit in 32 unsigned bits");
  }
  return {ValueType::kU32, bytes_of(static_cast<uint32_t>(value))};
}

Value Value::integer(ValueType type, int64_t value) {
  Value result(type, bytes_of(value).substr(0, facts(type).least_bytes));
  if (!is_integer(type) || (value < 0 && facts(type).name[0] == 'u') ||
      result.as_integer() != value) {
    fail(value, " does not fit the type ", facts(type).name);
  }
  return result;
}

Value Value::f32(double value) { return {ValueType::kF32, bytes_of(static_cast<float>(value))}; }

Value Value::flag(bool value) { return {ValueType::kBool, bytes_of(value)}; }

Value Value::text(std::string_view value) {
  check_limit("the length of a string", value.size(), kMaxTextBytes);
  Value result(ValueType::kString, {});
  append_text(result.bytes_, value);
  return result;
}

Value Value::array(const std::vector<int32_t>& values) {
  Value result(ValueType::kArray, array_header(ValueType::kI32, values.size()));
  for (const int32_t value : values) append_number(result.bytes_, value);
  return result;
}

Value Value::array(const std::vector<float>& values) {
  Value result(ValueType::kArray, array_header(ValueType::kF32, values.size()));
  for (const float value : values) append_number(result.bytes_, value);
  return result;
}

Value Value::array(const std::vector<std::string>& values) {
  Value result(ValueType::kArray, array_header(ValueType::kString, values.size()));
  for (const std::string& value : values) append_text(result.bytes_, value);
  return result;
}

Value Value::number(ValueType type, const void* bytes) {
  return {type, {static_cast<const char*>(bytes), facts(type).least_bytes}};
}

Value Value::numbers(ValueType type, const void* bytes, int64_t count) {
  Value result(ValueType::kArray, array_header(type, count));
  result.bytes_.append(static_cast<const char*>(bytes), count * facts(type).least_bytes);
  return result;
}

Value Value::array(ValueType type, const std::vector<Value>& values) {
  Value result(ValueType::kArray, array_header(type, values.size()));
  for (const Value& value : values) {
    if (value.type_ != type) value.refuse(value_type_name(type));
    result.bytes_ += value.bytes_;
  }
  return result;
}

void Value::skip(ByteReader& reader) { take_value(reader, read_type(reader), 0); }

Value Value::read(ByteReader& reader) {
  const ValueType type = read_type(reader);
  return {type, take_value(reader, type, 0)};
}

void Value::append_to(std::string& bytes) const {
  append_number(bytes, type_);
  bytes += bytes_;
}

void Value::refuse(std::string_view wanted) const {
  fail("its type is ", value_type_name(type_), ", where ", wanted, " is needed");
}

Value::Scalar Value::scalar() const {
  ByteReader reader(bytes_);
  switch (type_) {
    case ValueType::kU8:
      return uint64_t{reader.number<uint8_t>()};
    case ValueType::kI8:
      return int64_t{reader.number<int8_t>()};
    case ValueType::kU16:
      return uint64_t{reader.number<uint16_t>()};
    case ValueType::kI16:
      return int64_t{reader.number<int16_t>()};
    case ValueType::kU32:
      return uint64_t{reader.number<uint32_t>()};
    case ValueType::kI32:
      return int64_t{reader.number<int32_t>()};
    case ValueType::kU64:
      return reader.number<uint64_t>();
    case ValueType::kI64:
      return reader.number<int64_t>();
    case ValueType::kF32:
      return double{reader.number<float>()};
    case ValueType::kF64:
      return reader.number<double>();
    case ValueType::kBool:
      return reader.number<uint8_t>() != 0;
    case ValueType::kString:
      return reader.text();
    case ValueType::kArray:
      break;
  }
  refuse("a single value");
}

int64_t Value::as_integer() const {
  const Scalar value = scalar();
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  const auto* natural = std::get_if<uint64_t>(&value);
  if (natural == nullptr) refuse("an integer");
  if (*natural > std::numeric_limits<int64_t>::max()) fail(*natural, " is too large");
  return static_cast<int64_t>(*natural);
}

double Value::as_real() const {
  if (type_ == ValueType::kString || type_ == ValueType::kBool) refuse("a number");
  const Scalar value = scalar();
  const auto* real = std::get_if<double>(&value);
  return real != nullptr ? *real : static_cast<double>(as_integer());
}

bool Value::as_flag() const {
  if (type_ != ValueType::kBool) refuse("a bool");
  return std::get<bool>(scalar());
}

std::string_view Value::as_text() const {
  if (type_ != ValueType::kString) refuse("a string");
  return std::get<std::string_view>(scalar());
}

ValueType Value::element_type() const {
  if (type_ != ValueType::kArray) refuse("an array");
  return load_as<ValueType>(bytes_.data());
}

int64_t Value::element_count() const {
  if (type_ != ValueType::kArray) refuse("an array");
  return load_as<int64_t>(bytes_.data() + sizeof(ValueType));
}

std::vector<Value> Value::elements(int64_t limit) const {
  const int64_t count = std::min(limit, element_count());
  const ValueType element = element_type();
  ByteReader reader(bytes_);
  reader.take(facts(type_).least_bytes);
  std::vector<Value> result;
  result.reserve(count);
  for (int64_t i = 0; i < count; ++i) result.push_back({element, take_value(reader, element, 1)});
  return result;
}

std::string_view Value::packed() const {
  if (is_packed(type_)) return bytes_;
  if (!is_packed(element_type())) refuse("an array of numbers");
  return std::string_view(bytes_).substr(facts(type_).least_bytes);
}

}  // namespace tileq
