#include "base/cpu.h"

#include <cstdlib>

#include "base/error.h"
#include "base/os/os.h"
#include "base/simd/isa_table.h"

namespace tileq {

std::string_view isa_name(Isa isa) { return row_of(isa).name; }

bool can_run(Isa isa) { return row_of(isa).is_present(); }

Isa default_isa() {
  const char* forced = std::getenv("TILEQ_ISA");
  const bool is_forced = forced != nullptr && *forced != '\0';
  for (size_t row = kIsaTable.size(); row-- > 0;) {
    const IsaRow& own = kIsaTable[row];
    if ((is_forced ? own.name == forced : !own.is_for_tests) && own.is_present())
      return static_cast<Isa>(row);
  }
  std::string choices;
  for (const IsaRow& row : kIsaTable) {
    if (row.is_present()) choices += concat(choices.empty() ? "" : ", ", row.name);
  }
  fail("TILEQ_ISA is '", forced, "', but this CPU runs only: ", choices);
}

std::string cpu_name() {
  const std::string name = os::cpu_name();
  return name.empty() ? "unknown CPU" : name;
}

}  // namespace tileq
