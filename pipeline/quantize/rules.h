// Rules that give types to tensors by name, as --custom-q and --tensor-type spell them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "pipeline/name_pattern.h"
#include "quants/format.h"

namespace tileq {

class Rule {
 public:
  // Refuses anything but PATTERN=TYPE.
  explicit Rule(const std::string& text);

  // Anywhere in the name.
  bool matches(const std::string& name) const;
  // Null for COPY, which leaves a tensor as it is.
  const Format* format() const { return format_; }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  const Format* format_ = nullptr;
  NamePattern pattern_;
};

// Rules are parted by commas outside braces, or by white space. From # to the end of a line is a
// comment.
std::vector<Rule> parse_rules(std::string_view text);

// Rules that give these tensors these types, and match no others, in a form that both peers take.
std::string rules_text(const std::map<std::string, const Format*>& types);

}  // namespace tileq
