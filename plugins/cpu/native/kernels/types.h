// Weight types, and where their fields lie in memory. A code is one quantised weight, and a word is 32 bits.
//
// A panel is LANES rows whose blocks are interleaved field by field: the field at byte n of a stored block lies at byte
// n * LANES of the panel's block. A vector therefore holds one field of every row, no sum crosses lanes, and the
// weights keep their stored size.

// One line for each weight type. The columns are the fields of `Layout`:
//   name
//   weights, bytes   the size of a block
//   half_at, halves  the byte at which its float16 fields start, and their number. A block of an odd size starts with
//                    a field of one byte. The rest is read as words.
//   bits             the width of a code, or 0 for a float type
//   span             the number of weights that share a scale
//   zero             the code that means zero
//   has_offsets      whether each span also has an offset
//   stride           how many columns apart the four codes of a word are
#define EACH_TYPE(X)                                    \
  X(F32, 8, 32, 0, 0, 0, 8, 0, false, 1)                \
  X(F16, 8, 16, 0, 8, 0, 8, 0, false, 1)                \
  X(BF16, 8, 16, 0, 0, 0, 8, 0, false, 1)               \
  X(Q8_0, 32, 34, 0, 1, 8, 32, BYTE_ZERO, false, 1)     \
  X(Q4_0, 32, 18, 0, 1, 4, 32, 8, false, 1)             \
  X(Q4_1, 32, 20, 0, 2, 4, 32, 0, true, 1)              \
  X(Q5_0, 32, 22, 0, 1, 5, 32, 16, false, 1)            \
  X(Q5_1, 32, 24, 0, 2, 5, 32, 0, true, 1)              \
  X(Q2_K, 256, 84, 80, 2, 2, 16, 0, true, 1)            \
  X(Q3_K, 256, 110, 108, 1, 3, 16, 4, false, 1)         \
  X(Q4_K, 256, 144, 0, 2, 4, 32, 0, true, 1)            \
  X(Q5_K, 256, 176, 0, 2, 5, 32, 0, true, 1)            \
  X(Q6_K, 256, 210, 208, 1, 6, 16, 32, false, 1)        \
  X(IQ4_NL, 32, 18, 0, 1, 8, 32, BYTE_ZERO, false, 1)   \
  X(IQ4_XS, 256, 136, 0, 2, 8, 32, BYTE_ZERO, false, 1) \
  X(MXFP4, 32, 17, 0, 0, 5, 32, 16, false, 1)           \
  X(NVFP4, 64, 36, 0, 0, 5, 16, 16, false, 1)           \
  X(TQ1_0, 256, 54, 52, 1, 2, 32, 1, false, 1)          \
  X(TQ2_0, 256, 66, 64, 1, 2, 32, 1, false, 1)          \
  X(IQ1_S, 256, 50, 0, 1, 2, 32, 0, true, 4)            \
  X(IQ1_M, 256, 56, 0, 0, 5, 16, 16, false, 4)          \
  X(IQ2_XXS, 256, 66, 0, 1, 7, 32, 64, false, 4)        \
  X(IQ2_XS, 256, 74, 0, 1, 7, 16, 64, false, 4)         \
  X(IQ2_S, 256, 82, 0, 1, 7, 16, 64, false, 4)          \
  X(IQ3_XXS, 256, 98, 0, 1, 6, 32, 32, false, 2)        \
  X(IQ3_S, 256, 110, 0, 1, 5, 32, 16, false, 2)

enum { BYTE_ZERO = SIGNED_CODES ? 0 : 128, LARGEST_BLOCK = 210, EACH_BYTE = 0x01010101 };

#define AS_ENUM(name, ...) name,
#define AS_LAYOUT(name, ...) {#name, __VA_ARGS__},

typedef enum { EACH_TYPE(AS_ENUM) TYPE_COUNT } Type;

typedef struct {
  const char* name;
  int weights, bytes, half_at, halves, bits, span, zero;
  bool has_offsets;
  int stride;
} Layout;

static const Layout LAYOUTS[] = {EACH_TYPE(AS_LAYOUT)};

static int type_named(const char* name) {
  int type = TYPE_COUNT - 1;
  while (type >= 0 && strcmp(LAYOUTS[type].name, name)) --type;
  return type;
}

// The column of the code in byte `byte` of word `i`.
INLINE int column_of(int stride, int i, int byte) { return i / stride * 4 * stride + i % stride + byte * stride; }

INLINE int blocks_in_row(const Matrix* matrix) { return ceil_div(matrix->columns, LAYOUTS[matrix->type].weights); }

INLINE size_t bytes_in_row(const Matrix* matrix) { return (size_t)blocks_in_row(matrix) * LAYOUTS[matrix->type].bytes; }

typedef struct {
  uint8_t* start;
  size_t row_stride;  // 0 if it is packed, or else the bytes from one of its rows to the next
} Panel;

INLINE Panel panel_at(const Matrix* matrix, int panel) {
  const size_t row_bytes = bytes_in_row(matrix), row = (size_t)panel * LANES;
  if (!matrix->mapped) return (Panel){matrix->panels + row * row_bytes, 0};
  const size_t first = matrix->first_rows ? (size_t)matrix->first_rows[panel] : row;
  return (Panel){matrix->stored + first * row_bytes, matrix->mapped * row_bytes};
}

INLINE Words word(const uint8_t* block, int at) { return (Words)load(block + at * LANES); }

INLINE Floats half(const uint8_t* block, int at) { return load_halves(block + at * LANES); }

// Reads the word at byte `at`. From each of its four bytes, takes `bits` bits at bit `from` and moves them to bit `to`.
INLINE Words fields(const uint8_t* block, int at, int from, int bits, int to) {
  const Words stored = word(block, at);
  const uint32_t mask = ((1u << bits) - 1) * EACH_BYTE;
  if (!__builtin_constant_p(from)) return (stored >> from & mask) << to;  // a second shift costs less than a branch
  return (from >= to ? stored >> (from - to) : stored << (to - from)) & mask << to;
}

// Reads `bits` bits at bit `from` of one byte: number `index` of the words that start at byte `at`.
INLINE Ints field(const uint8_t* block, int at, unsigned index, int from, int bits) {
  return (Ints)(word(block, at + index / 4 * 4) >> (index % 4 * 8 + from) & ((1u << bits) - 1));
}
