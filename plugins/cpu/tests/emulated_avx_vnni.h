// The two AVX-VNNI intrinsics that the kernels use, as Intel defines them, so that a CPU with AVX2 can test the rest.
#include <immintrin.h>

#define BEGIN_TARGET(names)
#define END_TARGET

static inline __m256i dot_bytes(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  __v8si out = (__v8si)sums;
  for (int i = 0; i < 32; ++i) out[i / 4] += ((__v32qu)unsigned_bytes)[i] * ((__v32qs)signed_bytes)[i];
  return (__m256i)out;
}

static inline __m256i dot_shorts(__m256i sums, __m256i a, __m256i b) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

#define _mm256_dpbusd_avx_epi32 dot_bytes
#define _mm256_dpwssd_avx_epi32 dot_shorts
