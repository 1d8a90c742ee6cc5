// Primitives for an instruction set that has nothing better. It defines HAS_<NAME> for each that it brings itself.

#if !defined(IS_TUNED)
#define IS_TUNED true  // whether speed is worth more code
#endif

#if !defined(HAS_DOT_TILE)
INLINE void dot_tile(const Words* const* codes, int count, const uint32_t* x, int words, int bits,
                     Ints products[TILE_TOKENS][TILE_PANELS]) {
  UNROLL for (int t = 0; t < TILE_TOKENS; ++t) {
    UNROLL for (int p = 0; p < TILE_PANELS; ++p) products[t][p] = dot(codes[p], count, x + t * words, bits);
  }
}
#endif

#if !defined(HAS_LOOK_UP_RUNS)
INLINE Words look_up_runs(const uint16_t* table, int size, Words indexes) {
  uint16_t __attribute__((vector_size(4 * LANES))) runs = {0};
  uint16_t stored[2 * LANES];
  memcpy(stored, &indexes, sizeof stored);
  __asm__("" : "+m"(stored));  // or the compiler extracts each index from the vector, which is slower than a load
  UNROLL for (int i = 0; i < 2 * LANES; ++i) runs[i] = table[stored[i]];
  return (Words)runs;
}
#endif

#if !defined(HAS_BF16_DOT)
// Adds to each lane the product of its two bfloat16 in `a` with those in `b`.
INLINE Floats add_bf16_pairs(Floats sums, Words a, Words b) {
  sums = multiply_add((Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u), sums);
  return multiply_add((Floats)(a << 16), (Floats)(b << 16), sums);
}
#endif

#if !defined(HAS_STREAMS)
// How a core reads memory fastest: in how many streams, for a product with few tokens, and how many bytes ahead each is
// fetched into the first-level cache, and before that into the second.
INLINE int streams_for(int tokens) { return tokens == 1 ? 4 : 8; }

INLINE int near_prefetch(int tokens) { return 384; }

INLINE int far_prefetch(int tokens) { return 0; }
#endif
