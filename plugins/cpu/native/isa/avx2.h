// The vector primitives that both builds for 256 bits share. Each build adds its own integer products.

enum { LANES = 8, REGISTERS = 16, SIGNED_CODES = false, EXTENSIONS = 0 };
#include "../kernels/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }

INLINE Floats load_halves(const void* halves) { return _mm256_cvtph_ps(_mm_loadu_si128(halves)); }

INLINE void store_halves(void* halves, Floats values) { _mm_storeu_si128(halves, _mm256_cvtps_ph(values, 0)); }

INLINE Words load_bytes(const void* bytes) { return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes)); }

INLINE Words load_quads(const uint8_t* place, size_t stride) {
  return (Words)_mm256_loadu2_m128i((const void*)(place + stride), (const void*)place);
}

INLINE Words look_up(const void* table, Words indexes) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)indexes);
}
