// Interleaves a matrix's stored rows into panels, which types.h describes. Most matrices are packed whole at load.
// A mapped one stays in its file, and products pack each block as they reach it.

static size_t packed_bytes(const Matrix* matrix) {
  return (size_t)ceil_div(matrix->rows, LANES) * blocks_in_row(matrix) * LAYOUTS[matrix->type].bytes * LANES;
}

// Q5_0 and Q5_1 keep the fifth bit of code n in bit n of a word. This moves it to bit n / 4 of byte n % 4, the byte
// that the code is unpacked into.
INLINE Words spread_fifth_bits(Words stored) {
  Words spread = {0};
  UNROLL for (int byte = 0; byte < 4; ++byte) {
    Words bits = stored >> byte & 0x11111111;
    bits = (bits | bits >> 3) & 0x03030303;
    bits = (bits | bits >> 6) & 0x000f000f;
    spread |= ((bits | bits >> 12) & 0xff) << 8 * byte;
  }
  return spread;
}

// Reads 16 bytes from each of LANES rows, as four vectors that each hold one word of every row.
INLINE void transposed(Words words[4], const uint8_t* rows, size_t row_bytes) {
  Words quads[4], pairs[4];
  UNROLL for (int i = 0; i < 4; ++i) quads[i] = load_quads(rows + i * row_bytes, 4 * row_bytes);
  UNROLL for (int i = 0; i < 4; ++i) pairs[i] = zipped(quads[i & 2], quads[i | 1], 1, i & 1);
  UNROLL for (int i = 0; i < 4; ++i) words[i] = zipped(pairs[i / 2], pairs[2 + i / 2], 2, i & 1);
}

// Interleaves the words from byte `from` to byte `to` of a block. If they are not whole quads, the last two overlap.
INLINE void pack_words(uint8_t* out, const uint8_t* rows, size_t row_bytes, int from, int to) {
  UNROLL for (int next = from; next < to; next += 16) {
    const int at = least(next, to - 16);
    Words words[4];
    transposed(words, rows + at, row_bytes);
    UNROLL for (int i = 0; i < 4; ++i) store(out + (at + 4 * i) * LANES, (Floats)words[i]);
  }
}

// Packs one block of LANES rows that are `row_bytes` apart. It reads nothing outside the block.
INLINE void pack_block(Type type, uint8_t* restrict out, const uint8_t* rows, size_t row_bytes) {
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  const Layout layout = LAYOUTS[type];
  const int after_halves = layout.half_at + 2 * layout.halves, quad = least(layout.half_at, layout.bytes - 16);
  Words words[4];
  transposed(words, rows + quad, row_bytes);
  UNROLL for (int at = layout.half_at; at < after_halves; at += 2) {
    const Halves halves = __builtin_convertvector(words[(at - quad) / 4] >> (at - quad) % 4 * 8, Halves);
    memcpy(out + at * LANES, &halves, sizeof halves);
  }
  pack_words(out, rows, row_bytes, 0, layout.half_at);
  pack_words(out, rows, row_bytes, after_halves, layout.bytes);
  if (type == Q5_0 || type == Q5_1)
    store(out + after_halves * LANES, (Floats)spread_fifth_bits(word(out, after_halves)));
}

#define AS_PACKER(name, ...)                                                                               \
  static __attribute__((noinline)) void pack_##name(uint8_t* out, const uint8_t* rows, size_t row_bytes) { \
    pack_block(name, out, rows, row_bytes);                                                                \
  }
#define AS_PACKER_ENTRY(name, ...) pack_##name,

EACH_TYPE(AS_PACKER)
static void (*const PACKERS[])(uint8_t*, const uint8_t*, size_t) = {EACH_TYPE(AS_PACKER_ENTRY)};

typedef struct {
  const Matrix* matrix;
  const uint8_t* stored;
} Packing;

static void pack_panels(const void* job, int first, int end) {
  const Packing* packing = job;
  const Matrix* matrix = packing->matrix;
  const size_t block_bytes = LAYOUTS[matrix->type].bytes, row_bytes = blocks_in_row(matrix) * block_bytes;
  for (int panel = first; panel < end; ++panel) {
    const uint8_t* rows = packing->stored + panel * LANES * row_bytes;
    uint8_t* out = panel_at(matrix, panel);
    for (size_t at = 0; at < row_bytes; at += block_bytes)
      PACKERS[matrix->type](out + at * LANES, rows + at, row_bytes);
  }
}

// `stored` must be padded to whole panels and whole blocks.
static void pack(Threads* threads, const Matrix* matrix, const uint8_t* stored) {
  threads_run(threads, pack_panels, &(Packing){matrix, stored}, ceil_div(matrix->rows, LANES), 4);
}
