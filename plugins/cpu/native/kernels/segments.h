// The attention of some rows of queries to one segment of one KV head. cache.h describes its blocks.

enum { TILE_ROWS = 24, SEGMENT = 256, SEGMENT_BLOCKS = SEGMENT / BLOCK_TOKENS };

// A row's partial softmax is an array of floats: the highest score, the total of the weights, and, from index SUMS on,
// the weighted sum of the values. Scores are exponents of two.
enum { HIGHEST, TOTAL, SUMS = LANES };

INLINE int partial_floats(const Cache* cache) { return SUMS + padded_head(cache); }

// A head of queries for each row, as float32, or for an integer cache, int16.
typedef struct {
  float scales[TILE_ROWS];                               // of each row's scores
  alignas(64) uint32_t words[TILE_ROWS * LARGEST_HEAD];  // the rows are a padded head apart
} Heads;

// The rows that read a segment together.
typedef struct {
  int rows;
  int begins[TILE_ROWS], ends[TILE_ROWS];  // the range of keys that each row attends to
  Heads heads, rotated;                    // the second only for a latent cache
} Queries;

typedef struct {
  int origin, begin, end;  // its first position, and counted from there, the range of keys that any row attends to
  const uint8_t *keys[SEGMENT_BLOCKS], *values[SEGMENT_BLOCKS];
  const uint8_t* upcoming;  // the keys that will be read next
} Segment;

enum { SCORES_AT_ONCE = 2 * LANES > WEIGHT_SUMS ? 2 * LANES : WEIGHT_SUMS };

// The scores of a segment's rows, and what turns them into weights.
typedef struct {
  int from, to;  // the range that is weighed
  alignas(64) float key_scales[SEGMENT], value_scales[SEGMENT];
  float rows[TILE_ROWS][SEGMENT + LANES];  // the padding spreads the rows over the sets of the CPU's cache
} Scores;

INLINE Ints is_within(int first, int begin, int end) {
  return (first + lane_numbers() >= begin) & (first + lane_numbers() < end);
}

INLINE Floats scaled_score(const Scores* scores, int r, int i, float scale, bool integers) {
  const Floats product = load(scores->rows[r] + i);
  return scale * (integers ? to_floats((Ints)product) * load(scores->key_scales + i) : product);
}

