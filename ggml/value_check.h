#pragma once

#include "ggml/bytes.h"

namespace tileq {

// Checks a type and a value as Value::read does, and moves past them without a copy.
void skip_value(ByteReader& reader);

}  // namespace tileq
