// The AMX intrinsics that the kernels use, as Intel defines them. What would fault on a real CPU aborts here.
#include <assert.h>
#include <immintrin.h>
#include <string.h>

static _Thread_local struct {
  struct {
    unsigned char palette, start_row, reserved[14];
    unsigned short row_bytes[16];
    unsigned char rows[16];
  } shapes;
  unsigned char data[8][16][64];
} tiles;

static inline void configure_tiles(const void* shapes) {
  memset(&tiles, 0, sizeof tiles);
  memcpy(&tiles.shapes, shapes, 64);
  assert(tiles.shapes.palette == 1 && !tiles.shapes.start_row && !memcmp(tiles.shapes.reserved, (char[14]){0}, 14));
  for (int t = 0; t < 16; ++t) {
    assert(tiles.shapes.rows[t] <= (t < 8 ? 16 : 0) && tiles.shapes.row_bytes[t] <= 64);
    assert(!tiles.shapes.rows[t] == !tiles.shapes.row_bytes[t]);
  }
}

static inline int rows_of(int tile) {
  assert(tiles.shapes.rows[tile] && tiles.shapes.row_bytes[tile] % 4 == 0);
  return tiles.shapes.rows[tile];
}

static inline void load_tile(int tile, const void* place, long stride) {
  for (int r = 0; r < rows_of(tile); ++r)
    memcpy(tiles.data[tile][r], (const char*)place + r * stride, tiles.shapes.row_bytes[tile]);
}

static inline void store_tile(int tile, void* place, long stride) {
  for (int r = 0; r < rows_of(tile); ++r)
    memcpy((char*)place + r * stride, tiles.data[tile][r], tiles.shapes.row_bytes[tile]);
}

static __attribute__((unused)) void multiply_signed_by_unsigned(int c, int a, int b) {
  assert(c != a && c != b && a != b && rows_of(c) == rows_of(a));
  assert(tiles.shapes.row_bytes[a] == 4 * rows_of(b) && tiles.shapes.row_bytes[c] == tiles.shapes.row_bytes[b]);
  for (int m = 0; m < tiles.shapes.rows[c]; ++m) {
    for (int k = 0; k < tiles.shapes.row_bytes[a]; ++k) {
      for (int n = 0; n < tiles.shapes.row_bytes[c] / 4; ++n)
        ((int*)tiles.data[c][m])[n] += (signed char)tiles.data[a][m][k] * tiles.data[b][k / 4][4 * n + k % 4];
    }
  }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#define _tile_loadconfig configure_tiles
#define _tile_loadd load_tile
#define _tile_stored store_tile
#define _tile_zero(tile) memset(tiles.data[tile], 0, 64 * rows_of(tile))
#define _tile_dpbsud multiply_signed_by_unsigned
#define _tile_release() memset(&tiles, 0, sizeof tiles)
