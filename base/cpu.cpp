#include "base/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace tileq {

std::string_view isa_name(Isa isa) {
  constexpr std::array<std::string_view, kIsas.size()> kNames = {
      "scalar", "neon", "avx2", "avx-vnni-evex", "avx-vnni", "avx512", "avx512-vbmi"};
  return kNames.at(static_cast<size_t>(isa));
}

bool can_run(Isa isa) {
#ifdef __x86_64__
  // These built-ins also check that the system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (isa == Isa::kAvx2) return avx2;
  if (isa == Isa::kAvxVnni) {
    // Older compilers have no name for it.
    std::array<unsigned, 4> r{};
    return avx2 && __get_cpuid_count(7, 1, &r[0], &r[1], &r[2], &r[3]) != 0 &&
           (r[0] & bit_AVXVNNI) != 0;
  }
  if (isa == Isa::kAvx512 || isa == Isa::kAvxVnniEvex) return avx512;
  if (isa == Isa::kAvx512Vbmi) return avx512 && __builtin_cpu_supports("avx512vbmi");
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return isa == Isa::kScalar;
}

Isa default_isa() {
  const char* forced = std::getenv("TILEQ_ISA");
  if (forced == nullptr || *forced == '\0') {
    return *std::find_if(kIsas.rbegin(), kIsas.rend(), can_run);
  }
  std::string choices;
  for (const Isa isa : kIsas) {
    if (!can_run(isa)) continue;
    if (isa_name(isa) == forced) return isa;
    choices += concat(choices.empty() ? "" : ", ", isa_name(isa));
  }
  fail("TILEQ_ISA is '", forced, "', but this CPU runs only: ", choices);
}

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown CPU";
}

}  // namespace tileq
