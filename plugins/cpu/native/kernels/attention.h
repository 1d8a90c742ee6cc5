// Paged attention. A row is one token's query for one head. A tile is up to TILE_ROWS rows of one sequence whose heads
// share a KV head, so that they read its keys and values together.
//
// The context is cut into segments at fixed positions. Each segment gives a row a partial softmax, and these are merged
// in order, so the result is the same whether one thread takes all the segments or many threads share them.

enum { TILE_ROWS = 24, SEGMENT = 256, LARGEST_HEAD = 512, ROWS_AT_ONCE = REGISTERS == 16 ? 3 : 6 };

typedef struct {
  int sequence, head;
  int first_row, rows;  // counted among the sequence's rows for this KV head
  int begin, end;       // the range of keys that at least one of its rows attends to
} Tile;

// A row's partial softmax is an array of floats: the highest score, the total of the weights, and, from index SUMS on,
// the weighted sum of the values.
enum { HIGHEST, TOTAL, SUMS = LANES };

INLINE int partial_floats(const Op* op) { return SUMS + padded_head(&op->cache); }

// The number of query heads that share one KV head.
INLINE int group_of(const Op* op) { return op->width / (op->cache.heads * op->cache.head_size); }

INLINE int tokens_of(const Step* step, int sequence) { return step->starts[sequence + 1] - step->starts[sequence]; }

