#if defined(__x86_64__)
#include <immintrin.h>

#include "../isa.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni,fma,f16c"))), apply_to = function)
#elif !defined(__AVX512VNNI__)
#pragma GCC target("avx512f,avx512bw,avx512vnni,fma,f16c")
#endif

#define ISA avx512_vnni
enum { SATURATES = false };
#include "avx512.h"

// Two separate sums let the instructions overlap, since each one waits for the last result in its own sum.
INLINE Ints dot(const Words* codes, int count, const uint32_t* x, int bits) {
  __m512i sums[2] = {_mm512_setzero_si512(), _mm512_setzero_si512()};
  UNROLL for (int i = 0; i < count; ++i) {
    sums[i / 4] = _mm512_dpbusd_epi32(sums[i / 4], (__m512i)codes[i], (__m512i)input(x, i));
  }
  return (Ints)sums[0] + (Ints)sums[1];
}

#include "../kernels/all.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
