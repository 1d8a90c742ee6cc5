// Matrix products: how their panels and bands are shared among threads, and what is done with the sums.

// The panels in a bundle. With more tokens, memory bandwidth matters less and sharing the input matters more.
// Each row of a mapped panel is a stream of its own, so fewer of those fit the L1 cache.
INLINE int bundle_size(const Matrix* matrix, int tokens) {
  const int panels = tokens > 8 ? BUNDLE : streams_for(tokens);
  return matrix->mapped ? most(2, panels / 2) : panels;
}

// The panels of a product's own matrix in a bundle. A gate's panels take as many places again.
INLINE int own_panels(const Op* op, int tokens) {
  return most(1, bundle_size(&op->matrix, tokens) / (op->gate.panels ? 2 : 1));
}

static void multiply_by_type(Bundle* bundle) {
  const Matrix* matrix = bundle->matrix;
  const int in_tile = is_wide(matrix, bundle->tokens) ? WIDE_PANELS : bundle->tokens > 1 ? TILE_PANELS : 1;
  for (int p = bundle->count; p & (in_tile - 1); ++p) {  // a tile's spare places repeat a panel, and are not used
    bundle->panels[p] = bundle->panels[0];
    memset(bundle->sums[p], 0, bundle->tokens * sizeof(Floats));
  }
  if (is_wide(matrix, bundle->tokens)) return multiply_floats(bundle);
  if (matrix->expanded && LAYOUTS[matrix->type].bits) return multiply_expanded(bundle);
  if (EXTENSIONS & BF16_DOT && takes_bf16(matrix)) return multiply_in_bf16(bundle);
#if defined(HAS_AMX)
  if (matrix->extensions & AMX_TILES && takes_rounded(matrix) && bundle->tokens > 8) return multiply_on_amx(bundle);
#endif
  MULTIPLIERS[matrix->type](bundle);
}

// Multiplies one token with a panel and then with its gate, for a core that reads a single stream fastest.
static void multiply_in_turn(Bundle* bundle) {
  bundle->count = 1;
  multiply_by_type(bundle);
  const Floats up = bundle->sums[0][0];
  bundle->panels[0] = bundle->panels[1], bundle->sums[0][0] = bundle->sums[1][0];
  multiply_by_type(bundle);
  bundle->sums[1][0] = bundle->sums[0][0], bundle->sums[0][0] = up;
  bundle->count = 2;
}

INLINE void add_panel(Bundle* bundle, const Matrix* matrix, int panel) {
  const Floats bias = matrix->bias ? load_some(matrix->bias + panel * LANES, matrix->rows - panel * LANES) : splat(0);
  for (int t = 0; t < bundle->tokens; ++t) bundle->sums[bundle->count][t] = bias;
  bundle->panels[bundle->count++] = panel_at(matrix, panel);
}

// A product's result for one panel and token, after its gate or its function.
INLINE Floats activated(const Op* op, Function function, const Bundle* bundle, int gated, int p, int t) {
  const Floats sum = bundle->sums[p][t];
  if (function == IDENTITY) return sum;
  const Floats applied = apply(function, bundle->sums[p + gated][t], sum, op->constant, op->limit);
  return gated && function != CLAMPED_SWIGLU ? sum * applied : applied;
}

INLINE void hand_over_with(const Op* op, Function function, const Bundle* bundle, int start, int stride,
                           int first_token) {
  const Matrix next = {.type = BF16, .columns = op->width, .extensions = BF16_DOT};
  const int count = bundle->count, tokens = bundle->tokens;
  for (int t = 0; t < tokens; ++t) {
    const Records records = records_of(&next, op->out, &(Place){first_token + t, first_token, tokens});
    for (int p = 0, column = start * LANES; p < count; ++p, column += stride * LANES)
      put_floats(records, column, next.columns, activated(op, function, bundle, false, p, t), true);
  }
}

// `finish_bundle` for a product that `prepares` the next one's input. The usual function has code of its own.
static NOINLINE void hand_over(const Op* op, const Bundle* bundle, int start, int stride, int first_token) {
  if (op->function == ERF_GELU) return hand_over_with(op, ERF_GELU, bundle, start, stride, first_token);
  hand_over_with(op, op->function, bundle, start, stride, first_token);
}

