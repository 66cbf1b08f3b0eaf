#include "ggml/metadata.h"

#include <functional>
#include <limits>

namespace tileq {
namespace {

template <class T, class Convert>
T get(const Metadata& metadata, const std::string& key, std::optional<T> fallback,
      const Convert& convert) {
  if (const Value* value = metadata.find(key)) {
    return concerning("key " + key, [&] { return T(std::invoke(convert, *value)); });
  }
  if (!fallback) fail("the key ", key, " is missing");
  return *fallback;
}

template <class T, class Convert>
std::vector<T> get_array(const Metadata& metadata, const std::string& key, int64_t max_count,
                         const Convert& convert) {
  return get<std::vector<T>>(metadata, key, {}, [&](const Value& array) {
    if (array.element_count() > max_count) {
      fail("it has ", array.element_count(), " entries, above the limit of ", max_count);
    }
    std::vector<T> result;
    for (const Value& element : array.elements(max_count)) {
      result.emplace_back(std::invoke(convert, element));
    }
    return result;
  });
}

}  // namespace

const Value* Metadata::find(const std::string& key) const {
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : &entries_[found->second].second;
}

void Metadata::set(const std::string& key, Value value) {
  const auto [place, is_new] = index_.emplace(key, entries_.size());
  if (is_new) {
    entries_.emplace_back(key, std::move(value));
  } else {
    entries_[place->second].second = std::move(value);
  }
}

void Metadata::erase(const std::string& key) {
  if (index_.erase(key) == 0) return;
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == key; });
  for (size_t i = 0; i < entries_.size(); ++i) index_[entries_[i].first] = i;
}

int64_t Metadata::integer(const std::string& key, int64_t low, int64_t high,
                          std::optional<int64_t> fallback) const {
  const int64_t value = get(*this, key, fallback, &Value::as_integer);
  if (value < low || value > high) {
    fail("key ", key, ": it is ", value, ", but must be from ", low, " to ", high);
  }
  return value;
}

double Metadata::positive_real(const std::string& key, std::optional<double> fallback) const {
  const double value = get(*this, key, fallback, &Value::as_real);
  if (!(value > 0 && value <= std::numeric_limits<float>::max())) {
    fail("key ", key, ": it is ", value, ", but must be positive and finite");
  }
  return value;
}

std::optional<double> Metadata::positive_unless_zero(const std::string& key) const {
  if (get(*this, key, std::optional(0.0), &Value::as_real) == 0) return {};
  return positive_real(key);
}

bool Metadata::flag(const std::string& key, std::optional<bool> fallback) const {
  return get(*this, key, fallback, &Value::as_flag);
}

std::string Metadata::text(const std::string& key, std::optional<std::string> fallback) const {
  return get(*this, key, std::move(fallback), &Value::as_text);
}

std::vector<std::string> Metadata::texts(const std::string& key, int64_t max_count) const {
  return get_array<std::string>(*this, key, max_count, &Value::as_text);
}

std::vector<int64_t> Metadata::integers(const std::string& key, int64_t max_count) const {
  return get_array<int64_t>(*this, key, max_count, &Value::as_integer);
}

std::vector<double> Metadata::reals(const std::string& key, int64_t max_count) const {
  return get_array<double>(*this, key, max_count, &Value::as_real);
}

}  // namespace tileq
