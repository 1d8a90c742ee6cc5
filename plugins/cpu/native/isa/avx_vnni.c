#if defined(__x86_64__)
#include <immintrin.h>

#include "../isa.h"

BEGIN_TARGET("avx2,fma,f16c,avxvnni")

enum { SATURATES = false, COPIES = 1, TILE_PANELS = 1, TILE_TOKENS = 4 };
#include "avx2.h"

INLINE Ints add_dot(Ints sums, Words codes, Words x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
}

INLINE Ints add_pairs(Ints sums, Words a, const void* b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)broadcast_word(b));
}

#include "tile_of_dots.h"

#include "../kernels/all.h"
DEFINE_ISA(avx_vnni, 0);

END_TARGET
#endif
