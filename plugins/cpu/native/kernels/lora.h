// LoRA adapters. A SHRINK multiplies each row with the ranks that it uses, and the product that it belongs to then
// expands those values into its sums. A row reads nothing of the other adapters.
//
// Both matrices are made of quads of vectors. In `down` a quad is 4 * LANES neighbouring columns of one rank, and in
// `up` it is four neighbouring ranks of one panel. A SHRINK's `size` is the bytes of a value: float32, bfloat16 or
// int8. The narrow ones share the words of a vector. Its `weights` are a factor for each rank, and its `matrix` gives
// only the numbers of ranks and of columns.

enum { QUAD = 4, SHRINK_PARTS = 4, SHRINK_ROWS = REGISTERS / 8 };  // the parts let threads share even one row

INLINE void load_quad(const uint8_t* place, int bytes, Floats quad[QUAD]) {
  UNROLL for (int i = 0; i < QUAD; ++i) {
    const Words word = (Words)load(place + i * bytes / 4 * sizeof(Floats));
    if (bytes == 4) quad[i] = (Floats)word;
    if (bytes == 2) quad[i] = (Floats)(i & 1 ? word & 0xffff0000 : word << 16);
    if (bytes == 1) quad[i] = to_floats((Ints)(word << (24 - 8 * i)) >> 24);
  }
}

// The run of ranks that holds all of a row's scales other than zero, in whole quads.
static Run find_ranks(const float* scales, int ranks) {
  int first = 0, end = ranks;
  while (first < end && scales[first] == 0) ++first;
  while (first < end && scales[end - 1] == 0) --end;
  if (first == end) return (Run){0, 0};
  first -= first % QUAD;
  return (Run){first, ceil_div(end - first, QUAD) * QUAD};
}

// How many rows from the first on use the same ranks, up to `most_rows`. Those share the unpacking of weights.
INLINE int rows_alike(const Run* runs, int most_rows) {
  int rows = 1;
  while (rows < most_rows && runs[rows].start == runs[0].start && runs[rows].count == runs[0].count) ++rows;
  return rows;
}

static NOINLINE Floats load_end(const float* x, int count) { return load_some(x, count); }

INLINE void shrink_tile(const Op* op, size_t row, int rows, int rank, int bytes) {
  const int columns = op->matrix.columns, ranks = op->matrix.rows;
  const size_t row_bytes = (size_t)ceil_div(columns, QUAD * LANES) * QUAD * LANES * bytes;
  const uint8_t* weights = (const uint8_t*)op->down + rank * row_bytes;
  Floats sums[SHRINK_ROWS][QUAD] = {0};
  for (int at = 0; at < columns; at += QUAD * LANES, weights += QUAD * LANES * bytes) {
    UNROLL for (int r = 0; r < QUAD; ++r) {
      Floats quad[QUAD];
      __builtin_prefetch(weights + r * row_bytes + 512);
      load_quad(weights + r * row_bytes, bytes, quad);
      UNROLL for (int t = 0; t < rows; ++t) {
        UNROLL for (int i = 0, column = at; i < QUAD; ++i, column += LANES) {
          const float* x = op->x + (row + t) * columns + column;
          sums[t][r] =
              multiply_add(quad[i], at + QUAD * LANES > columns ? load_end(x, columns - column) : load(x), sums[t][r]);
        }
      }
    }
  }
  for (int t = 0; t < rows; ++t) {
    UNROLL for (int r = 0; r < QUAD; ++r) {
      const float scale = rank + r < ranks ? op->y[(row + t) * ranks + rank + r] * op->weights[rank + r] : 0;
      op->out[(row + t) * op->width + rank + r] = scale == 0 ? 0 : scale * sum_of(sums[t][r]);
    }
  }
}

INLINE void shrink_part(const Op* op, int row, int end, int part, int bytes) {
  for (int rows; row < end; row += rows) {
    const Run run = op->runs[row];
    rows = rows_alike(op->runs + row, end - row) == SHRINK_ROWS ? SHRINK_ROWS : 1;
    for (int rank = run.start + part * QUAD; rank < run.start + run.count; rank += SHRINK_PARTS * QUAD)
      rows > 1 ? shrink_tile(op, row, SHRINK_ROWS, rank, bytes) : shrink_tile(op, row, 1, rank, bytes);
  }
}

// A work item is a part of the ranks of a few rows, in one of the siblings.
static void shrink_items(const void* given, int first, int end) {
  const Job* job = given;
  for (int item = first, tiles = ceil_div(job->rows, SHRINK_ROWS); item < end; ++item) {
    const Op* op = job->op + item / SHRINK_PARTS / tiles;
    const int row = item / SHRINK_PARTS % tiles * SHRINK_ROWS, last = least(job->rows, row + SHRINK_ROWS);
    if (op->size == 1) shrink_part(op, row, last, item % SHRINK_PARTS, 1);
    if (op->size == 2) shrink_part(op, row, last, item % SHRINK_PARTS, 2);
    if (op->size == 4) shrink_part(op, row, last, item % SHRINK_PARTS, 4);
  }
}

static void shrink(Threads* threads, const Job* job) {
  const int items = (1 + job->op->siblings) * ceil_div(job->rows, SHRINK_ROWS) * SHRINK_PARTS;
  threads_run(threads, shrink_items, job, items, 1);
}

INLINE const uint8_t* up_at(const Op* shrink, int panel, int rank) {
  return (const uint8_t*)shrink->up + ((size_t)panel * shrink->width + rank) * LANES * shrink->size;
}

// Adds the adapters' share to one panel's sums.
static NOINLINE void expand(const Op* shrink, int panel, size_t first_row, int count, Floats* restrict sums) {
  for (int first = 0, rows; first < count; first += rows) {
    const Run* runs = shrink->runs + first_row + first;
    rows = rows_alike(runs, count - first);
    for (int rank = runs->start, end = rank + runs->count; rank < end; rank += QUAD) {
      Floats quad[QUAD];
      const uint8_t* weights = up_at(shrink, panel, rank);
      shrink->size == 1   ? load_quad(weights, 1, quad)
      : shrink->size == 2 ? load_quad(weights, 2, quad)
                          : load_quad(weights, 4, quad);
      const float* shrunk = shrink->out + (first_row + first) * shrink->width + rank;
      for (int t = first; t < first + rows; ++t, shrunk += shrink->width) {
        Floats added = quad[0] * shrunk[0];
        UNROLL for (int i = 1; i < QUAD; ++i) added = multiply_add(quad[i], splat(shrunk[i]), added);
        sums[t] += added;
      }
    }
  }
}

// Fetches what `expand` will read for one row, while the panel's own weights are multiplied. It must be inlined,
// since GCC drops the call of a function that only prefetches.
INLINE void prefetch_expansion(const Op* shrink, int panel, int row) {
  const Run run = shrink->runs[row];
  const uint8_t* end = up_at(shrink, panel, run.start + run.count);
  for (const uint8_t* line = up_at(shrink, panel, run.start); line < end; line += 64) __builtin_prefetch(line, 0, 2);
}
