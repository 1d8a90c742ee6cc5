// The paged KV cache. For each head, a block holds its keys as [dimension, token] and then its values as [token,
// dimension], with heads padded to whole vectors. Both of attention's products can then read contiguous rows.
//
// The integer types are multiplied two terms at a time, so they interleave each two rows: keys are [dimension / 2,
// token, 2], and values [token / 2, dimension, 2]. Each side ends with a float32 scale for each token.
//
// A latent cache has one head. Its first side is the latent, which is both key and value, and its second the rotated
// key. Both are laid out as keys, and each has its own scales, since their sizes may differ a hundredfold.

enum { BLOCK_VECTORS = 4, BLOCK_TOKENS = BLOCK_VECTORS * LANES, LARGEST_HEAD = 512 };

// These bounds keep attention's sums within 32 bits. A key and a query are each at most LONGEST long. A segment's
// weights make WEIGHT_SUMS sums of at most LONGEST, and no value exceeds LARGEST_VALUE.
enum { LONGEST = 32700, WEIGHT_SUMS = 16, LARGEST_VALUE = 4095 };

INLINE int padded_head(const Cache* cache) { return ceil_div(cache->head_size, LANES) * LANES; }

INLINE int item_bytes(KVType type) { return type == KV_F32 ? 4 : type == KV_Q8 ? 1 : 2; }

// The terms of a sum that one lane multiplies at once.
INLINE int terms_in_lane(KVType type) { return type == KV_Q16 || type == KV_Q8 ? 2 : 1; }

INLINE bool has_scales(KVType type) { return terms_in_lane(type) == 2; }

INLINE size_t scales_at(const Cache* cache) { return BLOCK_TOKENS * padded_head(cache) * item_bytes(cache->type); }

INLINE size_t side_bytes(const Cache* cache) { return scales_at(cache) + has_scales(cache->type) * BLOCK_TOKENS * 4; }

// The second side of a latent cache, as a cache of keys.
INLINE Cache rotated_part(const Cache* cache) {
  return (Cache){.heads = 1, .head_size = cache->rotated, .type = cache->type};
}

// The address of one head's keys, or of its values, in block number `index` of a sequence's table.
INLINE uint8_t* cached(const Cache* cache, const Step* step, int sequence, int index, int head, bool values) {
  const int32_t* tables = cache->windowed ? step->window_tables : step->block_tables;
  const size_t block = tables[sequence * step->table_width + index];
  const Cache part = rotated_part(cache);
  const size_t first = side_bytes(cache), second = cache->rotated ? side_bytes(&part) : first;
  return step->caches[cache->index] + (block * cache->heads + head) * (first + second) + values * first;
}

// An orthonormal Hadamard transform, which is its own inverse. It spreads a head's few large values over all of its
// dimensions, so that 8 bits lose less.
static void spread_outliers(Floats* head, int vectors) {
  const int mixed = vectors & -vectors;  // the largest power of two that divides them
  const float factor = 1 / sqrtf(mixed * LANES);
  for (int v = 0; v < vectors; ++v) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
      head[v] = exchanged(head[v], bit) + choose((lane_numbers() & bit) == 0, head[v], -head[v]);
    }
    head[v] *= factor;
  }
  for (int bit = 1; bit < mixed; bit *= 2) {
    for (int v = 0; v < vectors; ++v) {
      if (v & bit) continue;
      const Floats sum = head[v] + head[v + bit];
      head[v + bit] = head[v] - head[v + bit];
      head[v] = sum;
    }
  }
}

// The same head of two tokens lies too far apart for the CPU to see the pattern.
INLINE void prefetch_head(const Cache* cache, const float* x) {
  for (int i = 0; i < cache->head_size; i += 16) __builtin_prefetch(x + i);
}

// Loads one head of queries, keys or values in the cache's basis, padded with zeros.
INLINE void load_head(const Cache* cache, const float* x, Floats* head) {
  const int vectors = padded_head(cache) / LANES;
  for (int v = 0; v < vectors; ++v) head[v] = load_some(x + v * LANES, cache->head_size - v * LANES);
  if (cache->type == KV_Q8) spread_outliers(head, vectors);
}

