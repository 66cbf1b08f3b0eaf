#pragma once

namespace tileq {

// Whether the CPU has AMX for int8 and bf16, the system lets this process use it, and it passes a
// self-check. The first call asks for that permission, which holds for the whole process.
bool has_working_amx();

}  // namespace tileq
