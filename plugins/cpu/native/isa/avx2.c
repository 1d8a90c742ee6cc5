#if defined(__x86_64__)
#include <immintrin.h>

#include "../isa.h"

BEGIN_TARGET("avx2,fma,f16c")

enum { SATURATES = true, COPIES = 8, TILE_PANELS = 1, TILE_TOKENS = 1 };
#include "avx2.h"

#define INTRINSIC(name) _mm256_##name
#include "dot_in_shorts.h"

#include "../kernels/all.h"
DEFINE_ISA(avx2, 0);

END_TARGET
#endif