INLINE Halves to_int16(Floats values) { return __builtin_convertvector((Words)(values + ROUNDER), Halves); }

// Rounds a head to integers of at most `largest`, and to a length of at most LONGEST. Returns their scale, which is NaN
// if a value is not finite.
INLINE float round_head(const Floats* head, int vectors, int largest, Halves* codes) {
  Floats sizes = {0}, squares = {0};
  for (int v = 0; v < vectors; ++v) {
    sizes = larger(sizes, magnitude(head[v]));
    squares = multiply_add(head[v], head[v], squares);
  }
  const float length = sqrtf(sum_of(squares)), by_size = largest_of(sizes) / largest;
  const float scale = by_size > length / LONGEST ? by_size : length / LONGEST;
  const float inverse = length > 1e-17f ? 1 / scale : 0;  // below that, the squares have lost their precision
  for (int v = 0; v < vectors; ++v) codes[v] = to_int16(head[v] * inverse);
  return scale + length * 0.0f;
}

// `round_head` for LANES heads at once, with the same results. Their sums and their scales then share vectors, which
// matters for short heads. Returns the scales, and sets `inverses` to what the values are multiplied with.
INLINE Floats scales_of_heads(const float* const heads[LANES], int size, int largest, Floats* inverses) {
  Words sizes[LANES], squares[LANES];
  UNROLL for (int h = 0; h < LANES; ++h) {
    Floats most_so_far = {0}, sums = {0};
    for (int i = 0; i < size; i += LANES) {
      const Floats values = load(heads[h] + i);
      most_so_far = larger(most_so_far, magnitude(values));
      sums = multiply_add(values, values, sums);
    }
    sizes[h] = (Words)most_so_far, squares[h] = (Words)sums;
  }
  transpose(sizes), transpose(squares);
  UNROLL for (int bit = LANES / 2; bit; bit /= 2) {
    UNROLL for (int i = 0; i < bit; ++i) {
      sizes[i] = (Words)larger((Floats)sizes[i], (Floats)sizes[i + bit]);
      squares[i] = (Words)((Floats)squares[i] + (Floats)squares[i + bit]);
    }
  }
  float roots[LANES];
  store(roots, (Floats)squares[0]);
  for (int h = 0; h < LANES; ++h) roots[h] = sqrtf(roots[h]);
  const Floats lengths = load(roots), scales = larger((Floats)sizes[0] / (float)largest, lengths / (float)LONGEST);
  *inverses = choose(lengths > 1e-17f, 1.0f / scales, splat(0));
  return scales + lengths * 0.0f;
}

// Whether `scales_of_heads` serves a cache.
INLINE bool rounds_in_groups(const Cache* cache) {
  return IS_TUNED && cache->type == KV_Q16 && !cache->rotated && cache->head_size % (2 * LANES) == 0;
}

// A vector of values, each rounded into the low half of its word.
INLINE Words rounded_words(const float* x, float inverse) { return (Words)(load(x) * inverse + ROUNDER); }

INLINE Words paired(Words low, Words high) { return (low & 0xffff) | high << 16; }

// `store_head` for LANES tokens, whose heads are `stride` floats apart. They fill whole vectors of the cache.
static NOINLINE void store_heads(const Cache* cache, const float* x, int stride, bool is_values, uint8_t* side,
                                 int slot) {
  const int size = cache->head_size;
  const float* heads[LANES];
  for (int h = 0; h < LANES; ++h) heads[h] = x + h * stride;
  Floats inverses;
  store((float*)(side + scales_at(cache)) + slot,
        scales_of_heads(heads, size, is_values ? LARGEST_VALUE : LONGEST, &inverses));
  uint32_t* words = (uint32_t*)side;
  for (int h = 0; is_values && h < LANES; h += 2) {
    for (int i = 0; i < size; i += LANES) {
      const Words pairs =
          paired(rounded_words(heads[h] + i, inverses[h]), rounded_words(heads[h + 1] + i, inverses[h + 1]));
      store(words + (slot + h) / 2 * size + i, (Floats)pairs);
    }
  }
  for (int i = 0; !is_values && i < size; i += 2 * LANES) {
    Words rows[LANES];
    UNROLL for (int h = 0; h < LANES; ++h) {
      const Words first = rounded_words(heads[h] + i, inverses[h]),
                  second = rounded_words(heads[h] + i + LANES, inverses[h]);
      rows[h] = paired(every_other(first, second, 0), every_other(first, second, 1));
    }
    transpose(rows);
    UNROLL for (int n = 0; n < LANES; ++n) store(words + (i / 2 + n) * BLOCK_TOKENS + slot, (Floats)rows[n]);
  }
}

