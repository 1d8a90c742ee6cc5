// The two products of attention: some rows of queries or of weights, times one block of the cache.

enum { ROWS_AT_ONCE = 6, VECTORS_AT_ONCE = REGISTERS == 16 ? 2 : 4, MOST_WIDE_ROWS = REGISTERS == 16 ? 3 : 4 };

// The operands of `out = left * right`, where `right` lies in the KV cache. `upcoming` is prefetched meanwhile.
// `depth` and the strides count lanes, each of which holds one float or two integers.
typedef struct {
  const uint32_t* left;
  const uint8_t *right, *upcoming;
  float* out;  // for an integer cache, it holds int32
  int left_stride, right_stride, out_stride, depth;
  bool adds;  // whether the product is added to `out`
} Patch;

INLINE Words load_cached(KVType type, const uint8_t* place) {
  return type == KV_Q8 ? load_bytes(place) : (Words)(type == KV_F16 ? load_halves(place) : load(place));
}

INLINE Ints add_terms(KVType type, Ints sums, Words right, const uint32_t* left) {
  if (has_scales(type)) return add_pairs(sums, right, left);
  return (Ints)multiply_add((Floats)broadcast_word(left), (Floats)right, (Floats)sums);
}

INLINE void multiply_patch(KVType type, const Patch* patch, int row, int rows, int vector, int vectors) {
  const int size = item_bytes(type) * terms_in_lane(type), left_stride = patch->left_stride;
  const uint32_t* left = patch->left + row * left_stride;
  float* out = patch->out + row * patch->out_stride + vector * LANES;
  Ints sums[ROWS_AT_ONCE][BLOCK_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) {
      sums[r][v] = patch->adds ? (Ints)load(out + r * patch->out_stride + v * LANES) : (Ints){0};
    }
  }
  const uint8_t *place = patch->right + vector * LANES * size, *ahead = patch->upcoming + vector * LANES * size;
  const int step = patch->right_stride * size;
  for (const uint32_t* end = left + patch->depth; left < end; ++left, place += step, ahead += step) {
    UNROLL for (int line = 0; line < vectors * LANES * size; line += 64) __builtin_prefetch(ahead + line);
    Words right[BLOCK_VECTORS];
    UNROLL for (int n = 0; n < rows * vectors; ++n) {  // in the order that keeps fewer operands in registers
      const int r = rows > vectors ? n / vectors : n % rows, v = rows > vectors ? n % vectors : n / rows;
      if (r == 0) right[v] = load_cached(type, place + v * LANES * size);
      if (r == 0 && rows > 1) KEEP_ORDER(right[v]);
      sums[r][v] = add_terms(type, sums[r][v], right[v], left + r * left_stride);
      KEEP_ORDER(sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) store(out + r * patch->out_stride + v * LANES, (Floats)sums[r][v]);
  }
}

// Each count of rows has code of its own, so that the query heads of one token read their KV head only once.
INLINE void multiply_columns(KVType type, const Patch* patch, int rows, int vector) {
  int row = 0;
  for (; row + ROWS_AT_ONCE <= rows; row += ROWS_AT_ONCE) {
    UNROLL_BY(1) for (int v = vector; v < vector + BLOCK_VECTORS; v += VECTORS_AT_ONCE) {
      multiply_patch(type, patch, row, ROWS_AT_ONCE, v, VECTORS_AT_ONCE);
    }
  }
  UNROLL for (int count = MOST_WIDE_ROWS; count; --count) {
    if (row + count > rows) continue;
    multiply_patch(type, patch, row, count, vector, BLOCK_VECTORS);
    row += count;
  }
}

INLINE void multiply_patches(KVType type, const Patch* patch, int rows, int vectors) {
  int v = 0, row = 0;
  for (; v + BLOCK_VECTORS <= vectors; v += BLOCK_VECTORS) multiply_columns(type, patch, rows, v);
  for (; v < vectors; ++v) {
    for (row = 0; row + ROWS_AT_ONCE <= rows; row += ROWS_AT_ONCE) multiply_patch(type, patch, row, ROWS_AT_ONCE, v, 1);
    for (; row < rows; ++row) multiply_patch(type, patch, row, 1, v, 1);
  }
}

static void multiply_cached(KVType type, const Patch* given, int rows, int vectors) {
  const Patch own = *given, *patch = &own;  // or the compiler reads the strides again after every store
  switch (type) {
    case KV_Q16: return multiply_patches(KV_Q16, patch, rows, vectors);
    case KV_Q8: return multiply_patches(KV_Q8, patch, rows, vectors);
    case KV_F16: return multiply_patches(KV_F16, patch, rows, vectors);
    default: return multiply_patches(KV_F32, patch, rows, vectors);
  }
}

// Lays out LANES dimensions of a block of keys as values, at `out`, whose rows are BLOCK_VECTORS wide. They are widened
// to float32, or for an integer cache to int16.
INLINE void keys_to_values(KVType type, const uint8_t* keys, Words* out) {
  const int terms = terms_in_lane(type), vector_bytes = LANES * terms * item_bytes(type);
  for (int first = 0; first < BLOCK_VECTORS; first += terms) {
    Words rows[LANES];
    UNROLL for (int i = 0; i < LANES; i += terms) {
      const uint8_t* place = keys + (i / terms * BLOCK_VECTORS + first) * vector_bytes;
      rows[i] = load_cached(type, place);
      if (terms == 1) continue;
      const Words later = load_cached(type, place + vector_bytes);  // pairs of dimensions become pairs of tokens
      const Words even = every_other(rows[i], later, 0), odd = every_other(rows[i], later, 1);
      rows[i] = (even & 0xffff) | odd << 16;
      rows[i + 1] = even >> 16 | (odd & 0xffff0000u);
    }
    transpose(rows);
    UNROLL for (int i = 0; i < LANES; ++i, out += BLOCK_VECTORS)* out = rows[i];
  }
}

// `multiply_cached` for the values of a latent cache, whose block at `given->right` is laid out as keys. A few
// dimensions are transposed at a time, which costs little, since every head reads them.
static NOINLINE void multiply_latents(KVType type, const Patch* given, int rows, int vectors) {
  const int vector_bytes = LANES * BLOCK_TOKENS * item_bytes(type);
  Words values[BLOCK_TOKENS * BLOCK_VECTORS];
  Patch patch = *given;
  patch.right = (uint8_t*)values, patch.right_stride = BLOCK_VECTORS * LANES;
  for (int first = 0; first < vectors; first += BLOCK_VECTORS) {
    const int count = least(BLOCK_VECTORS, vectors - first);
    for (int v = 0; v < count; ++v) {
      const uint8_t* keys = given->right + (first + v) * vector_bytes;
      switch (type) {
        case KV_Q16: keys_to_values(KV_Q16, keys, values + v); break;
        case KV_Q8: keys_to_values(KV_Q8, keys, values + v); break;
        case KV_F16: keys_to_values(KV_F16, keys, values + v); break;
        default: keys_to_values(KV_F32, keys, values + v);
      }
    }
    patch.out = given->out + first * LANES, patch.upcoming = given->upcoming + first * vector_bytes;
    multiply_cached(has_scales(type) ? KV_Q16 : KV_F32, &patch, rows, count);
  }
}
