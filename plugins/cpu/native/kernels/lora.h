// LoRA adapters. A SHRINK multiplies each row with the ranks that it uses, and the product that it belongs to then
// expands those values into its sums. A row reads nothing of the other adapters.
//
// Both matrices are made of pairs of vectors. In `down` a pair is 2 * LANES neighbouring columns of one rank, and in
// `up` it is two neighbouring ranks of one panel. As bfloat16, a pair shares the words of one vector. A SHRINK's
// `matrix` gives only that type, the number of ranks and the columns.

enum { RANKS_AT_ONCE = 4, SHRINK_PARTS = 4 };  // so that threads can share even one row

INLINE int pair_bytes(bool narrow) { return (narrow ? 1 : 2) * sizeof(Floats); }

INLINE void load_pair(const uint8_t* place, bool narrow, Floats pair[2]) {
  pair[0] = narrow ? (Floats)((Words)load(place) << 16) : load(place);
  pair[1] = narrow ? (Floats)((Words)load(place) & 0xffff0000) : load(place + sizeof(Floats));
}

// The run of ranks that holds all of a row's scales other than zero, in whole groups of RANKS_AT_ONCE.
static Run find_ranks(const float* scales, int ranks) {
  int first = 0, end = ranks;
  while (first < end && scales[first] == 0) ++first;
  while (first < end && scales[end - 1] == 0) --end;
  if (first == end) return (Run){0, 0};
  first -= first % RANKS_AT_ONCE;
  return (Run){first, ceil_div(end - first, RANKS_AT_ONCE) * RANKS_AT_ONCE};
}

INLINE void shrink_ranks(const Op* op, size_t row, int rank, bool narrow) {
  const int columns = op->matrix.columns, ranks = op->matrix.rows;
  const size_t row_bytes = (size_t)ceil_div(columns, 2 * LANES) * pair_bytes(narrow);
  const uint8_t* weights = (const uint8_t*)op->down + rank * row_bytes;
  const float* x = op->x + row * columns;
  Floats sums[RANKS_AT_ONCE][2] = {0};
  for (int at = 0; at < columns; at += 2 * LANES, weights += pair_bytes(narrow)) {
    const Floats values[2] = {load_some(x + at, columns - at), load_some(x + at + LANES, columns - at - LANES)};
    UNROLL for (int r = 0; r < RANKS_AT_ONCE; ++r) {
      Floats pair[2];
      __builtin_prefetch(weights + r * row_bytes + 512);
      load_pair(weights + r * row_bytes, narrow, pair);
      UNROLL for (int i = 0; i < 2; ++i) sums[r][i] = multiply_add(pair[i], values[i], sums[r][i]);
    }
  }
  UNROLL for (int r = 0; r < RANKS_AT_ONCE; ++r) {
    const float scale = rank + r < ranks ? op->y[row * ranks + rank + r] : 0;
    op->out[row * op->width + rank + r] = scale == 0 ? 0 : scale * sum_of(sums[r][0] + sums[r][1]);
  }
}

// A work item is a part of one row's ranks, in one of the siblings.
static void shrink_items(const void* given, int first, int end) {
  const Job* job = given;
  for (int item = first; item < end; ++item) {
    const Op* op = job->op + item / SHRINK_PARTS / job->rows;
    const int row = item / SHRINK_PARTS % job->rows, part = item % SHRINK_PARTS;
    const Run run = op->runs[row];
    for (int i = part * RANKS_AT_ONCE; i < run.count; i += SHRINK_PARTS * RANKS_AT_ONCE) {
      op->matrix.type == BF16 ? shrink_ranks(op, row, run.start + i, true)
                              : shrink_ranks(op, row, run.start + i, false);
    }
  }
}

INLINE const uint8_t* up_at(const Op* shrink, int panel, int rank, bool narrow) {
  return (const uint8_t*)shrink->up + ((size_t)panel * shrink->width + rank) / 2 * pair_bytes(narrow);
}

INLINE void expand_panel(const Op* shrink, int panel, size_t first_row, int rows, bool narrow, Floats* sums) {
  for (int t = 0; t < rows; ++t) {
    const Run run = shrink->runs[first_row + t];
    const float* shrunk = shrink->out + (first_row + t) * shrink->width + run.start;
    const uint8_t* weights = up_at(shrink, panel, run.start, narrow);
    Floats added[2] = {0};
    for (int i = 0; i < run.count; i += 2, weights += pair_bytes(narrow)) {
      Floats pair[2];
      load_pair(weights, narrow, pair);
      UNROLL for (int j = 0; j < 2; ++j) added[j] = multiply_add(pair[j], splat(shrunk[i + j]), added[j]);
    }
    if (run.count) sums[t] += added[0] + added[1];
  }
}

// Adds the adapters' share to one panel's sums.
static NOINLINE void expand(const Op* shrink, int panel, int first_row, int rows, Floats* sums) {
  if (shrink->matrix.type == BF16) return expand_panel(shrink, panel, first_row, rows, true, sums);
  expand_panel(shrink, panel, first_row, rows, false, sums);
}

// Fetches what `expand` will read for one row, while the panel's own weights are multiplied.
static NOINLINE void prefetch_expansion(const Op* shrink, int panel, int row) {
  const bool narrow = shrink->matrix.type == BF16;
  const Run run = shrink->runs[row];
  const uint8_t* end = up_at(shrink, panel, run.start + run.count, narrow);
  for (const uint8_t* line = up_at(shrink, panel, run.start, narrow); line < end; line += 64)
    __builtin_prefetch(line, 0, 2);
}
