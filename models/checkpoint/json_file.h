#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/mapped_file.h"

namespace tileq {

using Json = nlohmann::json;

inline constexpr int64_t kMaxJsonBytes = 100 << 20;
inline constexpr int kMaxJsonNesting = 64;
inline constexpr int64_t kMaxJsonEntries = 1 << 22;  // In one array or object.

// Calls `work`, and blames the file for whatever it refuses, wrong JSON types included.
template <class Work>
decltype(auto) concerning_json(const std::filesystem::path& path, const Work& work) {
  return concerning(path.string(), [&] {
    try {
      return work();
    } catch (const Json::exception& error) {
      const std::string_view message = error.what();
      fail(message.substr(message.find("] ") + 2, 300));
    }
  });
}

// To be called within concerning_json. Given the `file` that holds the text, a refusal for a limit
// keeps few of its pages. Python's NaN and Infinity become strings, so only a key that is read as a
// number refuses them.
Json parse_json(std::string_view text, const MappedFile* file = nullptr,
                int64_t most_entries = kMaxJsonEntries);
// Refuses all but an object.
Json read_json(const std::filesystem::path& path);
// Null if there is no such file.
Json read_json_if_present(const std::filesystem::path& path);
// Json sorts keys. These are in the file's order: those of its object, or of that one's member
// `parent`. The file must be one that read_json accepts.
std::vector<std::string> read_keys_in_order(const std::filesystem::path& path,
                                            const std::string& parent = "");

// Checkpoints use null and absence alike, so both give null.
inline const Json& member(const Json& object, const std::string& key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

// The library would cut a real or a huge number down to an integer.
inline int64_t integer_of(const Json& value) {
  if (!value.is_number_integer() ||
      (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX)) {
    fail(value.is_number() ? value.dump() : concat("a value of the type ", value.type_name()),
         " stands where an integer must be");
  }
  return value.get<int64_t>();
}

template <class T>
T required(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  if (value.is_null()) fail("'", key, "' is missing");
  if (std::is_same_v<T, int64_t> && !value.is_number_integer()) {
    fail("'", key, "' must be an integer");
  }
  if (std::is_floating_point_v<T> && !value.is_number()) {
    fail("'", key, "' must be a finite number");
  }
  return concerning_json("'" + key + "'", [&] {
    if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, std::vector<int64_t>>) {
      for (const Json& number : value) integer_of(number);
    }
    return value.get<T>();
  });
}

template <class T>
T value_or(const Json& object, const std::string& key, T fallback) {
  return member(object, key).is_null() ? std::move(fallback) : required<T>(object, key);
}

}  // namespace tileq
