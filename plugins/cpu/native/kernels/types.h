// Weight types, and how the inner loops read them. A code is one quantised weight, and a word is 32 bits.
//
// A panel is LANES rows whose blocks are interleaved field by field: the field at byte n of a stored block lies at byte
// n * LANES of the panel's block. A vector therefore holds one field of every row, no sum crosses lanes, and the
// weights keep their stored size.

// One line for each weight type. The columns are the fields of `Layout`:
//   name
//   weights, bytes   the size of a block
//   half_at, halves  the byte at which its float16 fields start, and their number; the rest is read as words
//   bits             the width of a code, or 0 for a float type
//   span             the number of weights that share a scale
//   zero             the code that means zero
//   has_offsets      whether each span also has an offset
#define EACH_TYPE(X)                                 \
  X(F32, 8, 32, 0, 0, 0, 0, 0, false)                \
  X(F16, 8, 16, 0, 8, 0, 0, 0, false)                \
  X(BF16, 8, 16, 0, 0, 0, 0, 0, false)               \
  X(Q8_0, 32, 34, 0, 1, 8, 32, BYTE_ZERO, false)     \
  X(Q4_0, 32, 18, 0, 1, 4, 32, 8, false)             \
  X(Q4_1, 32, 20, 0, 2, 4, 32, 0, true)              \
  X(Q5_0, 32, 22, 0, 1, 5, 32, 16, false)            \
  X(Q5_1, 32, 24, 0, 2, 5, 32, 0, true)              \
  X(Q2_K, 256, 84, 80, 2, 2, 16, 0, true)            \
  X(Q3_K, 256, 110, 108, 1, 3, 16, 4, false)         \
  X(Q4_K, 256, 144, 0, 2, 4, 32, 0, true)            \
  X(Q5_K, 256, 176, 0, 2, 5, 32, 0, true)            \
  X(Q6_K, 256, 210, 208, 1, 6, 16, 32, false)        \
  X(IQ4_NL, 32, 18, 0, 1, 8, 32, BYTE_ZERO, false)   \
  X(IQ4_XS, 256, 136, 0, 2, 8, 32, BYTE_ZERO, false) \
  X(Q8_16, 32, 36, 0, 2, 8, 16, BYTE_ZERO, false)

enum { BYTE_ZERO = SIGNED_CODES ? 0 : 128, LARGEST_BLOCK = 210 };

#define AS_ENUM(name, ...) name,
#define AS_LAYOUT(name, ...) {#name, __VA_ARGS__},

typedef enum { EACH_TYPE(AS_ENUM) TYPE_COUNT } Type;

typedef struct {
  const char* name;
  int weights, bytes, half_at, halves, bits, span, zero;
  bool has_offsets;
} Layout;

static const Layout LAYOUTS[] = {EACH_TYPE(AS_LAYOUT)};

static int type_named(const char* name) {
  int type = TYPE_COUNT - 1;
  while (type >= 0 && strcmp(LAYOUTS[type].name, name)) --type;
  return type;
}

INLINE int blocks_in_row(const Matrix* matrix) { return ceil_div(matrix->columns, LAYOUTS[matrix->type].weights); }

INLINE uint8_t* panel_at(const Matrix* matrix, int panel) {
  return matrix->panels + (size_t)panel * blocks_in_row(matrix) * LAYOUTS[matrix->type].bytes * LANES;
}

INLINE Words word(const uint8_t* block, int at) { return (Words)load(block + at * LANES); }

INLINE Floats half(const uint8_t* block, int at) { return load_halves(block + at * LANES); }

// Reads the word at byte `at`. From each of its four bytes, takes `bits` bits at bit `from` and moves them to bit `to`.
INLINE Words fields(const uint8_t* block, int at, int from, int bits, int to) {
  const Words stored = word(block, at);
  return (from >= to ? stored >> (from - to) : stored << (to - from)) & (((1u << bits) - 1) << to) * 0x01010101u;
}

// Reads `bits` bits at bit `from` of one byte: number `index` of the words that start at byte `at`.
INLINE Ints field(const uint8_t* block, int at, int index, int from, int bits) {
  return (Ints)(word(block, at + index / 4 * 4) >> (index % 4 * 8 + from) & ((1u << bits) - 1));
}

