// Matrix products. A few of a panel's weights are unpacked into registers, and multiplied with every token of a band
// before the next are unpacked. types.h describes panels, and prepare.h bands.
//
// A token's sum takes the same operations in the same order, whatever else is in the step and whichever thread runs it.

enum { BUNDLE = LANES == 16 ? 8 : 16, PREFETCH_BYTES = 384 };  // a bundle's sums leave room in the L1 cache

// A bundle is several panels of one weight type that are multiplied with the same input side by side, because a core
// reads several streams from memory faster than one.
typedef struct {
  const uint8_t* panels[BUNDLE];
  const uint32_t* band;
  int count, blocks, tokens;
  bool mapped;
  Floats sums[BUNDLE][BAND];
} Bundle;

// The panels in a bundle. With more tokens, memory bandwidth matters less and sharing the input matters more.
// Each row of a mapped panel is a stream of its own, so fewer of those fit the L1 cache.
INLINE int bundle_size(const Matrix* matrix, int tokens) {
  return (tokens == 1 ? 4 : tokens <= 8 ? 8 : BUNDLE) / (matrix->mapped && tokens <= 8 ? 2 : 1);
}

// Returns the input words in the form that `input` reads. Where a broadcast costs an instruction of its own, each word
// is broadcast into `space` once for the whole bundle.
INLINE const uint32_t* spread(const uint32_t* words, int count, int tokens, Words* space) {
  if (COPIES == 1) return words;
  for (int t = 0; t < tokens; ++t) {
    UNROLL for (int i = 0; i < count; ++i) space[t * count + i] = broadcast_word(words + t * count + i);
  }
  return (const uint32_t*)space;
}

// Adds one token's integer product with a span of weights to its sum, with the scales of both. `x` is its record.
INLINE Floats add_scaled(Layout layout, Floats sum, Ints product, Floats scale, Floats offset, const uint32_t* x,
                         int part) {
  const Floats x_scale = (Floats)input(x, SCALE_WORD), x_sum = (Floats)input(x, SUM_WORDS + part);
  if (layout.has_offsets) return multiply_add(to_floats(product) * x_scale, scale, multiply_add(offset, x_sum, sum));
  return multiply_add(multiply_add(to_floats(product), x_scale, x_sum), scale, sum);
}

// Adds to each token's sum its product with the 32 quantised weights of a block's group `g`.
INLINE void add_group(Type type, const uint8_t* block, int g, const uint32_t* band, int tokens, Floats* restrict sums) {
  const Layout layout = LAYOUTS[type];
  const int count = layout.span / 4, parts = 8 / count, words = record_words(layout) * COPIES;
  UNROLL for (int part = 0; part < parts; ++part) {
    Words codes[8];
    UNROLL for (int i = 0; i < count; ++i) codes[i] = codes_of(type, block, g, part * count + i);
    const Floats scale = scale_of(type, block, g * parts + part), offset = offset_of(type, block, g * parts + part);
    // A product is scaled after the next token's has begun, so that the CPU need not wait for it.
    const uint32_t* x = band;
    Ints product = dot(codes, count, x + part * count * COPIES, layout.bits);
#pragma GCC unroll 2
    for (int t = 1; t < tokens; ++t, x += words) {
      const Ints next = dot(codes, count, x + words + part * count * COPIES, layout.bits);
      sums[t - 1] = add_scaled(layout, sums[t - 1], product, scale, offset, x, part);
      product = next;
    }
    sums[tokens - 1] = add_scaled(layout, sums[tokens - 1], product, scale, offset, x, part);
  }
}

INLINE void add_floats(const Floats weights[8], const uint32_t* band, int tokens, Floats* restrict sums) {
  for (int t = 0; t < tokens; ++t) {
    Floats sum = sums[t];
    UNROLL for (int i = 0; i < 8; ++i) sum = multiply_add(weights[i], (Floats)input(band, 8 * t + i), sum);
    sums[t] = sum;
  }
}

// Prefetches one group's share of the block at `ahead`.
INLINE void prefetch_group(Layout layout, const uint8_t* ahead, int g) {
  const int group_bytes = layout.bytes * LANES / most(1, layout.weights / 32);
  UNROLL for (int line = 0; line < group_bytes; line += 64) __builtin_prefetch(ahead + g * group_bytes + line);
}

