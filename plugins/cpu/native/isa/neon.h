// The vector primitives that both NEON builds share.

enum { LANES = 4, REGISTERS = 32, SIGNED_CODES = true, SATURATES = false, COPIES = 1 };
#include "../kernels/vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

INLINE Floats load_halves(const void* halves) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(halves))); }

INLINE void store_halves(void* halves, Floats values) {
  vst1_u8(halves, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)values)));
}

INLINE Words load_bytes(const void* bytes) { return (Words)vmovl_s8(vld1_s8(bytes)); }

// Separating the first terms from the second costs little, since many calls share one `a`.
INLINE Ints add_pairs(Ints sums, Words a, const void* b) {
  const int16x8_t terms = (int16x8_t)a;
  const int16x4_t given = vreinterpret_s16_u32(vld1_dup_u32(b));
  const int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vget_low_s16(vuzp1q_s16(terms, terms)), given, 0);
  return (Ints)vmlal_lane_s16(first, vget_low_s16(vuzp2q_s16(terms, terms)), given, 1);
}

INLINE Words load_quads(const uint8_t* place, size_t stride) { return (Words)load(place); }

INLINE Words look_up(const void* table, Words indexes) {
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
}

INLINE Ints dot(const Words* codes, int count, const uint32_t* x, int bits) {
  Ints total = {0};
  UNROLL for (int i = 0; i < count; i += 4) {
    const int8x16_t sixteen = vld1q_s8((const int8_t*)(x + i));
    int32x4_t sum = vdotq_laneq_s32(vdupq_n_s32(0), (int8x16_t)codes[i], sixteen, 0);
    sum = vdotq_laneq_s32(sum, (int8x16_t)codes[i + 1], sixteen, 1);
    sum = vdotq_laneq_s32(sum, (int8x16_t)codes[i + 2], sixteen, 2);
    total += (Ints)vdotq_laneq_s32(sum, (int8x16_t)codes[i + 3], sixteen, 3);
  }
  return total;
}