INLINE void store_head(KVType type, const Cache* cache, const float* x, bool is_values, uint8_t* side, int slot) {
  const int padded = padded_head(cache), vectors = padded / LANES, size = item_bytes(type);
  Floats head[LARGEST_HEAD / LANES];
  Halves narrow[LARGEST_HEAD / LANES];
  load_head(cache, x, head);
  if (has_scales(type)) {
    const int largest = type == KV_Q8 ? 127 : is_values || cache->rotated ? LARGEST_VALUE : LONGEST;
    ((float*)(side + scales_at(cache)))[slot] = round_head(head, vectors, largest, narrow);
  }
  for (int v = 0; type == KV_F16 && v < vectors; ++v) store_halves(narrow + v, head[v]);

  const uint8_t* items = type == KV_F32 ? (uint8_t*)head : (uint8_t*)narrow;
  if (is_values && has_scales(type)) {
    uint8_t* place = side + (slot / 2 * 2 * padded + slot % 2) * size;
    UNROLL_BY(8) for (int i = 0; i < padded; ++i) memcpy(place + 2 * i * size, items + 2 * i, size);
  } else if (is_values) {
    memcpy(side + slot * padded * size, items, padded * size);
  } else {
    const int terms = terms_in_lane(type);
    for (int i = 0; i < padded; i += terms) {
      uint8_t* place = side + (i * BLOCK_TOKENS + slot * terms) * size;
      if (type == KV_Q8) place[0] = items[2 * i], place[1] = items[2 * i + 2];
      if (type != KV_Q8) memcpy(place, items + i * size, terms * size);
    }
  }
}

// A work item is one head of one token. They are ordered by head, since neighbouring tokens share cache lines.
static void store_kv_items(const void* given, int first, int end) {
  enum { TOKENS_AHEAD = 4 };
  const Job* job = given;
  const Step* step = job->step;
  const bool is_rotated = job->op->is_values && job->op->cache.rotated, is_values = job->op->is_values && !is_rotated;
  const Cache part = rotated_part(&job->op->cache), *cache = is_rotated ? &part : &job->op->cache;
  const int stride = cache->heads * cache->head_size;
  for (int item = first, sequence = 0; item < end; ++item) {
    const int head = item / job->rows, token = item % job->rows;
    if (!token) sequence = 0;
    while (token >= step->starts[sequence + 1]) ++sequence;
    const int at = step->past_lengths[sequence] + token - step->starts[sequence], slot = at % BLOCK_TOKENS;
    const float* x = job->op->x + ((size_t)token * cache->heads + head) * cache->head_size;
    uint8_t* side = cached(&job->op->cache, step, sequence, at / BLOCK_TOKENS, head, job->op->is_values);
    if (slot % LANES == 0 && least(end - item, step->starts[sequence + 1] - token) >= LANES &&
        rounds_in_groups(&job->op->cache)) {
      for (int t = LANES; t < least(2 * LANES, job->rows - token); ++t) prefetch_head(cache, x + t * stride);
      store_heads(cache, x, stride, is_values, side, slot);
      item += LANES - 1;
      continue;
    }
    if (token + TOKENS_AHEAD < job->rows) prefetch_head(cache, x + TOKENS_AHEAD * stride);
    switch (cache->type) {
      case KV_Q16: store_head(KV_Q16, cache, x, is_values, side, slot); break;
      case KV_Q8: store_head(KV_Q8, cache, x, is_values, side, slot); break;
      case KV_F16: store_head(KV_F16, cache, x, is_values, side, slot); break;
      default: store_head(KV_F32, cache, x, is_values, side, slot);
    }
  }
}