INLINE void add_bundle(Type type, Bundle* restrict bundle, int tokens) {
  const Layout layout = LAYOUTS[type];
  const int groups = most(1, layout.weights / 32);
  const int words = record_words(layout), count = bundle->count;
  const bool mapped = bundle->mapped;
  const uint32_t* records = bundle->band;
  Words space[COPIES == 1 ? 1 : BAND * MOST_RECORD_WORDS];
  alignas(64) uint8_t packed[BUNDLE][LARGEST_BLOCK * LANES];
  const int row_bytes = bundle->blocks * layout.bytes;
  // A mapped panel is read in all its rows at once, so it is the next panel that is fetched meanwhile, in order.
  const int distance = mapped ? row_bytes * LANES : most(PREFETCH_BYTES, layout.bytes * LANES);
  for (int at = 0; at < row_bytes * LANES; at += layout.bytes * LANES) {
    for (int p = 0; mapped && p < count; ++p) PACKERS[type](packed[p], bundle->panels[p] + at / LANES, row_bytes);
    UNROLL for (int g = 0; g < groups; ++g, records += words * tokens) {
      const uint32_t* band = spread(records, words, tokens, space);
      for (int p = 0; p < count; ++p) {
        const uint8_t *block = mapped ? packed[p] : bundle->panels[p] + at, *ahead = bundle->panels[p] + at + distance;
        prefetch_group(layout, ahead, g);
        if (layout.bits) {
          add_group(type, block, g, band, tokens, bundle->sums[p]);
        } else {
          Floats weights[8];
          floats_of(type, block, 0, weights);
          add_floats(weights, band, tokens, bundle->sums[p]);
        }
      }
    }
  }
}

// One token times mapped panels whose blocks have several groups. Such a bundle has too few panels to repay a turn for
// each group, so a block is multiplied whole as soon as it is packed.
INLINE void add_mapped_blocks(Type type, Bundle* restrict bundle) {
  const Layout layout = LAYOUTS[type];
  const int groups = layout.weights / 32, words = record_words(layout), row_bytes = bundle->blocks * layout.bytes;
  const uint32_t* records = bundle->band;
  Words space[MOST_RECORD_WORDS];
  alignas(64) uint8_t block[LARGEST_BLOCK * LANES];
  for (int at = 0; at < row_bytes; at += layout.bytes, records += words * groups) {
    for (int p = 0; p < bundle->count; ++p) {
      PACKERS[type](block, bundle->panels[p] + at, row_bytes);
      const uint8_t* ahead = bundle->panels[p] + (at + row_bytes) * LANES;
      UNROLL for (int g = 0; g < groups; ++g) {
        __asm__ volatile("" ::: "memory");  // or GCC moves work from group to group, and runs out of registers
        prefetch_group(layout, ahead, g);
        add_group(type, block, g, spread(records + g * words, words, 1, space), 1, bundle->sums[p]);
      }
    }
  }
}

// A single token gets code of its own, without the loop over tokens.
INLINE void multiply_bundle(Type type, Bundle* bundle) {
  if (bundle->tokens > 1) return add_bundle(type, bundle, bundle->tokens);
  if (bundle->mapped && LAYOUTS[type].weights > 32) return add_mapped_blocks(type, bundle);
  add_bundle(type, bundle, 1);
}

#define AS_MULTIPLIER(name, ...) \
  static void multiply_##name(Bundle* bundle) { multiply_bundle(name, bundle); }
#define AS_ENTRY(name, ...) multiply_##name,

EACH_TYPE(AS_MULTIPLIER)
static void (*const MULTIPLIERS[])(Bundle*) = {EACH_TYPE(AS_ENTRY)};

