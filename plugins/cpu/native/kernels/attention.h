// Paged attention. A row is one token's query for one head. A tile is up to TILE_ROWS rows of one sequence whose heads
// share a KV head, so that they read its keys and values together.
//
// The context is cut into segments at fixed positions. Each segment gives a row a partial softmax, and these are merged
// in order, so the result is the same whether one thread takes all the segments or many threads share them.

typedef struct {
  int sequence, head;
  int first_row, rows;  // counted among the sequence's rows for this KV head
  int begin, end;       // the range of keys that at least one of its rows attends to
} Tile;

// The number of query heads that share one KV head.
INLINE int group_of(const Op* op) { return op->width / (op->cache.heads * op->cache.head_size); }

INLINE int tokens_of(const Step* step, int sequence) { return step->starts[sequence + 1] - step->starts[sequence]; }

// Sets `begin` and `end` to the range of keys that a row attends to.
INLINE void keys_seen(const Job* job, int sequence, int row, int* begin, int* end) {
  const int past = job->step->past_lengths[sequence], own = past + row / group_of(job->op);
  *begin = most(0, own - job->op->window + 1);
  const bool is_span = job->op->y && job->op->y[job->step->starts[sequence]];
  *end = job->op->causal && !is_span ? own + 1 : least(past + tokens_of(job->step, sequence), own + job->op->window);
}

// The step's tile number `index`. Tiles are ordered by sequence, then by KV head, and then from the last rows to the
// first, so that those with the most keys start first.
static Tile find_tile(const Job* job, int index) {
  for (int sequence = 0;; ++sequence) {
    const int rows = tokens_of(job->step, sequence) * group_of(job->op), tiles = ceil_div(rows, TILE_ROWS);
    if (index < tiles * job->op->cache.heads) {
      const int first = (tiles - 1 - index % tiles) * TILE_ROWS;
      Tile tile = {sequence, index / tiles, first, least(TILE_ROWS, rows - first)};
      keys_seen(job, sequence, first, &tile.begin, &(int){0});
      keys_seen(job, sequence, first + tile.rows - 1, &(int){0}, &tile.end);
      return tile;
    }
    index -= tiles * job->op->cache.heads;
  }
}

// The number of a row's head among those of its token.
INLINE int head_of(const Job* job, const Tile* tile, int row) {
  return tile->head * group_of(job->op) + (tile->first_row + row) % group_of(job->op);
}

// The number of a row's head among those of the step, which is the same in the queries and in the output.
INLINE size_t head_in_step(const Job* job, const Tile* tile, int row) {
  const size_t token = job->step->starts[tile->sequence] + (tile->first_row + row) / group_of(job->op);
  return token * group_of(job->op) * job->op->cache.heads + head_of(job, tile, row);
}

// Rounds up to LANES rows of queries into `heads`, from its row `first` on.
static NOINLINE void round_queries(const Cache* cache, const float* const* given, int count, float factor, Heads* heads,
                                   int first) {
  const int size = cache->head_size;
  const float* rows[LANES];
  for (int r = 0; r < LANES; ++r) rows[r] = given[least(r, count - 1)];
  Floats inverses;
  store_some(heads->scales + first, factor * scales_of_heads(rows, size, LONGEST, &inverses), count);
  for (int r = 0; r < count; ++r) {
    Halves* codes = (Halves*)(heads->words + (first + r) * size);
    for (int i = 0; i < size; i += LANES) *codes++ = to_int16(load(rows[r] + i) * inverses[r]);
  }
}

static void load_heads(const Job* job, const Tile* tile, const Cache* cache, const float* x, Heads* heads) {
  const int padded = padded_head(cache);
  const float* rows[TILE_ROWS];
  for (int r = 0; r < tile->rows; ++r)
    prefetch_head(cache, rows[r] = x + head_in_step(job, tile, r) * cache->head_size);
  int r = 0;
  for (; r + LANES / 2 <= tile->rows && rounds_in_groups(cache); r += LANES)
    round_queries(cache, rows + r, least(LANES, tile->rows - r), job->op->constant * LOG2_E, heads, r);
  for (; r < tile->rows; ++r) {
    heads->scales[r] = job->op->constant * LOG2_E;
    Floats head[LARGEST_HEAD / LANES], *row = (Floats*)(heads->words + r * padded);
    load_head(cache, rows[r], has_scales(cache->type) ? head : row);
    if (has_scales(cache->type)) heads->scales[r] *= round_head(head, padded / LANES, LONGEST, (Halves*)row);
  }
}

static void load_queries(const Job* job, const Tile* tile, Queries* queries) {
  const Cache *cache = &job->op->cache, part = rotated_part(cache);
  queries->rows = tile->rows;
  for (int r = 0; r < tile->rows; ++r) {
    keys_seen(job, tile->sequence, tile->first_row + r, &queries->begins[r], &queries->ends[r]);
  }
  load_heads(job, tile, cache, job->op->x, &queries->heads);
  if (cache->rotated) load_heads(job, tile, &part, job->op->z, &queries->rotated);
}

