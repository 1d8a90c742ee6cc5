// The vector primitives that both AVX-512 builds share. Each build adds its own `dot`.

enum { LANES = 16, REGISTERS = 32, SIGNED_CODES = false, COPIES = 1 };
#include "../kernels/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_halves(const void* halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(halves)); }

INLINE void store_halves(void* halves, Floats values) { _mm256_storeu_si256(halves, _mm512_cvtps_ph(values, 0)); }

INLINE Words load_quads(const uint8_t* place, size_t stride) {
  __m512i quads = _mm512_castsi128_si512(_mm_loadu_si128((const void*)place));
  quads = _mm512_inserti32x4(quads, _mm_loadu_si128((const void*)(place + stride)), 1);
  quads = _mm512_inserti32x4(quads, _mm_loadu_si128((const void*)(place + 2 * stride)), 2);
  return (Words)_mm512_inserti32x4(quads, _mm_loadu_si128((const void*)(place + 3 * stride)), 3);
}

INLINE Words look_up(const void* table, Words indexes) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)indexes);
}
