// The functions that the library exports to Python.
#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT __attribute__((visibility("default")))

// Returns one of the instruction sets that this CPU has. Rank 0 is the best, and a rank past the last gives null.
EXPORT const Isa* usable_isa(int rank) {
  const Isa* usable[4] = {0};
  int count = 0;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw");
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) usable[count++] = &avx512_vnni;
  if (has_avx512) usable[count++] = &avx512;
  if (has_avx2) usable[count++] = &avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &neon;
#elif defined(__aarch64__) && defined(__APPLE__)
  usable[count++] = &neon;
#endif
  usable[count++] = &plain;
  return rank < count ? usable[rank] : NULL;
}

EXPORT Threads* start_threads(int count) { return threads_start(count); }

EXPORT void stop_threads(Threads* threads) { threads_stop(threads); }
