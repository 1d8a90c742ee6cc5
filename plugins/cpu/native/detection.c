// Finds the instruction sets that both the CPU and the operating system support.
#include "isa.h"
#include "system.h"

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
  unsigned eax, ebx, ecx, edx;
} Leaf;

static Leaf cpuid(unsigned number, unsigned subleaf) {
  Leaf leaf = {0};
  __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

static bool has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

// The kinds of registers that the system saves when it switches threads.
static unsigned saved_registers(void) {
  unsigned low = 0, high;
  if (cpuid(1, 0).ecx & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static int find_vector_sets(const Isa** usable) {
  enum { YMM = 0x6, ZMM = 0xe6, TILES = 0x60000 };
  enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5, AMX_TILE_AND_INT8 = 3 << 24 };
  const Leaf basic = cpuid(1, 0), extended = cpuid(7, 0), newer = extended.eax ? cpuid(7, 1) : (Leaf){0};
  const unsigned saved = saved_registers();
  const bool has_avx2 = has_all(saved, YMM) && has_all(basic.ecx, bit_FMA | bit_F16C) && extended.ebx & bit_AVX2;
  const bool has_avx512 = has_avx2 && has_all(saved, ZMM) && has_all(extended.ebx, bit_AVX512F | bit_AVX512BW);
  const bool has_vnni = has_avx512 && extended.ecx & bit_AVX512VNNI, has_bf16 = has_vnni && newer.eax & AVX512_BF16;
  int count = 0;
  if (has_bf16) usable[count++] = &avx512_bf16;
  // AMX has not been timed on a real CPU, so it runs only when it is named.
  if (has_bf16 && has_all(extended.edx, AMX_TILE_AND_INT8) && has_all(saved, TILES)) usable[count++] = &amx;
  if (has_vnni) usable[count++] = &avx512_vnni;
  if (has_avx512) usable[count++] = &avx512;
  if (has_avx2 && newer.eax & AVX_VNNI) usable[count++] = &avx_vnni;
  if (has_avx2) usable[count++] = &avx2;
  return count;
}

#elif defined(__aarch64__)
#if defined(__linux__)
#include <sys/auxv.h>

static bool has_dot_products(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

static bool has_i8mm_and_bf16(void) { return (getauxval(AT_HWCAP2) >> 13 & 3) == 3; }

#elif defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char* name) {
  int value = 0;
  return !sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) && value;
}

static bool has_dot_products(void) { return true; }

static bool has_i8mm_and_bf16(void) {
  return has_feature("hw.optional.arm.FEAT_I8MM") && has_feature("hw.optional.arm.FEAT_BF16");
}

#else
static bool has_dot_products(void) { return false; }

static bool has_i8mm_and_bf16(void) { return false; }
#endif

static int find_vector_sets(const Isa** usable) {
  int count = 0;
#if defined(BUILDS_I8MM)
  if (has_dot_products() && has_i8mm_and_bf16()) usable[count++] = &neon_i8mm;
#endif
  if (has_dot_products()) usable[count++] = &neon;
  return count;
}

#else
static int find_vector_sets(const Isa** usable) { return 0; }
#endif

// Returns one of the instruction sets that this CPU has. Rank 0 is the default, and a rank past the last gives null.
EXPORT const Isa* usable_isa(int rank) {
  const Isa* usable[8] = {0};
  usable[find_vector_sets(usable)] = &plain;
  return rank < 8 ? usable[rank] : NULL;
}

// Linux lets a process use AMX only once it has asked. That enlarges its signal frames, so it asks only if need be.
EXPORT bool ask_for_amx(void) {
#if defined(__linux__) && defined(__x86_64__)
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
  return true;
#endif
}
