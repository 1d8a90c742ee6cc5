// The inner loops of attention: some rows of queries times one segment of one KV head. cache.h describes its blocks.

enum { TILE_ROWS = 24, SEGMENT = 256, SEGMENT_BLOCKS = SEGMENT / BLOCK_TOKENS, ROWS_AT_ONCE = 6 };
enum { VECTORS_AT_ONCE = REGISTERS == 16 ? 2 : 4, MOST_WIDE_ROWS = REGISTERS == 16 ? 3 : 4 };

// A row's partial softmax is an array of floats: the highest score, the total of the weights, and, from index SUMS on,
// the weighted sum of the values. Scores are exponents of two.
enum { HIGHEST, TOTAL, SUMS = LANES };

INLINE int partial_floats(const Cache* cache) { return SUMS + padded_head(cache); }

// The rows that read a segment together. A query is float32, or for an integer cache, int16.
typedef struct {
  int rows;
  int begins[TILE_ROWS], ends[TILE_ROWS];                // the range of keys that each row attends to
  float scales[TILE_ROWS];                               // of each row's scores
  alignas(64) uint32_t words[TILE_ROWS * LARGEST_HEAD];  // the rows are a padded head apart
} Queries;

typedef struct {
  int origin, begin, end;  // its first position, and counted from there, the range of keys that any row attends to
  const uint8_t *keys[SEGMENT_BLOCKS], *values[SEGMENT_BLOCKS];
  const uint8_t* upcoming;  // the keys that will be read next
} Segment;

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

// The scores of a segment's rows, and what turns them into weights.
typedef struct {
  int from, to;  // the whole blocks that are computed
  alignas(64) float key_scales[SEGMENT], value_scales[SEGMENT];
  float rows[TILE_ROWS][SEGMENT + LANES];  // the padding spreads the rows over the sets of the CPU's cache
} Scores;

INLINE Ints is_within(int first, int begin, int end) {
  return (first + lane_numbers() >= begin) & (first + lane_numbers() < end);
}

// Scales a row's products, and returns the highest. One outside `begin` to `end` is masked, whatever it held.
INLINE float scale_scores(const Scores* scores, float* row, float scale, int begin, int end, bool integers,
                          bool masks) {
  Floats highest[2] = {splat(-1e30f), splat(-1e30f)};
  for (int first = scores->from, to = scores->to; first < to; first += 2 * LANES) {
    UNROLL for (int j = 0, i = first; j < 2; ++j, i += LANES) {
      Floats score = scale * (integers ? to_floats((Ints)load(row + i)) * load(scores->key_scales + i) : load(row + i));
      if (masks) score = choose(is_within(i, begin, end), score, splat(-INFINITY));
      store(row + i, score);
      highest[j] = larger(score, highest[j]);
    }
  }
  return largest_of(larger(highest[0], highest[1]));
}

// Turns a row's scores into softmax weights. For an integer cache, they include the values' scales, and are added up
// in WEIGHT_SUMS sums, the largest of which is returned. It is NaN if a value was not finite.
INLINE float weigh(const Scores* scores, float* row, int begin, int end, bool integers, bool masks, float* partial) {
  Floats total = {0}, sums[WEIGHT_SUMS / LANES] = {{0}}, largest = {0}, spoilt = {0};
  const float level = partial[HIGHEST];
  for (int first = scores->from, to = scores->to; first < to; first += WEIGHT_SUMS) {
    UNROLL for (int j = 0, i = first; j < WEIGHT_SUMS / LANES; ++j, i += LANES) {
      Floats weights = power_of_two(load(row + i) - level);
      total += weights;
      if (integers) weights *= load(scores->value_scales + i);
      if (integers && masks) weights = choose(is_within(i, begin, end), weights, splat(0));
      sums[j] += weights;
      store(row + i, weights);
    }
  }
  partial[TOTAL] = sum_of(total);
  UNROLL for (int j = 0; j < WEIGHT_SUMS / LANES; ++j) largest = larger(largest, sums[j]), spoilt += sums[j] * 0.0f;
  return integers ? largest_of(largest) + sum_of(spoilt) : 1;
}

