#include "tools/quantize/overrides.h"

#include <charconv>
#include <cmath>

#include "tools/text/text.h"

namespace tileq {
namespace {

template <class Number>
Number number_in(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number)) {
    fail("'", text, "' is no number of that type");
  }
  return number;
}

Value value_of(const std::string& type, const std::string& text) {
  if (type == "int") return Value::integer(ValueType::kI64, number_in<int64_t>(text));
  if (type == "float") return Value::f32(number_in<float>(text));
  if (type == "bool") {
    if (text != "true" && text != "false") fail("a bool is true or false");
    return Value::flag(text == "true");
  }
  if (type != "str") fail("the type must be int, float, bool or str");
  check_utf8(text);
  return Value::text(text);
}

}  // namespace

Override Override::parse(const std::string& text) {
  return concerning("--override-kv " + text, [&]() -> Override {
    const size_t equals = text.find('=');
    const size_t colon = text.find(':', equals);
    if (equals == 0 || colon == std::string::npos) fail("it must be KEY=TYPE:VALUE");
    if (text.starts_with("split.") || text.starts_with("tileq."))
      fail("such keys describe the file itself");
    return {text.substr(0, equals),
            value_of(text.substr(equals + 1, colon - equals - 1), text.substr(colon + 1))};
  });
}

void Override::apply(Metadata& metadata) const {
  if (!is_integer(value.type())) return metadata.set(key, value);
  const ValueType fresh = key == "general.alignment" ? ValueType::kU32 : ValueType::kI32;
  const Value* old = metadata.find(key);
  const ValueType type = old != nullptr && is_integer(old->type()) ? old->type() : fresh;
  concerning("--override-kv " + key,
             [&] { metadata.set(key, Value::integer(type, value.as_integer())); });
}

}  // namespace tileq
