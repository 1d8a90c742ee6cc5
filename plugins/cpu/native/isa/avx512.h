// The vector primitives that both AVX-512 builds share. Each build adds its own integer products.

enum { LANES = 16, REGISTERS = 32, SIGNED_CODES = false, COPIES = 1 };
#include "../kernels/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }

INLINE Floats load_halves(const void* halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(halves)); }

INLINE void store_halves(void* halves, Floats values) { _mm256_storeu_si256(halves, _mm512_cvtps_ph(values, 0)); }

INLINE Words load_bytes(const void* bytes) { return (Words)_mm512_cvtepi8_epi16(_mm256_loadu_si256(bytes)); }

INLINE Words load_quads(const uint8_t* place, size_t stride) {
  __m512i quads = _mm512_castsi128_si512(_mm_loadu_si128((const void*)place));
  quads = _mm512_inserti32x4(quads, _mm_loadu_si128((const void*)(place + stride)), 1);
  quads = _mm512_inserti32x4(quads, _mm_loadu_si128((const void*)(place + 2 * stride)), 2);
  return (Words)_mm512_inserti32x4(quads, _mm_loadu_si128((const void*)(place + 3 * stride)), 3);
}

INLINE Words look_up(const void* table, Words indexes) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)indexes);
}

// Looks every index up in each 64 entries of the table, and lets its higher bits choose. A gather would be slower.
#define HAS_LOOK_UP_RUNS
INLINE Words look_up_runs(const uint16_t* table, int size, Words indexes) {
  __m512i found[6];  // those at place n are from 64 * 2^n entries, and wait for the next as many
  UNROLL for (int part = 0; part < size / 64; ++part) {
    const uint16_t* entries = table + 64 * part;
    __m512i runs = _mm512_permutex2var_epi16((__m512i)load(entries), (__m512i)indexes, (__m512i)load(entries + 32));
    const int merges = __builtin_ctz(~part);
    UNROLL for (int n = 0; n < 5; ++n) {
      if (n >= merges) continue;
      const __mmask32 is_later = _mm512_test_epi16_mask((__m512i)indexes, _mm512_set1_epi16(64 << n));
      runs = _mm512_mask_blend_epi16(is_later, found[n], runs);
    }
    found[merges] = runs;
  }
  return (Words)found[__builtin_ctz(size / 64)];
}