// Applies the gate, the function or the residual to a bundle's sums, and stores them. Its panels are `stride` apart,
// from `start` on.
INLINE void finish_bundle(const Op* op, const Bundle* bundle, int start, int stride, int first_token) {
  if (EXTENSIONS & BF16_DOT && op->prepares) return hand_over(op, bundle, start, stride, first_token);
  const int width = op->width, gated = op->gate.panels != NULL, count = bundle->count, tokens = bundle->tokens;
  const Function function = op->function;
  const float* residual = op->y;
  float* out = op->out;
  for (int t = 0; t < tokens; ++t) {
    for (int p = 0, column = start * LANES; p < count; p += 1 + gated, column += stride * LANES) {
      const size_t at = (size_t)(first_token + t) * width + column;
      const Floats sum = activated(op, function, bundle, gated, p, t);
      store_some(out + at, residual ? sum + load_some(residual + at, width - column) : sum, width - column);
    }
  }
}

// Calls `expand` for each panel of a bundle that has adapters, or only prefetches for that.
static NOINLINE void add_adapters(const Op* op, Bundle* bundle, int start, int stride, int first_token,
                                  bool only_prefetch) {
  const int gated = op->gate.panels != NULL;
  for (int p = 0; p < bundle->count; ++p) {
    const int distance = p & gated ? op->gate_lora : op->lora, panel = start + (p >> gated) * stride;
    if (distance && only_prefetch) prefetch_expansion(op - distance, panel, first_token);
    if (distance && !only_prefetch) expand(op - distance, panel, first_token, bundle->tokens, bundle->sums[p]);
  }
}

// Multiplies one band with the panels from `first` to `end`. With few tokens, a bundle takes every `stride`-th panel,
// so that each of its streams continues in memory where the previous bundle's stopped. With many, it takes neighbours,
// so that its results fill whole cache lines.
static void multiply_panels(const Op* op, int first, int end, int first_token, int tokens, bool adapted) {
  const Matrix* matrix = &op->matrix;
  const int size = own_panels(op, tokens), bundles = ceil_div(end - first, size);
  const bool streams = tokens <= 8;
  // An odd stride spreads the streams over the sets of the CPU's cache.
  const int stride = streams ? least(end - first, bundles > 4 ? bundles | 1 : bundles) : 1;
  Bundle bundle;
  bundle.band = (const uint32_t*)op->x + prepared_bytes(matrix, first_token) / 4;
  bundle.blocks = blocks_in_row(matrix), bundle.tokens = tokens, bundle.matrix = matrix;
  bundle.advance = streams ? 1 : size;
  for (int start = first; start < (streams ? first + stride : end); start += streams ? 1 : size) {
    bundle.count = 0;
    for (int panel = start; panel < least(end, start + size * stride); panel += stride) {
      add_panel(&bundle, matrix, panel);
      if (op->gate.panels) add_panel(&bundle, &op->gate, panel);
    }
    if (adapted) add_adapters(op, &bundle, start, stride, first_token, true);
    bundle.count > bundle_size(matrix, tokens) ? multiply_in_turn(&bundle) : multiply_by_type(&bundle);
    if (adapted) add_adapters(op, &bundle, start, stride, first_token, false);
    finish_bundle(op, &bundle, start, stride, first_token);
  }
}

static int panels_with_siblings(const Op* op) {
  int panels = 0;
  for (int i = 0; i <= op->siblings; ++i) panels += ceil_div(op[i].width, LANES);
  return panels;
}

// A work item is one panel times one band. Items are ordered by band, so that a band's input stays in the L2 cache
// while all the panels are multiplied with it.
static void multiply_items(const void* given, int first, int end) {
  const Job* job = given;
  for (int panels = panels_with_siblings(job->op); first < end;) {
    const Op* op = job->op;
    int panel = first % panels;
    for (; panel >= ceil_div(op->width, LANES); ++op) panel -= ceil_div(op->width, LANES);
    const int count = least(end - first, ceil_div(op->width, LANES) - panel), first_token = first / panels * BAND;
    multiply_panels(op, panel, panel + count, first_token, least(BAND, job->rows - first_token),
                    job->step->uses_adapters);
    first += count;
  }
}

// The same for a product with `heads`, each of which has whole panels.
static void multiply_head_items(const void* given, int first, int end) {
  const Job* job = given;
  Op op = *job->op;
  for (const int panels = op.width / LANES, in_head = panels / op.heads; first < end;) {
    const int panel = first % panels, first_token = first / panels * BAND;
    const int count = least(end - first, in_head - panel % in_head);
    op.x = job->op->x + prepared_bytes(&op.matrix, panel / in_head * job->rows) / 4;
    multiply_panels(&op, panel, panel + count, first_token, least(BAND, job->rows - first_token), false);
    first += count;
  }
}

static void multiply(Threads* threads, const Job* job) {
  const int items = panels_with_siblings(job->op) * ceil_div(job->rows, BAND);
  Work* work = job->op->heads ? multiply_head_items : multiply_items;
  threads_run(threads, work, job, items, own_panels(job->op, job->rows));
}
