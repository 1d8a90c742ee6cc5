#if defined(__x86_64__)
#include <immintrin.h>

#include "../isa.h"

BEGIN_TARGET("avx512f,avx512bw,fma,f16c")

enum { SATURATES = true, EXTENSIONS = 0, TILE_PANELS = 1, TILE_TOKENS = 1 };
#include "avx512.h"

#define INTRINSIC(name) _mm512_##name
#include "dot_in_shorts.h"

#include "../kernels/all.h"
DEFINE_ISA(avx512, 0);

END_TARGET
#endif
