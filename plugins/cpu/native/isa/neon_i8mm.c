#include "../isa.h"

#if defined(BUILDS_I8MM)
#include <arm_neon.h>

#if defined(__clang__)
BEGIN_TARGET("dotprod,i8mm,bf16")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm+bf16")
#endif

enum { EXTENSIONS = BF16_DOT, TILE_PANELS = 2, TILE_TOKENS = 2 };
#include "neon.h"

// One instruction multiplies eight columns of two tokens with those of two rows, so a panel takes two.
#define HAS_DOT_TILE
INLINE void dot_tile(const Words* const* codes, int count, const uint32_t* x, int words, int bits,
                     Ints products[TILE_TOKENS][TILE_PANELS]) {
  UNROLL for (int p = 0; p < TILE_PANELS; ++p) {
    int32x4_t low = vdupq_n_s32(0), high = low;
    UNROLL for (int i = 0; i < count; i += 2) {
      const int8x16_t tokens = vcombine_s8(vld1_s8((const int8_t*)(x + i)), vld1_s8((const int8_t*)(x + words + i)));
      const uint32x4_t first = (uint32x4_t)codes[p][i], second = (uint32x4_t)codes[p][i + 1];
      low = vmmlaq_s32(low, tokens, (int8x16_t)vzip1q_u32(first, second));
      high = vmmlaq_s32(high, tokens, (int8x16_t)vzip2q_u32(first, second));
    }
    products[0][p] = (Ints)vzip1q_s64((int64x2_t)low, (int64x2_t)high);
    products[1][p] = (Ints)vzip2q_s64((int64x2_t)low, (int64x2_t)high);
  }
}

#define HAS_BF16_DOT
INLINE Floats add_bf16_pairs(Floats sums, Words a, Words b) {
  return (Floats)vbfdotq_f32((float32x4_t)sums, vreinterpretq_bf16_u32((uint32x4_t)a),
                             vreinterpretq_bf16_u32((uint32x4_t)b));
}

#include "../kernels/all.h"
DEFINE_ISA(neon_i8mm, BF16_DOT);

END_TARGET
#endif