// Turns all the scores into weights. For an integer cache they become int16 in place, with the scales in `units`.
// Each pass covers all the rows, so that one row's work overlaps the wait for another's sums.
INLINE void softmax(const Queries* queries, int origin, Scores* scores, bool integers, bool masks, float* partials,
                    int stride, float* units) {
  for (int r = 0; r < queries->rows; ++r) {
    const int begin = queries->begins[r] - origin, end = queries->ends[r] - origin;
    partials[r * stride + HIGHEST] =
        scale_scores(scores, scores->rows[r], queries->scales[r], begin, end, integers, masks);
  }
  for (int r = 0; r < queries->rows; ++r) {
    const int begin = queries->begins[r] - origin, end = queries->ends[r] - origin;
    units[r] = weigh(scores, scores->rows[r], begin, end, integers, masks, partials + r * stride) * (1.0f / LONGEST);
  }
  for (int r = 0; integers && r < queries->rows; ++r) {
    const float inverse = units[r] > 1e-36f ? 1 / units[r] : 0;
    float* row = scores->rows[r];
    for (int i = scores->from, to = scores->to; i < to; i += LANES) {
      const Halves weights = to_int16(load(row + i) * inverse);
      memcpy((uint16_t*)row + i, &weights, sizeof weights);
    }
  }
}

// Writes to `partials` the partial softmax of each row over the segment.
static void attend_to_segment(const Cache* cache, const Queries* queries, const Segment* segment, float* partials) {
  const KVType type = cache->type;
  const int first = segment->begin / BLOCK_TOKENS, last = (segment->end - 1) / BLOCK_TOKENS, rows = queries->rows;
  const int padded = padded_head(cache), terms = terms_in_lane(type), stride = partial_floats(cache);
  Scores scores;
  scores.from = first * BLOCK_TOKENS, scores.to = (last + 1) * BLOCK_TOKENS;
  for (int b = first; b <= last; ++b) {
    const uint8_t* upcoming = b < last ? segment->keys[b + 1] : segment->values[first];
    for (int line = 0; has_scales(type) && line < 4 * BLOCK_TOKENS; line += 64) {
      __builtin_prefetch(segment->keys[b] + scales_at(cache) + line);
      __builtin_prefetch(segment->values[b] + scales_at(cache) + line);
    }
    const Patch patch = {
        queries->words, segment->keys[b], upcoming,        scores.rows[0] + b * BLOCK_TOKENS,
        padded,         BLOCK_TOKENS,     SEGMENT + LANES, ceil_div(type == KV_Q8 ? padded : cache->head_size, terms),
        false};
    multiply_cached(type, &patch, rows, BLOCK_VECTORS);
  }
  for (int b = first; has_scales(type) && b <= last; ++b) {
    memcpy(scores.key_scales + b * BLOCK_TOKENS, segment->keys[b] + scales_at(cache), 4 * BLOCK_TOKENS);
    memcpy(scores.value_scales + b * BLOCK_TOKENS, segment->values[b] + scales_at(cache), 4 * BLOCK_TOKENS);
  }

  float units[TILE_ROWS];
  const int origin = segment->origin;
  const bool masks = queries->begins[rows - 1] > origin + scores.from || queries->ends[0] < origin + scores.to;
  if (has_scales(type) && !masks) softmax(queries, origin, &scores, true, false, partials, stride, units);
  if (has_scales(type) && masks) softmax(queries, origin, &scores, true, true, partials, stride, units);
  if (!has_scales(type)) softmax(queries, origin, &scores, false, true, partials, stride, units);

  // Floats outside `begin` to `end` are not read. They may be NaN, which a weight of zero would not hide.
  for (int b = first; b <= last; ++b) {
    const int start = most(segment->begin, b * BLOCK_TOKENS) / terms;
    const int depth = ceil_div(least(segment->end, (b + 1) * BLOCK_TOKENS), terms) - start;
    const uint8_t* values = segment->values[b] + start * terms % BLOCK_TOKENS * padded * item_bytes(type);
    const uint8_t* upcoming = b < last ? segment->values[b + 1] : segment->upcoming;
    const Patch patch = {(uint32_t*)scores.rows[0] + start,
                         values,
                         upcoming,
                         partials + SUMS,
                         SEGMENT + LANES,
                         padded,
                         stride,
                         depth,
                         b > first};
    multiply_cached(type, &patch, rows, padded / LANES);
  }
  for (int r = 0; has_scales(type) && r < rows; ++r) {
    for (float* sums = partials + r * stride + SUMS; sums < partials + (r + 1) * stride; sums += LANES) {
      store(sums, to_floats((Ints)load(sums)) * units[r]);
    }
  }
}