// Maps the 4-bit indexes of IQ4_NL and IQ4_XS to the 8-bit codes that they stand for.
INLINE Words levels(Words indexes) {
  enum { Z = BYTE_ZERO };
  static const uint8_t LEVELS[16] = {Z - 127, Z - 104, Z - 83, Z - 65, Z - 49, Z - 35, Z - 22, Z - 10,
                                     Z + 1,   Z + 13,  Z + 25, Z + 38, Z + 53, Z + 69, Z + 89, Z + 113};
  return look_up(LEVELS, indexes);
}

INLINE Ints shorts(const uint8_t* block, int at) {
  uint16_t __attribute__((vector_size(2 * LANES))) stored;
  memcpy(&stored, block + at * LANES, sizeof stored);
  return __builtin_convertvector(stored, Ints);
}

// Codes 4i to 4i + 3 of group `g`, one in each byte. A group is 32 consecutive weights of the block.
INLINE Words codes_of(Type type, const uint8_t* block, int g, int i) {
  switch (type) {
    case Q8_0: return word(block, 2 + 4 * i) ^ BYTE_ZERO * 0x01010101u;
    case Q8_16: return word(block, 4 + 4 * i) ^ BYTE_ZERO * 0x01010101u;
    case IQ4_NL: return levels(fields(block, 2 + i % 4 * 4, i / 4 * 4, 4, 0));
    case IQ4_XS: return levels(fields(block, 8 + 16 * g + i % 4 * 4, i / 4 * 4, 4, 0));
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
INLINE Floats six_bits(const uint8_t* block, int which, int s) {
  if (s < 4) return to_floats(field(block, 4 + 4 * which, s, 0, 6));
  return to_floats(field(block, 12, s - 4, 4 * which, 4) | field(block, 4 + 4 * which, s - 4, 6, 2) << 4);
}

// The scale of the block's span `s`, in which a weight is scale * (code - zero) + offset.
INLINE Floats scale_of(Type type, const uint8_t* block, int s) {
  const Floats common = half(block, LAYOUTS[type].half_at);
  switch (type) {
    case Q2_K: return common * to_floats(field(block, 0, s, 0, 4));
    case Q3_K:
      return common *
             to_floats((field(block, 96, s % 8, s / 8 * 4, 4) | field(block, 104, s % 4, s / 4 * 2, 2) << 4) - 32);
    case Q4_K:
    case Q5_K: return common * six_bits(block, 0, s);
    case Q6_K: return common * to_floats((Ints)(word(block, 192 + s / 4 * 4) << (24 - s % 4 * 8)) >> 24);
    case IQ4_XS:
      return common * to_floats((field(block, 4, s / 2, s % 2 * 4, 4) | (shorts(block, 2) >> 2 * s & 3) << 4) - 32);
    case Q8_16: return half(block, 2 * s);
    default: return common;
  }
}

INLINE Floats offset_of(Type type, const uint8_t* block, int s) {
  if (!LAYOUTS[type].has_offsets) return splat(0);
  const Floats common = half(block, LAYOUTS[type].half_at + 2);
  if (type == Q2_K) return -common * to_floats(field(block, 0, s, 4, 4));
  return type == Q4_K || type == Q5_K ? -common * six_bits(block, 1, s) : common;
}

// Dequantises eight of a block's weights, starting at number 8 * run.
INLINE void floats_of(Type type, const uint8_t* block, int run, Floats weights[8]) {
  const Layout layout = LAYOUTS[type];
  if (!layout.bits) {
    UNROLL for (int i = 0; i < 8; ++i) {
      if (type == F32) weights[i] = (Floats)word(block, 4 * i);
      if (type == F16) weights[i] = half(block, 2 * i);
      if (type == BF16) weights[i] = (Floats)(i % 2 ? word(block, 2 * i - 2) & 0xffff0000u : word(block, 2 * i) << 16);
    }
    return;
  }
  const Floats scale = scale_of(type, block, 8 * run / layout.span),
               offset = offset_of(type, block, 8 * run / layout.span);
  for (int i = 0; i < 2; ++i) {
    const Words codes = codes_of(type, block, run / 4, run % 4 * 2 + i);
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      const Words top = codes << (24 - 8 * byte);
      const Ints code = SIGNED_CODES ? (Ints)top >> 24 : (Ints)(top >> 24);
      weights[4 * i + byte] = scale * to_floats(code - layout.zero) + offset;
    }
  }
}

// `floats_of` for a type that is known only at run time. Its callers need small code more than speed.
static __attribute__((noinline)) void any_floats_of(Type type, const uint8_t* block, int run, Floats weights[8]) {
  floats_of(type, block, run, weights);
}
