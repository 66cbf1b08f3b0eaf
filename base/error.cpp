#include "base/error.h"

#include <sstream>

namespace tileq {

void Error::add_subject(const std::string& subject) {
  std::runtime_error::operator=(std::runtime_error(concat(subject, ": ", what())));
}

MessagePart::MessagePart(const char* text)
    : value(text), print([](std::ostream& out, const void* erased) {
        out << static_cast<const char*>(erased);
      }) {}

std::string concat_parts(std::initializer_list<MessagePart> parts) {
  std::ostringstream text;
  for (const MessagePart& part : parts) part.print(text, part.value);
  return text.str();
}

void fail_with_parts(std::initializer_list<MessagePart> parts) { throw Error(concat_parts(parts)); }

}  // namespace tileq
