// A mixture of experts. Each token has a row for every expert that it chose, and those rows are grouped by expert, so
// that an expert's weights are read once for a whole band. The operations run in this order:
//
//   GROUP            lists the bands, and gives each choice its place in one
//   SCATTER          prepares a token's input once, and copies it to its places
//   PRODUCT          multiplies every band with its own expert's up, and its gate if it has one
//   PREPARE_GROUPED  prepares those results
//   PRODUCT          multiplies them with down
//   COMBINE          adds up each token's results, in the order of the experts, whatever else is in the step

static void group(const Job* job) {
  const Op* op = job->op;
  const int experts = op->router.experts, active = op->router.active;
  int counts[experts], current[experts], next_row[experts];  // for each expert; `current` is the band being filled
  memset(counts, 0, sizeof counts);
  for (int token = 0; token < job->rows; ++token) {
    const float* weights = op->x + (size_t)token * experts;
    Place *place = op->places + token * active, *const end = place + active;
    for (int e = 0; e < experts && place < end; ++e) {
      *place = (Place){.row = e, .weight = weights[e]};  // `row` holds the expert until the bands are known
      counts[e] += weights[e] != 0;
      place += weights[e] != 0;
    }
    while (place < end) (place++)->row = -1;
  }

  Bands* bands = op->bands;
  bands->count = 0;
  for (int e = 0, row = 0; e < experts; ++e) {
    current[e] = bands->count;
    next_row[e] = row;
    for (int left = counts[e], parts = ceil_div(left, BAND); parts; --parts) {  // an expert's bands are of equal size
      const int rows = ceil_div(left, parts);
      bands->each[bands->count++] = (Band){e, row, rows};
      row += rows;
      left -= rows;
    }
  }

  for (Place* place = op->places; place < op->places + job->rows * active; ++place) {
    if (place->row < 0) continue;
    const int e = place->row;
    const Band* band = &bands->each[current[e]];
    *place = (Place){next_row[e]++, band->start, band->rows, place->weight};
    current[e] += next_row[e] == band->start + band->rows;
  }
}

static void scatter(const Op* op, const float* x, const Place* places) {
  if (places[0].row < 0) return;
  prepare_row(op, x, places);
  const Records first = records_of(&op->matrix, op->out, places);
  const int words = first.words, count = records_in_row(&op->matrix);
  for (const Place* place = places + 1; place < places + op->router.active && place->row >= 0; ++place) {
    const Records other = records_of(&op->matrix, op->out, place);
    for (int i = 0; i < count; ++i) {
      const float* source = record_at(first, i);
      float* target = record_at(other, i);
      // Copies of a fixed size, which may overlap, need no call.
      if (words > 4) memcpy(target, source, 8 * sizeof(float));
      memcpy(target + words - 4, source + words - 4, 4 * sizeof(float));
    }
  }
}

static void prepare_grouped(const Op* op, const Place* places) {
  for (const Place* place = places; place < places + op->router.active && place->row >= 0; ++place) {
    prepare_row(op, op->x + (size_t)place->row * op->width, place);
  }
}

static void combine(const Op* op, const Place* places, float* out) {
  for (int i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
    Floats sum = {0};
    for (const Place* place = places; place < places + op->router.active && place->row >= 0; ++place) {
      sum = multiply_add(splat(place->weight), load_some(op->x + (size_t)place->row * op->width + i, left), sum);
    }
    store_some(out + i, sum, left);
  }
}

static void run_choices(const void* given, int first, int end) {
  const Op* op = ((const Job*)given)->op;
  for (size_t token = first; token < (size_t)end; ++token) {
    const Place* places = op->places + token * op->router.active;
    switch (op->kind) {
      case SCATTER: scatter(op, op->x + token * op->width, places); break;
      case PREPARE_GROUPED: prepare_grouped(op, places); break;
      default: combine(op, places, op->out + token * op->width);
    }
  }
}

INLINE void choose_expert(Matrix* one, const Matrix* all, int expert) {
  one->panels = one->stored = all->experts[expert];
  if (all->bias) one->bias = all->bias + (size_t)expert * all->rows;
}

// A work item is one panel times one band, of any expert. So no thread waits for another between two experts.
static void multiply_expert_items(const void* given, int first, int end) {
  const Op* all = ((const Job*)given)->op;
  Op op = *all;
  for (const int panels = ceil_div(op.width, LANES); first < end;) {
    const Band* band = &op.bands->each[first / panels];
    const int panel = first % panels, count = least(end - first, panels - panel);
    choose_expert(&op.matrix, &all->matrix, band->expert);
    if (op.gate.experts) choose_expert(&op.gate, &all->gate, band->expert);
    multiply_panels(&op, panel, panel + count, band->start, band->rows, false);
    first += count;
  }
}

static void multiply_experts(Threads* threads, const Job* job) {
  enum { GRAIN = 16 };  // a run's first panels cannot be prefetched, so it should have several bundles
  const Op* op = job->op;
  threads_run(threads, multiply_expert_items, job, op->bands->count * ceil_div(op->width, LANES), GRAIN);
}
