#pragma once

#include <tileq.h>

#include "tests/support.h"

namespace tileq::test {

inline void require_ok(tileq_status status) {
  REQUIRE_MESSAGE(status == TILEQ_OK, std::string(tileq_error()));
}

inline void check_status(tileq_status status, const std::string& cause) {
  CHECK(status == TILEQ_REFUSED);
  check_contains(tileq_error(), cause);
}

}  // namespace tileq::test
