// The vector primitives that every instruction set shares. Each instruction set also defines these:
//
//   LANES, REGISTERS            floats in a vector, and how many vectors the CPU holds
//   multiply_add(a, b, c)       a * b + c
//   larger(a, b)                a > b ? a : b
//   add_pairs(sums, a, b)       adds to each lane the product of its two int16 in `a` with the two in the word at `b`
//   load_halves, store_halves   convert from and to float16
//   load_bytes(place)           widens int8 to int16
//   load_quads(place, stride)   fills a vector with 16 bytes from each of LANES / 4 places, `stride` bytes apart
//   look_up(table, indexes)     replaces each byte of `indexes` by its entry in a table of sixteen bytes
//   look_up_runs(table, size, indexes)  replaces each 16 bits of `indexes` by their entry in a table of `size`
//   dot(codes, count, x, bits)  for each lane, the sum of its four codes in word i times the bytes of input(x, i)
//   dot_tile                    `dot` for TILE_PANELS panels and TILE_TOKENS tokens at once, as in isa/tile_of_dots.h
//   SIGNED_CODES, SATURATES     whether `dot` reads a code as signed, and whether it adds two products in 16 bits
//   COPIES                      the copies kept of each input word: 1 if the CPU broadcasts for free, else LANES

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));  // GCC narrows and widens well only by a factor of two
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE Words broadcast_word(const void* place) {
  uint32_t word;
  memcpy(&word, place, sizeof word);
  return word + (Words){0};
}

INLINE Floats load(const void* place) {
  Floats values;
  memcpy(&values, place, sizeof values);
  return values;
}

// Word i of a product's input, in every lane.
INLINE Words input(const uint32_t* x, int i) { return COPIES == 1 ? broadcast_word(x + i) : ((const Words*)x)[i]; }

INLINE void store(void* place, Floats values) { memcpy(place, &values, sizeof values); }

// Loads at most `count` values, which may be none, and fills the other lanes with zeros. It serves the end of a row.
INLINE Floats load_some(const float* place, int count) {
  if (count >= LANES) return load(place);
  float values[LANES] = {0};
  for (int i = 0; i < count; ++i) values[i] = place[i];
  return load(values);
}

INLINE void store_some(float* place, Floats values, int count) {
  if (count >= LANES) return store(place, values);
  float all[LANES];
  store(all, values);
  for (int i = 0; i < count; ++i) place[i] = all[i];
}

INLINE Floats choose(Ints first, Floats a, Floats b) { return (Floats)(((Ints)a & first) | ((Ints)b & ~first)); }

INLINE Floats larger(Floats a, Floats b);

INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

INLINE Ints lane_numbers(void) {
  Ints numbers = {0};
  UNROLL for (int i = 0; i < LANES; ++i) numbers[i] = i;
  return numbers;
}

// Swaps the values of each two lanes whose numbers differ only in `bit`.
INLINE Floats exchanged(Floats values, int bit) {
#if defined(__clang__)
  Floats others = values;
  UNROLL for (int i = 0; i < LANES; ++i) others[i] = values[i ^ bit];
  return others;
#else
  return __builtin_shuffle(values, lane_numbers() ^ bit);
#endif
}

// Within each four lanes, alternates runs of `size` lanes of `a` and `b`: from their lower two lanes, or their `upper`.
INLINE Words zipped(Words a, Words b, int size, int upper) {
  const Ints lanes = lane_numbers(), from_b = lanes / size & 1;
  const Ints source = (lanes & ~3) + 2 * upper + (size == 1 ? lanes >> 1 & 1 : lanes & 1);
#if defined(__clang__)
  Words both = a;
  UNROLL for (int i = 0; i < LANES; ++i) both[i] = from_b[i] ? b[source[i]] : a[source[i]];
  return both;
#else
  return __builtin_shuffle(a, b, source + from_b * LANES);
#endif
}

// The even lanes of `a` and then of `b`, or their `odd` ones.
INLINE Words every_other(Words a, Words b, int odd) {
#if defined(__clang__)
  Words both = a;
  UNROLL for (int i = 0; i < LANES; ++i) both[i] = (i < LANES / 2 ? a : b)[(2 * i + odd) % LANES];
  return both;
#else
  return __builtin_shuffle(a, b, 2 * lane_numbers() + odd);
#endif
}

INLINE void transpose(Words rows[LANES]) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
    Words next[LANES];
    UNROLL for (int i = 0; i < LANES; ++i) {
      next[i] = every_other(rows[2 * i % LANES], rows[2 * i % LANES + 1], 2 * i / LANES);
    }
    UNROLL for (int i = 0; i < LANES; ++i) rows[i] = next[i];
  }
}

INLINE float sum_of(Floats values) {
  UNROLL for (int bit = LANES / 2; bit; bit /= 2) values += exchanged(values, bit);
  return values[0];
}

INLINE float largest_of(Floats values) {
  UNROLL for (int bit = LANES / 2; bit; bit /= 2) values = larger(values, exchanged(values, bit));
  return values[0];
}
