// Unpacks one span of a panel's block, which types.h describes, into the form that the products take.

// For a quantised type, each byte of `codes` is one weight, which is scale * (code - zero) + offset. For a float type,
// they are eight columns of float32.
typedef struct {
  Words codes[8];
  Floats scale, offset;
} Span;

// Map 4-bit indexes to the codes that they stand for.
INLINE Words iq4_levels(Words indexes) {
  enum { Z = BYTE_ZERO };
  static const uint8_t LEVELS[16] = {Z - 127, Z - 104, Z - 83, Z - 65, Z - 49, Z - 35, Z - 22, Z - 10,
                                     Z + 1,   Z + 13,  Z + 25, Z + 38, Z + 53, Z + 69, Z + 89, Z + 113};
  return look_up(LEVELS, indexes);
}

INLINE Words fp4_levels(Words indexes) {
  static const uint8_t LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};  // 16 + twice each
  return look_up(LEVELS, indexes);
}

// TQ1_0 reads each byte as a fraction of 256, whose digits in base 3 are codes. This gives codes 4n to 4n + 3.
INLINE Words ternary_digits(const uint8_t* block, unsigned n) {
  static const uint8_t POWERS[] = {1, 3, 9, 27, 81};
  const unsigned at = n < 40 ? n % 8 : n < 60 ? 8 + n % 4 : 12, digit = n < 40 ? n / 8 : n < 60 ? n / 4 - 10 : n - 60;
  const Words even = (word(block, 4 * at) & 0x00ff00ff) * POWERS[digit] & 0x00ff00ff;
  const Words odd = (word(block, 4 * at) >> 8 & 0x00ff00ff) * POWERS[digit] & 0x00ff00ff;
  return (even * 3 >> 8 & 0x00030003) | (odd * 3 & 0x03000300);
}

// Codes 4i to 4i + 3 of group `g`, one in each byte. A group is 32 consecutive weights of the block.
INLINE Words codes_of(Type type, const uint8_t* block, unsigned g, unsigned i) {
  switch (type) {
    case Q8_0: return word(block, 2 + 4 * i) ^ BYTE_ZERO * 0x01010101u;
    case IQ4_NL: return iq4_levels(fields(block, 2 + i % 4 * 4, i / 4 * 4, 4, 0));
    case IQ4_XS: return iq4_levels(fields(block, 8 + 16 * g + i % 4 * 4, i / 4 * 4, 4, 0));
    case MXFP4: return fp4_levels(fields(block, 1 + i % 4 * 4, i / 4 * 4, 4, 0));
    case NVFP4: return fp4_levels(fields(block, 4 + 16 * g + i / 4 * 8 + i % 2 * 4, i % 4 / 2 * 4, 4, 0));
    case TQ1_0: return ternary_digits(block, 8 * g + i);
    case TQ2_0: return fields(block, g / 4 * 32 + 4 * i, g % 4 * 2, 2, 0);
    case Q4_0: return fields(block, 2 + i % 4 * 4, i / 4 * 4, 4, 0);
    case Q4_1: return fields(block, 4 + i % 4 * 4, i / 4 * 4, 4, 0);
    case Q5_0: return fields(block, 6 + i % 4 * 4, i / 4 * 4, 4, 0) | fields(block, 2, i, 1, 4);
    case Q5_1: return fields(block, 8 + i % 4 * 4, i / 4 * 4, 4, 0) | fields(block, 4, i, 1, 4);
    case Q2_K: return fields(block, 16 + g / 4 * 32 + 4 * i, g % 4 * 2, 2, 0);
    case Q3_K: return fields(block, 32 + g / 4 * 32 + 4 * i, g % 4 * 2, 2, 0) | fields(block, 4 * i, g, 1, 2);
    case Q4_K: return fields(block, 16 + g / 2 * 32 + 4 * i, g % 2 * 4, 4, 0);
    case Q5_K: return fields(block, 48 + g / 2 * 32 + 4 * i, g % 2 * 4, 4, 0) | fields(block, 16 + 4 * i, g, 1, 4);
    default:
      return fields(block, g / 4 * 64 + g % 2 * 32 + 4 * i, g % 4 / 2 * 4, 4, 0) |
             fields(block, 128 + g / 4 * 32 + 4 * i, g % 4 * 2, 2, 4);
  }
}

// Q4_K and Q5_K keep eight 6-bit scales (`which` is 0) and eight minima (1) in twelve bytes.
INLINE Floats six_bits(const uint8_t* block, int which, unsigned s) {
  if (s < 4) return to_floats(field(block, 4 + 4 * which, s % 4, 0, 6));
  return to_floats(field(block, 12, s % 4, 4 * which, 4) | field(block, 4 + 4 * which, s % 4, 6, 2) << 4);
}

INLINE Floats iq4_xs_factor(const uint8_t* block, unsigned s) {
  Halves high;
  memcpy(&high, block + 2 * LANES, sizeof high);
  return to_floats((field(block, 4, s / 2, s % 2 * 4, 4) | (__builtin_convertvector(high, Ints) >> 2 * s & 3) << 4) -
                   32);
}

// MXFP4's scale is a float32's exponent alone. Like the next, it is halved, since the levels are doubled.
INLINE Floats mxfp4_scale(const uint8_t* block) {
  Bytes exponents;
  memcpy(&exponents, block, sizeof exponents);
  return (Floats)(__builtin_convertvector(__builtin_convertvector(exponents, Halves), Words) << 23) * 0.5f;
}

