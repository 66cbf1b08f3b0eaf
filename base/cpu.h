#pragma once

#include <string>
#include <string_view>

namespace tileq {

// An instruction set, as the number of its row in base/simd/isa_table.h. Every CPU runs the first.
enum class Isa { kScalar };

std::string_view isa_name(Isa isa);

// Whether both the CPU and the operating system support it.
bool can_run(Isa isa);

// The one named by TILEQ_ISA, or else the fastest. Refuses a name that this CPU cannot run.
Isa default_isa();

std::string cpu_name();

}  // namespace tileq