// Scales a row's products, adds any `rotated` ones, and returns the highest. One outside `begin` to `end` is masked,
// whatever it held.
INLINE float scale_scores(const Queries* queries, Scores* scores, const Scores* rotated, int r, int begin, int end,
                          bool integers, bool masks) {
  const float scale = queries->heads.scales[r];
  Floats highest[2] = {splat(-1e30f), splat(-1e30f)};
  for (int first = scores->from, to = scores->to; first < to; first += 2 * LANES) {
    UNROLL for (int j = 0, i = first; j < 2; ++j, i += LANES) {
      Floats score = scaled_score(scores, r, i, scale, integers);
      if (rotated) score += scaled_score(rotated, r, i, queries->rotated.scales[r], integers);
      if (masks) score = choose(is_within(i, begin, end), score, splat(-INFINITY));
      store(scores->rows[r] + i, score);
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
INLINE void softmax(const Queries* queries, int origin, Scores* scores, const Scores* rotated, bool integers,
                    bool masks, float* partials, int stride, float* units) {
  for (int r = 0; r < queries->rows; ++r) {
    const int begin = queries->begins[r] - origin, end = queries->ends[r] - origin;
    partials[r * stride + HIGHEST] = scale_scores(queries, scores, rotated, r, begin, end, integers, masks);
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

// Multiplies the heads with the blocks of `keys`. `later` is the block that is read after them.
INLINE void multiply_keys(const Cache* cache, const Heads* heads, int rows, const uint8_t* const* keys,
                          const uint8_t* later, int first, int last, Scores* scores) {
  const KVType type = cache->type;
  const int padded = padded_head(cache),
            depth = ceil_div(type == KV_Q8 ? padded : cache->head_size, terms_in_lane(type));
  for (int b = first; b <= last; ++b) {
    for (int line = 0; has_scales(type) && line < 4 * BLOCK_TOKENS; line += 64) {
      __builtin_prefetch(keys[b] + scales_at(cache) + line);
    }
    const Patch patch = {.left = heads->words,
                         .right = keys[b],
                         .upcoming = b < last ? keys[b + 1] : later,
                         .out = scores->rows[0] + b * BLOCK_TOKENS,
                         .left_stride = padded,
                         .right_stride = BLOCK_TOKENS,
                         .out_stride = SEGMENT + LANES,
                         .depth = depth};
    multiply_cached(type, &patch, rows, BLOCK_VECTORS);
  }
  for (int b = first; has_scales(type) && b <= last; ++b) {
    memcpy(scores->key_scales + b * BLOCK_TOKENS, keys[b] + scales_at(cache), 4 * BLOCK_TOKENS);
  }
}

// Writes to `partials` the partial softmax of each row over the segment.
static void attend_to_segment(const Cache* cache, const Queries* queries, const Segment* segment, float* partials) {
  const KVType type = cache->type;
  const int first = segment->begin / BLOCK_TOKENS, last = (segment->end - 1) / BLOCK_TOKENS, rows = queries->rows;
  const int padded = padded_head(cache), terms = terms_in_lane(type), stride = partial_floats(cache);
  const uint8_t* const* values = cache->rotated ? segment->keys : segment->values;
  Scores scores, rotated;
  scores.from = first * BLOCK_TOKENS, scores.to = ceil_div(segment->end, SCORES_AT_ONCE) * SCORES_AT_ONCE;
  for (int b = first; has_scales(type) && b <= last; ++b) {
    for (int line = 0; line < 4 * BLOCK_TOKENS; line += 64) __builtin_prefetch(values[b] + scales_at(cache) + line);
  }
  if (cache->rotated) {
    const Cache part = rotated_part(cache);
    multiply_keys(&part, &queries->rotated, rows, segment->values, segment->keys[first], first, last, &rotated);
  }
  multiply_keys(cache, &queries->heads, rows, segment->keys, values[first], first, last, &scores);
  for (int b = first; has_scales(type) && b <= last; ++b) {
    memcpy(scores.value_scales + b * BLOCK_TOKENS, values[b] + scales_at(cache), 4 * BLOCK_TOKENS);
  }

  float units[TILE_ROWS];
  const int origin = segment->origin;
  const bool masks = queries->begins[rows - 1] > origin + scores.from || queries->ends[0] < origin + scores.to;
  if (cache->rotated) {
    softmax(queries, origin, &scores, &rotated, has_scales(type), true, partials, stride, units);
  } else if (!has_scales(type)) {
    softmax(queries, origin, &scores, NULL, false, true, partials, stride, units);
  } else if (masks) {
    softmax(queries, origin, &scores, NULL, true, true, partials, stride, units);
  } else {
    softmax(queries, origin, &scores, NULL, true, false, partials, stride, units);
  }

  // Floats outside `begin` to `end` are not read. They may be NaN, which a weight of zero would not hide.
  for (int b = first; b <= last; ++b) {
    const int start = most(segment->begin, b * BLOCK_TOKENS) / terms;
    const int depth = ceil_div(least(segment->end, (b + 1) * BLOCK_TOKENS), terms) - start;
    const Patch patch = {.left = (uint32_t*)scores.rows[0] + start,
                         .right = values[b] + start * terms % BLOCK_TOKENS * padded * item_bytes(type),
                         .upcoming = b < last ? values[b + 1] : segment->upcoming,
                         .out = partials + SUMS,
                         .left_stride = SEGMENT + LANES,
                         .right_stride = padded,
                         .out_stride = stride,
                         .depth = depth,
                         .adds = b > first};
    // A latent cache has no window, so its blocks are read from their first token.
    (cache->rotated ? multiply_latents : multiply_cached)(type, &patch, rows, padded / LANES);
  }
  for (int r = 0; has_scales(type) && r < rows; ++r) {
    for (float* sums = partials + r * stride + SUMS; sums < partials + (r + 1) * stride; sums += LANES) {
      store(sums, to_floats((Ints)load(sums)) * units[r]);
    }
  }
}
