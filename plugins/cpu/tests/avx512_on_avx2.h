// The AVX-512 intrinsics that the kernels use, as Intel defines them, so that a CPU with AVX2 can test the rest.
#include <immintrin.h>

#define __AVX512VNNI__ 1

typedef union {
  __m512 floats;
  __m512i words;
  __m256 halves[2];
  __m128i quarters[4];
  int ints[16];
  unsigned char bytes[64];
} Wide;

static inline __m512i dot_bytes(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  Wide out = {.words = sums}, a = {.words = unsigned_bytes}, b = {.words = signed_bytes};
  for (int i = 0; i < 64; ++i) out.ints[i / 4] += a.bytes[i] * (signed char)b.bytes[i];
  return out.words;
}

static inline __m512 fused(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

static inline __m512 widened(__m256i halves) {
  const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
  return (Wide){.halves = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.floats;
}

static inline __m256i narrowed(__m512 floats) {
  const Wide both = {floats};
  return _mm256_set_m128i(_mm256_cvtps_ph(both.halves[1], 0), _mm256_cvtps_ph(both.halves[0], 0));
}

static inline __m512i shuffled(__m512i tables, __m512i indexes) {
  Wide out = {.words = indexes}, in = {.words = tables};
  for (int i = 0; i < 4; ++i) out.quarters[i] = _mm_shuffle_epi8(in.quarters[i], out.quarters[i]);
  return out.words;
}

static inline __m512i repeated(__m128i x) { return (Wide){.quarters = {x, x, x, x}}.words; }

static inline __m512i inserted(__m512i into, __m128i x, int quarter) {
  Wide out = {.words = into};
  out.quarters[quarter] = x;
  return out.words;
}

#undef _mm512_cvtps_ph
#undef _mm512_inserti32x4
#define _mm512_inserti32x4 inserted
#define _mm512_castsi128_si512 repeated
#define _mm512_cvtps_ph(floats, rounding) narrowed(floats)
#define _mm512_cvtph_ps widened
#define _mm512_shuffle_epi8 shuffled
#define _mm512_broadcast_i32x4 repeated
#define _mm512_fmadd_ps fused
#define _mm512_dpbusd_epi32 dot_bytes
#define _mm512_setzero_si512() ((__m512i){0})