// NVFP4's scale has four bits of exponent and three of mantissa. GGML reads its NaN as zero.
INLINE Floats nvfp4_scale(const uint8_t* block, unsigned s) {
  const Ints bits = field(block, 0, s, 0, 7);
  const Floats scale = choose(bits < 8, to_floats(bits) * 0x1p-10f, (Floats)((bits << 20) + (119 << 23)));
  return choose(field(block, 0, s, 0, 8) == 127, splat(0), scale);
}

INLINE Floats scale_of(Type type, const uint8_t* block, unsigned s) {
  const Floats common = half(block, LAYOUTS[type].half_at);
  switch (type) {
    case Q2_K: return common * to_floats(field(block, 0, s, 0, 4));
    case Q3_K:
      return common *
             to_floats((field(block, 96, s % 8, s / 8 * 4, 4) | field(block, 104, s % 4, s / 4 * 2, 2) << 4) - 32);
    case Q4_K:
    case Q5_K: return common * six_bits(block, 0, s);
    case Q6_K: return common * to_floats((Ints)(word(block, 192 + s / 4 * 4) << (24 - s % 4 * 8)) >> 24);
    case IQ4_XS: return common * iq4_xs_factor(block, s);
    case MXFP4: return mxfp4_scale(block);
    case NVFP4: return nvfp4_scale(block, s);
    default: return common;
  }
}

INLINE Floats offset_of(Type type, const uint8_t* block, unsigned s) {
  if (!LAYOUTS[type].has_offsets) return splat(0);
  const Floats common = half(block, LAYOUTS[type].half_at + 2);
  if (type == Q2_K) return -common * to_floats(field(block, 0, s, 4, 4));
  return type == Q4_K || type == Q5_K ? -common * six_bits(block, 1, s) : common;
}

INLINE Words floats_of(Type type, const uint8_t* block, int i) {
  if (type == BF16) return i % 2 ? word(block, 2 * i - 2) & 0xffff0000u : word(block, 2 * i) << 16;
  return type == F16 ? (Words)half(block, 2 * i) : word(block, 4 * i);
}

INLINE bool has_grid(Type type) { return LAYOUTS[type].stride > 1; }

INLINE int spans_in_group(Layout layout) { return layout.span == 16 ? 2 : 1; }

// Unpacks span number `part` of the block's group `g`. A float type's block is one group of one span.
INLINE void unpack(Type type, const uint8_t* block, const uint16_t* grid, unsigned g, unsigned part, Span* span) {
  const Layout layout = LAYOUTS[type];
  const unsigned s = g * spans_in_group(layout) + part, count = layout.span / 4;
  if (!layout.bits) {
    UNROLL for (int i = 0; i < 8; ++i) span->codes[i] = floats_of(type, block, i);
  } else if (has_grid(type)) {
    UNROLL for (unsigned i = 0; i < count; i += 4) {
      const unsigned n = 2 * g + part + i / 4;
      if (layout.stride == 4) unpack_long_runs(type, block, grid, n, span->codes + i);
      if (layout.stride == 2) unpack_short_runs(type, block, grid, n, span->codes + i);
    }
    span->scale = grid_scale(type, block, s);
    span->offset = splat(0);
    if (type == IQ1_S)
      span->offset = span->scale * choose(iq1_s_extras(block, s) > 0x7fff, splat(-1.125f), splat(-0.875f));
  } else {
    UNROLL for (unsigned i = 0; i < count; ++i) span->codes[i] = codes_of(type, block, g, part * count + i);
    span->scale = scale_of(type, block, s);
    span->offset = offset_of(type, block, s);
  }
}

// `unpack` for a type that is known only at run time.
typedef void Unpacker(const uint8_t* block, const uint16_t* grid, unsigned g, Span* spans);

#define AS_UNPACKER(name, ...)                                                                                       \
  static NOINLINE void unpack_##name(const uint8_t* block, const uint16_t* grid, unsigned g, Span* restrict spans) { \
    UNROLL for (int part = 0; part < spans_in_group(LAYOUTS[name]); ++part)                                          \
        unpack(name, block, grid, g, part, spans + part);                                                            \
  }
#define AS_UNPACKER_ENTRY(name, ...) unpack_##name,

EACH_TYPE(AS_UNPACKER)
static Unpacker* const UNPACKERS[] = {EACH_TYPE(AS_UNPACKER_ENTRY)};

INLINE int groups_in_block(Layout layout) { return most(1, layout.weights / 32); }

// Dequantises the block's group `g`, and returns the number of its columns.
static int dequantise(const Matrix* matrix, const uint8_t* block, int g, Floats weights[32]) {
  const Layout layout = LAYOUTS[matrix->type];
  Span spans[2];
  UNPACKERS[matrix->type](block, matrix->grid, g, spans);
  if (!layout.bits) return memcpy(weights, spans->codes, sizeof spans->codes), 8;
  for (int i = 0, count = layout.span / 4; i < 8; ++i) {
    const Span* span = &spans[i >= count];
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      const Words top = span->codes[i & (count - 1)] << (24 - 8 * byte);
      const Ints code = SIGNED_CODES ? (Ints)top >> 24 : (Ints)(top >> 24);
      weights[column_of(layout.stride, i, byte)] = span->scale * to_floats(code - layout.zero) + span->offset;
    }
  }
  return 32;
}