// Sets `begin` and `end` to the range of keys that a row attends to.
INLINE void keys_seen(const Job* job, int sequence, int row, int* begin, int* end) {
  const int past = job->step->past_lengths[sequence], own = past + row / group_of(job->op);
  *begin = most(0, own - job->op->window + 1);
  *end = job->op->causal ? own + 1 : least(past + tokens_of(job->step, sequence), own + job->op->window);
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

// The offset of a row's head, which is the same in the queries and in the output.
INLINE size_t head_start(const Job* job, const Tile* tile, int row) {
  const int group = group_of(job->op), own = tile->first_row + row;
  const size_t token = job->step->starts[tile->sequence] + own / group;
  return token * job->op->width + (tile->head * group + own % group) * job->op->cache.head_size;
}

// The operands of `out += left * right`, where `right` lies in the KV cache. `upcoming` is prefetched meanwhile.
typedef struct {
  const float* left;
  const uint8_t *right, *upcoming;
  float* out;
  int left_stride, right_stride, out_stride, depth;
} Patch;

INLINE void add_patch(const Patch* patch, int row, int rows, int vector, int vectors, bool wide) {
  const int size = wide ? 4 : 2;
  const float* left = patch->left + row * patch->left_stride;
  float* out = patch->out + row * patch->out_stride + vector * LANES;
  Floats sums[ROWS_AT_ONCE][BLOCK_VECTORS];
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) sums[r][v] = load(out + r * patch->out_stride + v * LANES);
  }
  for (int k = 0, at = vector * LANES * size; k < patch->depth; ++k, at += patch->right_stride * size) {
    UNROLL for (int line = 0; line < vectors * LANES * size; line += 64)
        __builtin_prefetch(patch->upcoming + at + line);
    UNROLL for (int v = 0; v < vectors; ++v) {
      const uint8_t* place = patch->right + at + v * LANES * size;
      const Floats right = wide ? load(place) : load_halves(place);
      UNROLL for (int r = 0; r < rows; ++r) {
        sums[r][v] = multiply_add(splat(left[r * patch->left_stride + k]), right, sums[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < vectors; ++v) store(out + r * patch->out_stride + v * LANES, sums[r][v]);
  }
}

INLINE void add_columns(const Patch* patch, int rows, int vector, int vectors, bool wide) {
  int row = 0;
  for (; row + ROWS_AT_ONCE <= rows; row += ROWS_AT_ONCE) add_patch(patch, row, ROWS_AT_ONCE, vector, vectors, wide);
  for (; row + 2 <= rows; row += 2) add_patch(patch, row, 2, vector, vectors, wide);
  if (row < rows) add_patch(patch, row, 1, vector, vectors, wide);
}

static void add_product(Patch patch, int rows, int vectors, bool wide) {
  int v = 0;
  for (; !wide && v + BLOCK_VECTORS <= vectors; v += BLOCK_VECTORS) add_columns(&patch, rows, v, BLOCK_VECTORS, false);
  for (; v < vectors; ++v) wide ? add_columns(&patch, rows, v, 1, true) : add_columns(&patch, rows, v, 1, false);
}

// Turns the scores from `from` to `to` into softmax weights, and records their highest score and total in `partial`. A
// score outside `begin` to `end` gets the weight zero, whatever it held.
INLINE void weigh(float* scores, int from, int to, int begin, int end, float scale, float* partial) {
  Floats highest = splat(-1e30f), total = {0};
  for (int i = from; i < to; i += LANES) {
    const Ints keys = i + lane_numbers();
    const Floats masked = choose((keys >= begin) & (keys < end), load(scores + i) * scale, splat(-INFINITY));
    store(scores + i, masked);
    highest = larger(masked, highest);
  }
  const float level = largest_of(highest);
  for (int i = from; i < to; i += LANES) {
    const Floats weights = exponential(load(scores + i) - level);
    store(scores + i, weights);
    total += weights;
  }
  partial[HIGHEST] = level, partial[TOTAL] = sum_of(total);
}

// Writes to `partials` the partial softmax of each of the tile's rows over one segment.
static void attend_to_segment(const Job* job, const Tile* tile, int segment, float* partials) {
  const Op* op = job->op;
  const Cache* cache = &op->cache;
  const int origin = segment * SEGMENT, begin = most(tile->begin, origin), end = least(tile->end, origin + SEGMENT);
  const int first = begin / BLOCK_TOKENS, last = (end - 1) / BLOCK_TOKENS, padded = padded_head(cache);
  const int from = first * BLOCK_TOKENS - origin, to = (last + 1) * BLOCK_TOKENS - origin, stride = partial_floats(op);
  alignas(64) float queries[TILE_ROWS * LARGEST_HEAD], scores[TILE_ROWS][SEGMENT];
  for (int r = 0; r < tile->rows; ++r) {
    memcpy(queries + r * cache->head_size, op->x + head_start(job, tile, r), cache->head_size * sizeof(float));
    memset(scores[r] + from, 0, (to - from) * sizeof(float));
    memset(partials + r * stride, 0, stride * sizeof(float));
  }
#define SIDE(index, values) cached(cache, job->step, tile->sequence, index, tile->head, values)
  for (int b = first; b <= last; ++b) {
    const uint8_t* upcoming = b < last ? SIDE(b + 1, false) : SIDE(first, true);
    float* out = scores[0] + b * BLOCK_TOKENS - origin;
    add_product(
        (Patch){queries, SIDE(b, false), upcoming, out, cache->head_size, BLOCK_TOKENS, SEGMENT, cache->head_size},
        tile->rows, BLOCK_VECTORS, cache->wide);
  }
  for (int r = 0, own_begin, own_end; r < tile->rows; ++r) {
    keys_seen(job, tile->sequence, tile->first_row + r, &own_begin, &own_end);
    weigh(scores[r], from, to, own_begin - origin, own_end - origin, op->constant, partials + r * stride);
  }
  // Only the slots from `begin` to `end` are read. The others may hold NaN, which a weight of zero would not hide.
  for (int b = first; b <= last; ++b) {
    const int start = most(begin, b * BLOCK_TOKENS), count = least(end, (b + 1) * BLOCK_TOKENS) - start;
    const uint8_t* values = SIDE(b, true) + start % BLOCK_TOKENS * padded * item_bytes(cache);
    const uint8_t* upcoming = b < last ? SIDE(b + 1, true) : SIDE(end < tile->end ? b + 1 : b, false);
    add_product((Patch){scores[0] + start - origin, values, upcoming, partials + SUMS, SEGMENT, padded, stride, count},
                tile->rows, padded / LANES, cache->wide);
  }
#undef SIDE
}

// Merges each row's partial softmax in `other` into the one in `into`.
static void merge(const Op* op, int rows, float* into, const float* other) {
  for (int r = 0, stride = partial_floats(op); r < rows; ++r, into += stride, other += stride) {
    const float level = fmaxf(into[HIGHEST], other[HIGHEST]);
    const Floats ours = exponential(splat(into[HIGHEST] - level)), theirs = exponential(splat(other[HIGHEST] - level));
    for (int i = SUMS; i < stride; i += LANES) store(into + i, load(into + i) * ours + load(other + i) * theirs);
    into[HIGHEST] = level, into[TOTAL] = into[TOTAL] * ours[0] + other[TOTAL] * theirs[0];
  }
}

typedef struct {
  Job job;
  int segments;  // the most segments of any tile if threads share out the segments, or 0 if they share out tiles
  int rows;      // the most rows of any tile
} Attending;

INLINE float* stored_partials(const Attending* attending, int tile, int segment) {
  const Op* op = attending->job.op;
  return op->partials + ((size_t)tile * attending->segments + segment) * attending->rows * partial_floats(op);
}

static void attend_to_segments(const void* given, int first, int end) {
  const Attending* attending = given;
  for (int item = first; item < end; ++item) {
    const int index = item / attending->segments, own = item % attending->segments;
    const Tile tile = find_tile(&attending->job, index);
    const int segment = tile.begin / SEGMENT + own;
    if (segment * SEGMENT < tile.end)
      attend_to_segment(&attending->job, &tile, segment, stored_partials(attending, index, own));
  }
}

// Merges each tile's segments, computing them first unless they are stored, and writes the tile's output.
static void finish_tiles(const void* given, int first, int end) {
  const Attending* attending = given;
  const Job* job = &attending->job;
  const int size = job->op->cache.head_size;
  alignas(64) float own[2][TILE_ROWS * (SUMS + LARGEST_HEAD)];
  for (int index = first; index < end; ++index) {
    const Tile tile = find_tile(job, index);
    float* merged = NULL;
    for (int segment = tile.begin / SEGMENT, i = 0; segment * SEGMENT < tile.end; ++segment, ++i) {
      float* partials = attending->segments ? stored_partials(attending, index, i) : own[i > 0];
      if (!attending->segments) attend_to_segment(job, &tile, segment, partials);
      i ? merge(job->op, tile.rows, merged, partials) : (void)(merged = partials);
    }
    for (int r = 0; r < tile.rows; ++r, merged += partial_floats(job->op)) {
      float* out = job->op->out + head_start(job, &tile, r);
      for (int i = 0; i < size; i += LANES) store_some(out + i, load(merged + SUMS + i) / merged[TOTAL], size - i);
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
  const bool fits = (size_t)tiles * attending.segments * attending.rows * partial_floats(op) <= (size_t)op->size;
  if (attending.segments > 1 && fits && tiles < 8 * threads_count(threads)) {
    threads_run(threads, attend_to_segments, &attending, tiles * attending.segments, 1);
  } else {
    attending.segments = 0;
  }
  threads_run(threads, finish_tiles, &attending, tiles, 1);
}
