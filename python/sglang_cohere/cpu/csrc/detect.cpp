// Which kernel libraries this CPU can run.
#include <sys/auxv.h>

#include <string_view>

#include "abi.h"

int sc_cpu_runs(const char* instruction_set) {
  const std::string_view name = instruction_set;
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (name == "avx2") return avx2;
  if (name == "avx_vnni") return avx2 && __builtin_cpu_supports("avxvnni");
  if (name == "avx512") return avx512;
  if (name == "avx512_vnni") return avx512_vnni;
  if (name == "avx512_bf16") return avx512_vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
  if (name == "neon") return true;
  const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (name == "neon_dot") return has_dot;
  // Older C libraries have no name for HWCAP2_I8MM.
  if (name == "neon_i8mm") return has_dot && getauxval(AT_HWCAP2) >> 13 & 1;
#endif
  return name == "portable";
}
