#include "pipeline/quantize/overrides.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <regex>

#include "models/checkpoint/generation_config.h"
#include "models/text/text.h"
#include "pipeline/options.h"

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
  return Value::text(text);
}

constexpr std::string_view kCounts[] = {"_token_id", "_count", "_length"};

// What the engines expect of a key that the file does not have yet.
ValueType usual_type(const std::string& key, int64_t value) {
  if (const auto type = sampling_key_type(key); type && type != ValueType::kString) return *type;
  constexpr std::string_view kReal[] = {"factor",       "freq_base", "epsilon",   "_scale",
                                        "scale_linear", "beta_fast", "beta_slow", "softcapping"};
  constexpr std::string_view kFlags[] = {".causal", ".finetuned", "_whitespaces", "_weights_norm",
                                         "_residual"};
  const auto ends_key = [&](std::string_view ending) { return key.ends_with(ending); };
  if (std::ranges::any_of(kReal, ends_key)) return ValueType::kF32;
  if (key.starts_with("tokenizer.ggml.add_") || std::ranges::any_of(kFlags, ends_key))
    return ValueType::kBool;
  if (std::ranges::any_of(kCounts, ends_key)) return ValueType::kU32;
  return value < 0 ? ValueType::kI32 : ValueType::kU32;
}

Value number_as(ValueType type, int64_t number) {
  if (type == ValueType::kF32) return Value::f32(static_cast<double>(number));
  if (type != ValueType::kBool) return Value::integer(type, number);
  if (number != 0 && number != 1) fail("a bool is true or false");
  return Value::flag(number == 1);
}

}  // namespace

Override Override::parse(const std::string& text) {
  return concerning("--override-kv " + text, [&]() -> Override {
    const size_t equals = text.find('=');
    const size_t colon = text.find(':', equals);
    if (equals == 0 || colon == std::string::npos) fail("it must be KEY=TYPE:VALUE");
    if (text.starts_with("split.") || text.starts_with("tileq."))
      fail("such keys describe the file itself");
    check_utf8(text);
    return {text.substr(0, equals),
            value_of(text.substr(equals + 1, colon - equals - 1), text.substr(colon + 1))};
  });
}

std::vector<Override> parse_overrides(const std::vector<std::string>& lists) {
  std::vector<Override> overrides;
  // A comma that no KEY=TYPE: follows belongs to a text.
  const std::regex comma(R"(,(?=[\w.-]{1,200}=(int|float|bool|str):))");
  for (const std::string& list : lists) {
    for (std::sregex_token_iterator text(list.begin(), list.end(), comma, -1), end; text != end;
         ++text)
      overrides.push_back(as_usage([&] { return Override::parse(*text); }));
  }
  return overrides;
}

void Override::apply(Metadata& metadata) const {
  const Value* old = metadata.find(key);
  std::optional<ValueType> expected;
  if (std::ranges::any_of(kCounts, [&](auto ending) { return key.ends_with(ending); }))
    expected = ValueType::kU32;
  if (old != nullptr && old->type() != ValueType::kArray) expected = old->type();
  const std::string group = key.substr(0, key.find('.'));
  const bool is_read_by_engines = group == "general" || group == "tokenizer" ||
                                  group == metadata.text("general.architecture", "");
  concerning("--override-kv " + key, [&] {
    Value typed = value;
    if (is_integer(value.type())) {
      const bool fits = expected && *expected != ValueType::kString && *expected != ValueType::kF64;
      typed = number_as(old != nullptr && fits ? *expected : usual_type(key, value.as_integer()),
                        value.as_integer());
    }
    if (is_read_by_engines && expected && *expected != typed.type())
      fail("engines expect a value of the type ", value_type_name(*expected));
    metadata.set(key, typed);
  });
}

}  // namespace tileq
