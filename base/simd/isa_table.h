// Every instruction set that has kernels. docs/extending/instruction-set.md says how to add one.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>
#include <string_view>
#include <utility>

#include "base/amx.h"
#include "base/cpu.h"
#ifdef __aarch64__
#include "base/os/os.h"
#endif

namespace tileq {

#ifdef __x86_64__
// These built-ins also check that the system saves the wide registers.
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
inline bool has_avx512_vbmi() { return has_avx512() && __builtin_cpu_supports("avx512vbmi"); }
// Older compilers have no names for these.
inline bool has_later_feature(unsigned bit) {
  std::array<unsigned, 4> r{};
  return __get_cpuid_count(7, 1, &r[0], &r[1], &r[2], &r[3]) != 0 && (r[0] & bit) != 0;
}
inline bool has_avx_vnni() { return has_avx2() && has_later_feature(bit_AVXVNNI); }
inline bool has_avx512_bf16() { return has_avx512_vbmi() && has_later_feature(bit_AVX512BF16); }
inline bool has_amx() { return has_avx512_vbmi() && has_working_amx(); }
#elif defined(__aarch64__)
inline bool has_neon_dots() { return os::arm_features().dots; }
inline bool has_i8mm() { return has_neon_dots() && os::arm_features().i8mm; }
#endif

// The CPU backend's kernels for a row are cpu::kernels_of<isa_named(name)>, which also give the
// traits of its wrapper.
struct IsaRow {
  std::string_view name;
  bool (*is_present)();
  std::string_view search;    // The row whose search::kernels_of serve it. They use only floats.
  bool is_for_tests = false;  // It is then never the default.
};

// The default is the last that the CPU runs, of those that are not for tests. tests/CMakeLists.txt
// reads the names from these lines.
inline constexpr std::array kIsaTable = {
    IsaRow{"scalar", [] { return true; }, "scalar"},
    // The AMX kernels, on a plain twin of the tile instructions.
    IsaRow{"amx-plain", [] { return true; }, "scalar", true},
#ifdef __x86_64__
    IsaRow{"avx2", has_avx2, "avx2"},
    // The next row's code in AVX-512VL's encoding, to test it on CPUs that have only that.
    IsaRow{"avx-vnni-evex", has_avx512, "avx2", true},
    IsaRow{"avx-vnni", has_avx_vnni, "avx2"},
    IsaRow{"avx512", has_avx512, "avx512"},
    IsaRow{"avx512-vbmi", has_avx512_vbmi, "avx512"},
    IsaRow{"avx512-bf16", has_avx512_bf16, "avx512"},
    IsaRow{"amx", has_amx, "avx512"},
#elif defined(__aarch64__)
    IsaRow{"neon", has_neon_dots, "scalar"},
    IsaRow{"neon-i8mm", has_i8mm, "scalar"},
#endif
};

constexpr const IsaRow& row_of(Isa isa) { return kIsaTable.at(static_cast<size_t>(isa)); }

// For template arguments, where a name that is in no row does not compile.
constexpr Isa isa_named(std::string_view name) {
  size_t row = 0;
  while (kIsaTable.at(row).name != name) ++row;
  return static_cast<Isa>(row);
}

// What entry<isa>() returns, for an `isa` that is known only at run time. It calls every row's.
template <class Entry>
auto dispatch(Isa isa, Entry entry) {
  return [&]<size_t... kRow>(std::index_sequence<kRow...>) {
    return std::array{entry.template operator()<static_cast<Isa>(kRow)>()...}.at(
        static_cast<size_t>(isa));
  }
  (std::make_index_sequence<kIsaTable.size()>());
}

}  // namespace tileq
