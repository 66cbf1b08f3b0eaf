#pragma once

#include <memory>
#include <string>

namespace tileq {

// A regular expression to look for anywhere in a tensor's name, whatever the case.
class NamePattern {
 public:
  // Refuses one that is malformed.
  explicit NamePattern(const std::string& text);

  // Refuses a search that takes too long.
  bool matches(const std::string& name) const;

 private:
  struct Code;

  std::shared_ptr<const Code> code_;
};

}  // namespace tileq
