#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ggml/value.h"

namespace tileq {

// A model's keys, in file order.
class Metadata {
 public:
  using Entry = std::pair<std::string, Value>;

  const std::vector<Entry>& entries() const { return entries_; }
  const Value* find(const std::string& key) const;
  // Replaces in place, or appends.
  void set(const std::string& key, Value value);
  void erase(const std::string& key);

  // These name the key when they refuse: if it is of another kind, out of range, or missing with
  // no fallback.
  int64_t integer(const std::string& key, int64_t low, int64_t high,
                  std::optional<int64_t> fallback = {}) const;
  double positive_real(const std::string& key, std::optional<double> fallback = {}) const;
  // For keys in which other engines take a zero for absence.
  std::optional<double> positive_unless_zero(const std::string& key) const;
  bool flag(const std::string& key, std::optional<bool> fallback = {}) const;
  std::string text(const std::string& key, std::optional<std::string> fallback = {}) const;
  std::vector<std::string> texts(const std::string& key, int64_t max_count) const;
  std::vector<int64_t> integers(const std::string& key, int64_t max_count) const;
  std::vector<double> reals(const std::string& key, int64_t max_count) const;

 private:
  std::vector<Entry> entries_;
  std::map<std::string, size_t> index_;
};

}  // namespace tileq