// Writes to `partials` the partial softmax of each of the tile's rows over the segment number `index`.
static void attend_in_tile(const Job* job, const Tile* tile, const Queries* queries, int index, float* partials) {
  const Cache* cache = &job->op->cache;
  const int origin = index * SEGMENT;
  Segment segment = {origin, most(0, tile->begin - origin), least(SEGMENT, tile->end - origin)};
  int block = (origin + segment.begin) / BLOCK_TOKENS;
  for (; block * BLOCK_TOKENS < origin + segment.end; ++block) {
    segment.keys[block % SEGMENT_BLOCKS] = cached(cache, job->step, tile->sequence, block, tile->head, false);
    segment.values[block % SEGMENT_BLOCKS] = cached(cache, job->step, tile->sequence, block, tile->head, true);
  }
  // After a tile's last segment, it is usually the next head's turn.
  const bool is_last = block * BLOCK_TOKENS >= tile->end;
  const int head = least(tile->head + is_last, cache->heads - 1);
  segment.upcoming =
      cached(cache, job->step, tile->sequence, is_last ? tile->begin / BLOCK_TOKENS : block, head, false);
  attend_to_segment(cache, queries, &segment, partials);
}

// Merges each row's partial softmax in `other` into the one in `into`.
static void merge(const Cache* cache, int rows, float* into, const float* other) {
  for (int r = 0, stride = partial_floats(cache); r < rows; ++r, into += stride, other += stride) {
    const float level = into[HIGHEST] > other[HIGHEST] ? into[HIGHEST] : other[HIGHEST];
    const Floats factors =
        power_of_two(choose(lane_numbers() == 0, splat(into[HIGHEST]), splat(other[HIGHEST])) - level);
    const float ours = factors[0], theirs = factors[1];
    for (int i = SUMS; i < stride; i += LANES) store(into + i, load(into + i) * ours + load(other + i) * theirs);
    into[HIGHEST] = level, into[TOTAL] = into[TOTAL] * ours + other[TOTAL] * theirs;
  }
}

// A sink is a score that has no value, so it is merged as a partial softmax whose sums are zero.
static void add_sink(const Cache* cache, float sink, float* partial) {
  float own[SUMS + LARGEST_HEAD];
  memset(own, 0, partial_floats(cache) * sizeof(float));
  own[HIGHEST] = sink * LOG2_E, own[TOTAL] = 1;
  merge(cache, 1, partial, own);
}

typedef struct {
  Job job;
  int segments;  // the most segments of any tile if threads share out the segments, or 0 if they share out tiles
  int rows;      // the most rows of any tile
} Attending;

INLINE float* stored_partials(const Attending* attending, int tile, int segment) {
  const Op* op = attending->job.op;
  return op->partials + ((size_t)tile * attending->segments + segment) * attending->rows * partial_floats(&op->cache);
}

static void attend_to_segments(const void* given, int first, int end) {
  const Attending* attending = given;
  Queries queries;
  for (int item = first; item < end;) {
    const int index = item / attending->segments;
    const Tile tile = find_tile(&attending->job, index);
    load_queries(&attending->job, &tile, &queries);
    for (; item < least(end, (index + 1) * attending->segments); ++item) {
      const int own = item % attending->segments, segment = tile.begin / SEGMENT + own;
      if (segment * SEGMENT < tile.end)
        attend_in_tile(&attending->job, &tile, &queries, segment, stored_partials(attending, index, own));
    }
  }
}

// Merges each tile's segments, computing them first unless they are stored, and writes the tile's output.
static void finish_tiles(const void* given, int first, int end) {
  const Attending* attending = given;
  const Job* job = &attending->job;
  const Cache* cache = &job->op->cache;
  Queries queries;
  alignas(64) float own[2][TILE_ROWS * (SUMS + LARGEST_HEAD)];
  for (int index = first; index < end; ++index) {
    const Tile tile = find_tile(job, index);
    if (!attending->segments) load_queries(job, &tile, &queries);
    float* merged = NULL;
    for (int segment = tile.begin / SEGMENT, i = 0; segment * SEGMENT < tile.end; ++segment, ++i) {
      float* partials = attending->segments ? stored_partials(attending, index, i) : own[i > 0];
      if (!attending->segments) attend_in_tile(job, &tile, &queries, segment, partials);
      i ? merge(cache, tile.rows, merged, partials) : (void)(merged = partials);
    }
    for (int r = 0; r < tile.rows; ++r, merged += partial_floats(cache)) {
      if (job->op->weights) add_sink(cache, job->op->weights[head_of(job, &tile, r)], merged);
      if (cache->type == KV_Q8) spread_outliers((Floats*)(merged + SUMS), padded_head(cache) / LANES);
      float* out = job->op->out + head_in_step(job, &tile, r) * cache->head_size;
      for (int i = 0, size = cache->head_size; i < size; i += LANES)
        store_some(out + i, load(merged + SUMS + i) / merged[TOTAL], size - i);
    }
  }
}

// Threads share out the tiles. If those are too few to keep them evenly busy, they share out the segments first.
static void attend(Threads* threads, const Job* job) {
  const Op* op = job->op;
  Attending attending = {*job};
  int tiles = 0;
  for (int sequence = 0; sequence < job->step->sequence_count; ++sequence) {
    const int tokens = tokens_of(job->step, sequence), rows = tokens * group_of(op);
    const int past = job->step->past_lengths[sequence], begin = most(0, past - op->window + 1);
    tiles += ceil_div(rows, TILE_ROWS) * op->cache.heads;
    attending.rows = most(attending.rows, least(rows, TILE_ROWS));
    attending.segments = most(attending.segments, ceil_div(past + tokens, SEGMENT) - begin / SEGMENT);
  }
  const bool fits =
      (size_t)tiles * attending.segments * attending.rows * partial_floats(&op->cache) <= (size_t)op->size;
  if (attending.segments > 1 && fits && tiles < 8 * threads_count(threads)) {
    threads_run(threads, attend_to_segments, &attending, tiles * attending.segments, 1);
  } else {
    attending.segments = 0;
  }
  threads_run(threads, finish_tiles, &attending, tiles, 1);
}
