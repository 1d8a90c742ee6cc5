// Products on AMX, for bands of more than a few tokens. A span's words are already in the order of AMX's right operand,
// and a band's records are the rows of its left one. The integer products are stored and then scaled by `add_scaled`,
// so the results equal VNNI's to the bit.
//
// Tile registers 4 and 5 hold the band's two halves, 6 and 7 the spans of two panels, and 0 to 3 their products.

enum { AMX_ROWS = 16, AMX_ROW_BYTES = 64 };
_Static_assert(BAND == 2 * AMX_ROWS && TILE_PANELS == 2, "a band is two tiles, and a bundle is padded to pairs");

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} TileShapes;

// GCC's intrinsics for AMX do not declare all the memory that they read.
INLINE void expose(const void* memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

static void shape_tiles(int tokens, int span) {
  alignas(64) TileShapes shapes = {.palette = 1};
  for (int i = 0; i < 2; ++i) {
    const int rows = least(AMX_ROWS, tokens - i * AMX_ROWS);
    shapes.rows[6 + i] = span / 4, shapes.row_bytes[6 + i] = AMX_ROW_BYTES;
    if (rows <= 0) continue;
    shapes.rows[i] = shapes.rows[2 + i] = shapes.rows[4 + i] = rows;
    shapes.row_bytes[i] = shapes.row_bytes[2 + i] = AMX_ROW_BYTES, shapes.row_bytes[4 + i] = span;
  }
  expose(&shapes);
  _tile_loadconfig(&shapes);
}

// Multiplies the band in the tile registers with the spans of two panels.
INLINE void multiply_tiles(const Span* first, const Span* second, int tokens, Ints products[2][BAND]) {
  _tile_loadd(6, first->codes, AMX_ROW_BYTES);
  _tile_loadd(7, second->codes, AMX_ROW_BYTES);
  _tile_zero(0);
  _tile_zero(2);
  _tile_dpbsud(0, 4, 6);
  _tile_dpbsud(2, 4, 7);
  if (tokens > AMX_ROWS) {
    _tile_zero(1);
    _tile_zero(3);
    _tile_dpbsud(1, 5, 6);
    _tile_dpbsud(3, 5, 7);
  }
  _tile_stored(0, products[0], AMX_ROW_BYTES);
  _tile_stored(2, products[1], AMX_ROW_BYTES);
  if (tokens > AMX_ROWS) {
    _tile_stored(1, products[0] + AMX_ROWS, AMX_ROW_BYTES);
    _tile_stored(3, products[1] + AMX_ROWS, AMX_ROW_BYTES);
  }
}

// Adds one span of every panel to the bundle's sums. A pair is scaled after the next pair's products have begun.
INLINE void add_tiles(Layout layout, Span spans[BUNDLE][2], int part, const uint32_t* records,
                      Bundle* restrict bundle) {
  const int words = record_words(layout), tokens = bundle->tokens, count = bundle->count;
  Ints products[BUNDLE][BAND];
  _tile_loadd(4, records + part * layout.span / 4, 4 * words);
  if (tokens > AMX_ROWS) _tile_loadd(5, records + part * layout.span / 4 + AMX_ROWS * words, 4 * words);
  for (int next = 0; next < count + 2; next += 2) {
    if (next < count) multiply_tiles(&spans[next][part], &spans[next + 1][part], tokens, products + next);
    for (int t = 0; next && t < tokens; ++t) {
      UNROLL for (int p = next - 2; p < next; ++p) {
        Floats* sum = &bundle->sums[p][t];
        *sum = add_scaled(layout, *sum, products[p][t], &spans[p][part], records + t * words, part);
      }
    }
  }
}

static void multiply_on_amx(Bundle* bundle) {
  const Type type = bundle->matrix->type;
  const Layout layout = LAYOUTS[type];
  const int count = bundle->count + bundle->count % 2;
  const Lead lead = lead_of(layout, bundle);
  const uint32_t* records = bundle->band;
  alignas(64) PackedBlock packed[BUNDLE];
  const uint8_t* blocks[BUNDLE];
  Span spans[BUNDLE][2];
  shape_tiles(bundle->tokens, layout.span);
  for (int at = 0; at < bundle->blocks * layout.bytes; at += layout.bytes) {
    find_blocks(type, bundle, count, at, packed, blocks);
    for (int g = 0; g < groups_in_block(layout); ++g, records += bundle->tokens * record_words(layout)) {
      for (int p = 0; p < count; ++p) {
        prefetch_group(layout, bundle->panels[p], at, lead, g);
        UNPACKERS[type](blocks[p], bundle->matrix->grid, g, spans[p]);
      }
      expose(spans);
      for (int part = 0; part < spans_in_group(layout); ++part) add_tiles(layout, spans, part, records, bundle);
    }
  }
  _tile_release();
}
