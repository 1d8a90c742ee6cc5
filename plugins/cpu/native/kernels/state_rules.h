// The rules by which a token changes a matrix of state: the gated delta rule and Mamba-2.
//
// A state's columns do not depend on one another, so it is cut into tiles of [key size, TILE_COLUMNS]. A tile stays in
// the first-level cache for all of a step's tokens, which makes a chunked form unnecessary.

// lowering/recurrent.py has the first and the last too.
enum { TILE_COLUMNS = 32, TILE_VECTORS = TILE_COLUMNS / LANES, LARGEST_KEY = 256 };

INLINE int key_floats(const Recurrent* delta) { return delta->key_heads * delta->key_size; }

// The size of a token's k, v, decay and beta. In a prepared row, they follow its q.
INLINE int update_floats(const Recurrent* delta) {
  return key_floats(delta) + delta->value_heads * (delta->value_size + 2);
}

// Normalises each head of q and k, and turns a and b into the decay and beta.
static void prepare_delta_rows(const void* given, int first, int end) {
  const Op* op = ((const Job*)given)->op;
  const Recurrent* delta = &op->recurrent;
  const int size = delta->key_size, keys = key_floats(delta), heads = delta->value_heads;
  for (size_t row = first; row < (size_t)end; ++row) {
    const float* x = op->x + row * op->width;
    float* out = op->out + row * (keys + update_floats(delta));
    for (int start = 0; start < 2 * keys; start += size) {
      const float factor = norm_factor(x + start, size, 1e-6f / size) / (start < keys ? size : sqrtf(size));
      for (int i = start, left = size; left > 0; i += LANES, left -= LANES) {
        store_some(out + i, load_some(x + i, left) * factor, left);
      }
    }
    memcpy(out + 2 * keys, x + 2 * keys, (op->width - 2 * keys) * sizeof(float));
    for (int head = 0; head < heads; ++head) {
      const float a = op->y[row * heads + head] + op->weights[heads + head];
      out[op->width + head] = exponential(splat(op->weights[head] * softplus(a)))[0];
      out[op->width + heads + head] = 1 / (1 + expf(-op->z[row * heads + head]));
    }
  }
}

// Mamba-2's c, b, x and step take the places of q, k, v and beta.
static void prepare_mamba_rows(const void* given, int first, int end) {
  const Op* op = ((const Job*)given)->op;
  const int keys = key_floats(&op->recurrent), heads = op->recurrent.value_heads, values = op->width - 2 * keys;
  for (size_t row = first; row < (size_t)end; ++row) {
    const float* x = op->x + row * op->width;
    float* out = op->out + row * (op->width + 2 * heads);
    memcpy(out, x + values + keys, keys * sizeof(float));
    memcpy(out + keys, x + values, keys * sizeof(float));
    memcpy(out + 2 * keys, x, values * sizeof(float));
    for (int head = 0; head < heads; ++head) {
      const float step = softplus(op->y[row * heads + head] + op->weights[heads + head]);
      out[op->width + head] = exponential(splat(op->weights[head] * step))[0];
      out[op->width + heads + head] = step;
    }
  }
}

// What one tile needs of one token.
typedef struct {
  const float *q, *k, *v;
  float decay, beta;
  float* result;  // null for a token that is replayed
} TileToken;

// Takes a tile past one token. `after` may be `before`, or null if the new state is not needed.
static void advance_delta_tile(const float* before, float* after, TileToken token, int key_size, int columns) {
  Floats recalled[TILE_VECTORS] = {0}, read[TILE_VECTORS] = {0}, change[TILE_VECTORS], overlaps = {0};
  for (int i = 0; i < key_size; ++i) {
    UNROLL for (int j = 0; j < TILE_VECTORS; ++j) {
      const Floats state = load(before + i * TILE_COLUMNS + j * LANES);
      recalled[j] = multiply_add(splat(token.k[i]), state, recalled[j]);
      read[j] = multiply_add(splat(token.q[i]), state, read[j]);
    }
  }
  for (int i = 0; i < key_size; i += LANES) {
    overlaps = multiply_add(load_some(token.q + i, key_size - i), load_some(token.k + i, key_size - i), overlaps);
  }
  const float overlap = sum_of(overlaps);
  UNROLL for (int j = 0, left = columns; j < TILE_VECTORS; ++j, left -= LANES) {
    change[j] = token.beta * (load_some(token.v + j * LANES, left) - token.decay * recalled[j]);
    // This is q times the new state, without a further pass over it.
    if (token.result) store_some(token.result + j * LANES, token.decay * read[j] + overlap * change[j], left);
  }
  for (int i = 0; after && i < key_size; ++i) {
    const Floats key = splat(token.k[i]);
    UNROLL for (int j = 0, at = i * TILE_COLUMNS; j < TILE_VECTORS; ++j, at += LANES) {
      store(after + at, multiply_add(key, change[j], token.decay * load(before + at)));
    }
  }
}

// Row `i` of a tile in Mamba-2. It is decayed and added to, and then read by the query.
INLINE void advance_mamba_row(const float* before, float* after, const TileToken* token, int i, const Floats* added,
                              Floats* read) {
  const Floats key = splat(token->k[i]), query = splat(token->q[i]);
  UNROLL for (int j = 0, at = i * TILE_COLUMNS; j < TILE_VECTORS; ++j, at += LANES) {
    const Floats state = multiply_add(key, added[j], token->decay * load(before + at));
    store(after + at, state);
    read[j] = multiply_add(query, state, read[j]);
  }
}

// Takes a tile past one token. `after` may be `before`.
static void advance_mamba_tile(const float* before, float* after, TileToken token, int key_size, int columns,
                               float skip) {
  enum { CHAINS = TILE_VECTORS < 4 ? 2 : 1 };  // of sums, so that no addition waits for the one before
  Floats added[TILE_VECTORS], read[CHAINS][TILE_VECTORS] = {{{0}}};
  UNROLL for (int j = 0; j < TILE_VECTORS; ++j) {
    const Floats x = load_some(token.v + j * LANES, columns - j * LANES);
    added[j] = token.beta * x;
    read[0][j] = skip * x;
  }
  int i = 0;
  for (; i + CHAINS <= key_size; i += CHAINS) {
    UNROLL for (int c = 0; c < CHAINS; ++c) advance_mamba_row(before, after, &token, i + c, added, read[c]);
  }
  if (i < key_size) advance_mamba_row(before, after, &token, i, added, read[0]);
  if (!token.result) return;
  UNROLL for (int j = 0; j < TILE_VECTORS; ++j) {
    store_some(token.result + j * LANES, CHAINS > 1 ? read[0][j] + read[CHAINS - 1][j] : read[0][j],
               columns - j * LANES);
  }
}
