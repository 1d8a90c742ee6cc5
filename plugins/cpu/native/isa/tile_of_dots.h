// `dot` and `dot_tile` for a CPU that adds four products of bytes to a sum in one instruction, `add_dot`.

#define HAS_DOT_TILE

// Two separate sums let the instructions overlap, since each one waits for the last result in its own sum.
INLINE Ints dot(const Words* codes, int count, const uint32_t* x, int bits) {
  Ints sums[2] = {{0}};
  UNROLL for (int i = 0; i < count; ++i) sums[i / 4] = add_dot(sums[i / 4], codes[i], input(x, i));
  return sums[0] + sums[1];
}

// The tokens' inputs are `words` apart.
INLINE void dot_tile(const Words* const* codes, int count, const uint32_t* x, int words, int bits,
                     Ints products[TILE_TOKENS][TILE_PANELS]) {
  UNROLL for (int i = 0; i < count; ++i) {
    UNROLL for (int t = 0; t < TILE_TOKENS; ++t) {
      const Words given = input(x + t * words, i);
      UNROLL for (int p = 0; p < TILE_PANELS; ++p) {
        products[t][p] = add_dot(i ? products[t][p] : (Ints){0}, codes[p][i], given);
        KEEP_ORDER(products[t][p]);
      }
    }
  }
}