// The product for `activations=f32`, which dequantises the weights to float32 as it reads them.
static void multiply_expanded(Type type, Bundle* bundle) {
  Words space[BAND * 8];
  alignas(64) uint8_t packed[BUNDLE][LARGEST_BLOCK * LANES];
  const int bytes = LAYOUTS[type].bytes;
  for (int run = 0, runs = LAYOUTS[type].weights / 8; run < bundle->blocks * runs; ++run) {
    const uint32_t* band = spread(bundle->band + run * 8 * bundle->tokens, 8, bundle->tokens, space);
    for (int p = 0; p < bundle->count; ++p) {
      const uint8_t* rows = bundle->panels[p];
      const int at = run / runs * bytes;
      if (bundle->mapped && run % runs == 0) PACKERS[type](packed[p], rows + at, bundle->blocks * bytes);
      Floats weights[8];
      any_floats_of(type, bundle->mapped ? packed[p] : rows + at * LANES, run % runs, weights);
      add_floats(weights, band, bundle->tokens, bundle->sums[p]);
    }
  }
}

INLINE void add_panel(Bundle* bundle, const Matrix* matrix, int panel) {
  const size_t panel_bytes = (size_t)bundle->blocks * LAYOUTS[matrix->type].bytes * LANES;
  const Floats bias = matrix->bias ? load_some(matrix->bias + panel * LANES, matrix->rows - panel * LANES) : splat(0);
  for (int t = 0; t < bundle->tokens; ++t) bundle->sums[bundle->count][t] = bias;
  bundle->panels[bundle->count++] = matrix->panels + panel * panel_bytes;
}

// Applies the gate or the residual to a bundle's sums, and stores them. Its panels are `stride` apart, from `start` on.
INLINE void finish_bundle(const Op* op, const Bundle* bundle, int start, int stride, int first_token) {
  const int width = op->width, gated = op->gate.panels != NULL, count = bundle->count, tokens = bundle->tokens;
  const Function function = op->function;
  const float* residual = op->y;
  float* out = op->out;
  for (int t = 0; t < tokens; ++t) {
    for (int p = 0, column = start * LANES; p < count; p += 1 + gated, column += stride * LANES) {
      const size_t at = (size_t)(first_token + t) * width + column;
      Floats sum = bundle->sums[p][t];
      if (gated) sum *= apply(function, bundle->sums[p + 1][t], sum, 0);
      store_some(out + at, residual ? sum + load_some(residual + at, width - column) : sum, width - column);
    }
  }
}

// Multiplies one band with the panels from `first` to `end`. With few tokens, a bundle takes every `stride`-th panel,
// so that each of its streams continues in memory where the previous bundle's stopped. With many, it takes neighbours,
// so that its results fill whole cache lines.
static void multiply_panels(const Op* op, int first, int end, int first_token, int tokens) {
  const Matrix* matrix = &op->matrix;
  const int size = bundle_size(matrix, tokens) / (op->gate.panels ? 2 : 1), bundles = ceil_div(end - first, size);
  const bool streams = tokens <= 8;
  // An odd stride spreads the streams over the sets of the CPU's cache.
  const int stride = streams ? least(end - first, bundles > 4 ? bundles | 1 : bundles) : 1;
  Bundle bundle;
  bundle.band = (const uint32_t*)op->x + prepared_bytes(matrix, first_token) / 4;
  bundle.blocks = blocks_in_row(matrix), bundle.tokens = tokens, bundle.mapped = matrix->mapped;
  for (int start = first; start < (streams ? first + stride : end); start += streams ? 1 : size) {
    bundle.count = 0;
    for (int panel = start; panel < least(end, start + size * stride); panel += stride) {
      add_panel(&bundle, matrix, panel);
      if (op->gate.panels) add_panel(&bundle, &op->gate, panel);
    }
    const bool expands = matrix->expanded && LAYOUTS[matrix->type].bits;
    expands ? multiply_expanded(matrix->type, &bundle) : MULTIPLIERS[matrix->type](&bundle);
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
    multiply_panels(op, panel, panel + count, first_token, least(BAND, job->rows - first_token));
    first += count;
  }
}

static void multiply(Threads* threads, const Job* job) {
  const int items = panels_with_siblings(job->op) * ceil_div(job->rows, BAND);
  threads_run(threads, multiply_items, job, items,
              bundle_size(&job->op->matrix, job->rows) / (job->op->gate.panels ? 2 : 1));
}
