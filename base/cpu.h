#pragma once

#include <array>
#include <string>
#include <string_view>

namespace tileq {

// The instruction sets that have kernels, slowest first. Both kinds of AVX-512 include VNNI.
enum class Isa { kScalar, kAvx2, kAvx512, kAvx512Vbmi };

inline constexpr std::array kIsas = {Isa::kScalar, Isa::kAvx2, Isa::kAvx512, Isa::kAvx512Vbmi};

std::string_view isa_name(Isa isa);

// Whether both the CPU and the operating system support it.
bool can_run(Isa isa);

// The one named by TILEQ_ISA, or else the fastest. Refuses a name that this CPU cannot run.
Isa default_isa();

std::string cpu_name();

}  // namespace tileq
