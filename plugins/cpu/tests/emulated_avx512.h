// The AVX-512 intrinsics that the kernels use, as Intel defines them, so that a CPU with AVX2 can test the rest.
#include <immintrin.h>

#define BEGIN_TARGET(names)
#define END_TARGET
#define KEEP_ORDER(vector)

typedef union {
  __m512 floats;
  __m512i words;
  __m256 halves[2];
  __m128i quarters[4];
  int ints[16];
  short shorts[32];
  unsigned char bytes[64];
} Wide;

static inline __m512i dot_bytes(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  Wide out = {.words = sums}, a = {.words = unsigned_bytes}, b = {.words = signed_bytes};
  for (int i = 0; i < 64; ++i) out.ints[i / 4] += a.bytes[i] * (signed char)b.bytes[i];
  return out.words;
}

static inline __m512i dot_shorts(__m512i sums, __m512i left, __m512i right) {
  Wide out = {.words = sums}, a = {.words = left}, b = {.words = right};
  for (int i = 0; i < 32; ++i) out.ints[i / 2] += a.shorts[i] * b.shorts[i];
  return out.words;
}

static inline __m512 dot_bf16(__m512 sums, __m512bh left, __m512bh right) {
  const Wide a = {.words = (__m512i)left}, b = {.words = (__m512i)right};
  Wide terms[2][2];
  for (int i = 0; i < 32; ++i) {
    terms[i % 2][0].ints[i / 2] = (unsigned)a.shorts[i] << 16,
                             terms[i % 2][1].ints[i / 2] = (unsigned)b.shorts[i] << 16;
  }
  return sums + terms[1][0].floats * terms[1][1].floats + terms[0][0].floats * terms[0][1].floats;
}

static inline __m512i widened_bytes(__m256i bytes) {
  Wide out;
  for (int i = 0; i < 32; ++i) out.shorts[i] = ((const signed char*)&bytes)[i];
  return out.words;
}

static inline __m512i permuted(__m512i first, __m512i indexes, __m512i second) {
  const Wide tables[2] = {{.words = first}, {.words = second}};
  Wide out = {.words = indexes};
  for (int i = 0; i < 32; ++i) out.shorts[i] = tables[out.shorts[i] >> 5 & 1].shorts[out.shorts[i] & 31];
  return out.words;
}

static inline __mmask32 tested(__m512i values, short bits) {
  __mmask32 mask = 0;
  for (int i = 0; i < 32; ++i) mask |= (unsigned)((((Wide){.words = values}).shorts[i] & bits) != 0) << i;
  return mask;
}

static inline __m512i blended(__mmask32 mask, __m512i unset, __m512i set) {
  Wide out = {.words = unset};
  for (int i = 0; i < 32; ++i) out.shorts[i] = mask >> i & 1 ? ((Wide){.words = set}).shorts[i] : out.shorts[i];
  return out.words;
}

static inline __m512 fused(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

static inline __m512 greater(__m512 a, __m512 b) {
  for (int i = 0; i < 16; ++i) b[i] = a[i] > b[i] ? a[i] : b[i];
  return b;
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
#undef _mm512_mask_blend_epi16
#undef _mm512_inserti32x4
#define _mm512_inserti32x4 inserted
#define _mm512_castsi128_si512 repeated
#define _mm512_cvtps_ph(floats, rounding) narrowed(floats)
#define _mm512_cvtph_ps widened
#define _mm512_shuffle_epi8 shuffled
#define _mm512_broadcast_i32x4 repeated
#define _mm512_fmadd_ps fused
#define _mm512_dpbusd_epi32 dot_bytes
#define _mm512_dpwssd_epi32 dot_shorts
#define _mm512_dpbf16_ps dot_bf16
#define _mm512_cvtepi8_epi16 widened_bytes
#define _mm512_permutex2var_epi16 permuted
#define _mm512_set1_epi16(value) (value)
#define _mm512_test_epi16_mask tested
#define _mm512_mask_blend_epi16 blended
#define _mm512_max_ps greater
