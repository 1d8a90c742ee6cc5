// Packs a matrix at load, by interleaving its stored rows into panels. types.h describes a panel.

typedef struct {
  const Matrix* matrix;
  const uint8_t* stored;
  const int64_t* row_order;  // the stored row of each row, or null if they are in order
} Packing;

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

INLINE void interleave(uint8_t* out, const uint8_t* const rows[LANES], size_t start, int from, int to, int size) {
  for (int at = from; at < to; at += size) {
    UNROLL for (int lane = 0; lane < LANES; ++lane)
        memcpy(out + at * LANES + lane * size, rows[lane] + start + at, size);
  }
}

// Packs the panels from `first` to `end`. The last panel's spare lanes repeat the matrix's last row.
static void pack_panels(const void* job, int first, int end) {
  const Packing* packing = job;
  const Matrix* matrix = packing->matrix;
  const Layout layout = LAYOUTS[matrix->type];
  const size_t row_bytes = (size_t)matrix->columns * layout.bytes / layout.weights;
  const int after_halves = layout.half_at + 2 * layout.halves;
  for (int panel = first; panel < end; ++panel) {
    const uint8_t* rows[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      const int row = least(panel * LANES + lane, matrix->rows - 1);
      rows[lane] = packing->stored + (packing->row_order ? packing->row_order[row] : row) * row_bytes;
    }
    uint8_t* out = panel_at(matrix, panel);
    size_t start = 0;
    for (; start + layout.bytes <= row_bytes; start += layout.bytes, out += layout.bytes * LANES) {
      interleave(out, rows, start, 0, layout.half_at, 4);
      interleave(out, rows, start, layout.half_at, after_halves, 2);
      interleave(out, rows, start, after_halves, layout.bytes, 4);
      if (matrix->type == Q5_0 || matrix->type == Q5_1) {
        store(out + after_halves * LANES, (Floats)spread_fifth_bits(word(out, after_halves)));
      }
    }
    if (start == row_bytes) continue;
    uint8_t ends[LANES][32] = {0};  // a row of floats may stop within a block
    for (int lane = 0; lane < LANES; ++lane) rows[lane] = memcpy(ends[lane], rows[lane] + start, row_bytes - start);
    layout.halves ? interleave(out, rows, 0, 0, layout.bytes, 2) : interleave(out, rows, 0, 0, layout.bytes, 4);
  }
}

static void pack(Threads* threads, const Matrix* matrix, const uint8_t* stored, const int64_t* row_order) {
  threads_run(threads, pack_panels, &(Packing){matrix, stored, row_order}, ceil_div(matrix->rows, LANES), 4);
}
