#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#include "../isa.h"

static bool is_amd;

static __attribute__((constructor)) void find_vendor(void) {
  unsigned vendor = 0;
  __get_cpuid_max(0, &vendor);
  is_amd = vendor == signature_AMD_ebx;
}

BEGIN_TARGET("avx512f,avx512bw,avx512vnni,avx512bf16,amx-tile,amx-int8,fma,f16c")

enum { SATURATES = false, EXTENSIONS = BF16_DOT | AMX_TILES, TILE_PANELS = 2, TILE_TOKENS = 4 };
#include "avx512.h"

INLINE Ints add_dot(Ints sums, Words codes, Words x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
}

INLINE Ints add_pairs(Ints sums, Words a, const void* b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)broadcast_word(b));
}

#define HAS_AMX
#define HAS_BF16_DOT
INLINE Floats add_bf16_pairs(Floats sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }

// Zen 5 reads one stream, fetched in two stages, up to a third faster than four. Intel's cores want more streams.
#define HAS_STREAMS
INLINE int streams_for(int tokens) { return is_amd ? least(tokens, TILE_PANELS) : 4; }

INLINE int near_prefetch(int tokens) { return is_amd || tokens > 8 ? 512 : 1024; }

INLINE int far_prefetch(int tokens) { return is_amd && tokens <= 8 ? 8192 : 0; }

#include "tile_of_dots.h"

#include "../kernels/all.h"
DEFINE_ISA(avx512_vnni, 0);
DEFINE_ISA(avx512_bf16, BF16_DOT);
DEFINE_ISA(amx, BF16_DOT | AMX_TILES);

END_TARGET
#endif
