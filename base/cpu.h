#pragma once

#include <array>
#include <string>
#include <string_view>

namespace tileq {

// The instruction sets that have kernels, slowest first. NEON includes the dot-product
// instructions, and both kinds of AVX-512 include VNNI. kAvxVnniEvex is the AVX-VNNI code in
// AVX-512VL's encoding, so that it can be tested on CPUs that have only that.
enum class Isa { kScalar, kNeon, kAvx2, kAvxVnniEvex, kAvxVnni, kAvx512, kAvx512Vbmi };

inline constexpr std::array kIsas = {Isa::kScalar,      Isa::kNeon,    Isa::kAvx2,
                                     Isa::kAvxVnniEvex, Isa::kAvxVnni, Isa::kAvx512,
                                     Isa::kAvx512Vbmi};

std::string_view isa_name(Isa isa);

// Whether both the CPU and the operating system support it.
bool can_run(Isa isa);

// The one named by TILEQ_ISA, or else the fastest. Refuses a name that this CPU cannot run.
Isa default_isa();

std::string cpu_name();

}  // namespace tileq
