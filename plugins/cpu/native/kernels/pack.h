// Interleaves a matrix's stored rows into panels, which types.h describes. Most matrices are packed whole, once. A
// mapped one stays in its file, and products pack each block as they reach it.

static size_t packed_bytes(const Matrix* matrix) {
  return ceil_div(matrix->rows, LANES) * LANES * bytes_in_row(matrix);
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
  const Layout layout = LAYOUTS[type];
  const int after_halves = layout.half_at + 2 * layout.halves, quad = least(layout.half_at, layout.bytes - 16);
  Words words[4];
  transposed(words, rows + quad, row_bytes);
  UNROLL for (int at = layout.half_at; at < after_halves; at += 2) {
    const Halves halves = __builtin_convertvector(words[(at - quad) / 4] >> (at - quad) % 4 * 8, Halves);
    memcpy(out + at * LANES, &halves, sizeof halves);
  }
  if (layout.bytes % 2) {
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector(words[0], Halves), Bytes);
    memcpy(out, &bytes, sizeof bytes);
  }
  pack_words(out, rows, row_bytes, 0, layout.half_at);
  pack_words(out, rows, row_bytes, after_halves + layout.bytes % 2, layout.bytes);
  if (type == Q5_0 || type == Q5_1)
    store(out + after_halves * LANES, (Floats)spread_fifth_bits(word(out, after_halves)));
}

#define AS_PACKER(name, ...)                                                              \
  static NOINLINE void pack_##name(uint8_t* out, const uint8_t* rows, size_t row_bytes) { \
    pack_block(name, out, rows, row_bytes);                                               \
  }
#define AS_PACKER_ENTRY(name, ...) pack_##name,

EACH_TYPE(AS_PACKER)
static void (*const PACKERS[])(uint8_t*, const uint8_t*, size_t) = {EACH_TYPE(AS_PACKER_ENTRY)};

typedef uint8_t PackedBlock[LARGEST_BLOCK * LANES];

// The panel's block that starts at byte `at` of each row. A mapped one is packed into `space`.
INLINE const uint8_t* block_at(Type type, Panel panel, size_t at, uint8_t* space) {
  if (!panel.row_stride) return panel.start + at * LANES;
  PACKERS[type](space, panel.start + at, panel.row_stride);
  return space;
}

static void pack_panels(const void* job, int first, int end) {
  const Matrix* matrix = job;
  const size_t row_bytes = bytes_in_row(matrix);
  for (int panel = first; panel < end; ++panel) {
    const Panel stored = panel_at(matrix, panel);
    for (size_t at = 0; at < row_bytes; at += LAYOUTS[matrix->type].bytes)
      block_at(matrix->type, stored, at, matrix->panels + (panel * row_bytes + at) * LANES);
  }
}

// Fills the `panels` of a mapped matrix, which has whole panels and blocks. Without `threads`, the caller works alone.
static void pack(Threads* threads, const Matrix* matrix) {
  const int panels = ceil_div(matrix->rows, LANES);
  threads ? threads_run(threads, pack_panels, matrix, panels, 4) : pack_panels(matrix, 0, panels);
}
