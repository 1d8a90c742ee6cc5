// The inner loops of matrix products. A few of a panel's weights are unpacked into registers, and multiplied with every
// token of a band before the next are unpacked. types.h describes panels, and prepare.h bands.
//
// A token's sum takes the same operations in the same order, whatever else is in the step and whichever thread runs it.

enum { BUNDLE = LANES == 16 ? 8 : 16, FLOAT_TILE_TOKENS = 4 };  // a bundle's sums leave room in the L1 cache

typedef Floats Sums[BAND];  // of one panel, for each token

// A bundle is several panels of one weight type that are multiplied with the same input side by side, because a core
// reads several streams from memory faster than one.
typedef struct {
  const Matrix* matrix;
  Panel panels[BUNDLE];
  const uint32_t* band;
  int count, blocks, tokens;
  int advance;  // how many panels further on each of the next bundle's lies
  Sums sums[BUNDLE];
} Bundle;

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
INLINE Floats add_scaled(Layout layout, Floats sum, Ints product, const Span* span, const uint32_t* x, int part) {
  const Floats x_scale = (Floats)input(x, SCALE_WORD), x_sum = (Floats)input(x, SUM_WORDS + part);
  if (layout.has_offsets)
    return multiply_add(to_floats(product) * x_scale, span->scale, multiply_add(span->offset, x_sum, sum));
  return multiply_add(multiply_add(to_floats(product), x_scale, x_sum), span->scale, sum);
}

// Multiplies one panel's quantised span with the tokens from `first` to `end`, one after another.
INLINE void add_tokens(Layout layout, const Span* span, int part, const uint32_t* band, int first, int end,
                       Floats* restrict sums) {
  const int count = layout.span / 4, words = record_words(layout) * COPIES;
  const uint32_t* x = band + first * words;
  // A product is scaled after the next token's has begun, so that the CPU need not wait for it.
  Ints product = dot(span->codes, count, x + part * count * COPIES, layout.bits);
#pragma GCC unroll 2
  for (int t = first + 1; t < end; ++t, x += words) {
    const Ints next = dot(span->codes, count, x + words + part * count * COPIES, layout.bits);
    sums[t - 1] = add_scaled(layout, sums[t - 1], product, span, x, part);
    product = next;
  }
  sums[end - 1] = add_scaled(layout, sums[end - 1], product, span, x, part);
}

// Multiplies the quantised spans of TILE_PANELS panels with TILE_TOKENS tokens, from number `first` on.
INLINE void add_tile(Layout layout, const Span* spans, int part, const uint32_t* band, int first, Sums* restrict sums) {
  const int count = layout.span / 4, words = record_words(layout) * COPIES;
  const uint32_t* x = band + first * words;
  const Words* codes[TILE_PANELS];
  UNROLL for (int p = 0; p < TILE_PANELS; ++p) codes[p] = spans[p].codes;
  Ints products[TILE_TOKENS][TILE_PANELS];
  dot_tile(codes, count, x + part * count * COPIES, words, layout.bits, products);
  UNROLL for (int t = 0; t < TILE_TOKENS; ++t) {
    UNROLL for (int p = 0; p < TILE_PANELS; ++p) {
      sums[p][first + t] = add_scaled(layout, sums[p][first + t], products[t][p], &spans[p], x + t * words, part);
    }
  }
}

INLINE Floats add_floats(Floats sums, Words weights, Words x, bool in_bf16) {
  return in_bf16 ? add_bf16_pairs(sums, weights, x) : multiply_add((Floats)weights, (Floats)x, sums);
}

// Multiplies the float spans of some panels with some tokens, from number `first` on. With `in_bf16`, both are pairs.
INLINE void add_float_tile(const Span* spans, int panels, const uint32_t* band, int first, int tokens, bool in_bf16,
                           Sums* restrict sums) {
  const int words = in_bf16 ? BF16_RECORD_WORDS : 8;
  Floats tile[FLOAT_TILE_TOKENS][TILE_PANELS];
  UNROLL for (int i = 0; i < words; ++i) {
    UNROLL for (int t = 0; t < tokens; ++t) {
      const Words x = input(band + first * words * COPIES, t * words + i);
      UNROLL for (int p = 0; p < panels; ++p) {
        const Floats sum = i ? tile[t][p] : sums[p][first + t];
        const Words weights = spans[p].codes[i];
        tile[t][p] = add_floats(sum, weights, x, in_bf16);
        KEEP_ORDER(tile[t][p]);
      }
    }
  }
  UNROLL for (int t = 0; t < tokens; ++t) { UNROLL for (int p = 0; p < panels; ++p) sums[p][first + t] = tile[t][p]; }
}

// Multiplies one span of each of some panels with a band.
INLINE void add_spans(Layout layout, const Span* spans, int panels, int part, const uint32_t* band, int tokens,
                      bool in_bf16, Sums* restrict sums) {
  int t = 0;
  if (!layout.bits) {
    for (; t + FLOAT_TILE_TOKENS <= tokens; t += FLOAT_TILE_TOKENS)
      add_float_tile(spans, panels, band, t, FLOAT_TILE_TOKENS, in_bf16, sums);
    for (; t < tokens; ++t) add_float_tile(spans, panels, band, t, 1, in_bf16, sums);
    return;
  }
  for (; TILE_TOKENS > 1 && t + TILE_TOKENS <= tokens; t += TILE_TOKENS) add_tile(layout, spans, part, band, t, sums);
  if (t == tokens) return;
  UNROLL for (int p = 0; p < panels; ++p) add_tokens(layout, &spans[p], part, band, t, tokens, sums[p]);
}

// How many bytes ahead a bundle's panels are fetched into the first-level cache, and into the second, if at all.
typedef struct {
  int near, far;
} Lead;

// A mapped panel is read in all its rows at once, so it is the one that takes its place that is fetched meanwhile.
INLINE Lead lead_of(Layout layout, const Bundle* bundle) {
  if (bundle->matrix->mapped) return (Lead){bundle->advance * bundle->blocks * layout.bytes * LANES, 0};
  return (Lead){most(near_prefetch(bundle->tokens), layout.bytes * LANES), far_prefetch(bundle->tokens)};
}

// Prefetches one group's share of what follows the block at byte `at` of the panel's rows.
INLINE void prefetch_group(Layout layout, Panel panel, int at, Lead lead, int g) {
  const int group_bytes = layout.bytes * LANES / groups_in_block(layout);
  const uint8_t* group = panel.start + at * LANES + g * group_bytes;
  UNROLL for (int line = 0; line < group_bytes; line += 64) __builtin_prefetch(group + lead.near + line);
  if (!lead.far) return;
  UNROLL for (int line = 0; line < group_bytes; line += 64) __builtin_prefetch(group + lead.far + line, 0, 2);
}

// Points `blocks` at each panel's block that starts at byte `at` of its rows.
INLINE void find_blocks(Type type, const Bundle* bundle, int count, int at, PackedBlock* space,
                        const uint8_t** blocks) {
  for (int p = 0; p < count; ++p) blocks[p] = block_at(type, bundle->panels[p], at, space[p]);
}

// Multiplies group `g` of the blocks of some panels with a band.
INLINE void add_group(Type type, const uint8_t* const* blocks, int panels, const uint16_t* grid, int g,
                      const uint32_t* band, int tokens, bool in_bf16, Sums* restrict sums) {
  UNROLL for (int part = 0; part < spans_in_group(LAYOUTS[type]); ++part) {
    Span spans[TILE_PANELS];
    UNROLL for (int p = 0; p < panels; ++p) {
      if (!in_bf16) unpack(type, blocks[p], grid, g, part, &spans[p]);
      UNROLL for (int i = 0; i < in_bf16 * BF16_RECORD_WORDS; ++i) spans[p].codes[i] = word(blocks[p], 4 * i);
    }
    add_spans(LAYOUTS[type], spans, panels, part, band, tokens, in_bf16, sums);
  }
}

// Whether each group of a block may have code of its own. That spares a few shifts, and takes long to compile.
INLINE bool unrolls_groups(Type type) { return IS_TUNED && ((Q2_K <= type && type <= Q6_K) || type == IQ4_XS); }

INLINE void add_bundle(Type type, Bundle* restrict bundle, int tokens, int panels, bool in_bf16) {
  const Layout layout = LAYOUTS[type];
  const int words = in_bf16 ? BF16_RECORD_WORDS : record_words(layout);
  const Lead lead = lead_of(layout, bundle);
  const int count = ceil_div(bundle->count, panels) * panels;
  const bool unrolled = unrolls_groups(type) && (__builtin_constant_p(tokens) || SATURATES);
  const uint16_t* grid = bundle->matrix->grid;
  const uint32_t* records = bundle->band;
  Words space[COPIES == 1 ? 1 : BAND * MOST_RECORD_WORDS];
  alignas(64) PackedBlock packed[BUNDLE];
  const uint8_t* blocks[BUNDLE];
  for (int at = 0, end = bundle->blocks * layout.bytes; at < end; at += layout.bytes) {
    find_blocks(type, bundle, count, at, packed, blocks);
#define ADD_GROUP(g)                                                                                      \
  do {                                                                                                    \
    const uint32_t* band = spread(records, words, tokens, space);                                         \
    for (int p = 0; p < count; p += panels) {                                                             \
      UNROLL for (int i = 0; i < panels; ++i) prefetch_group(layout, bundle->panels[p + i], at, lead, g); \
      add_group(type, blocks + p, panels, grid, g, band, tokens, in_bf16, bundle->sums + p);              \
    }                                                                                                     \
    records += words * tokens;                                                                            \
  } while (0)
    if (unrolled) {
      UNROLL for (int g = 0; g < groups_in_block(layout); ++g) ADD_GROUP(g);
    } else {
      UNROLL_BY(1) for (int g = 0; g < groups_in_block(layout); ++g) ADD_GROUP(g);
    }
#undef ADD_GROUP
  }
}

// One token times mapped panels whose blocks have several groups. Such a bundle has too few panels to repay a turn for
// each group, so a block is multiplied whole as soon as it is packed.
INLINE void add_mapped_blocks(Type type, Bundle* restrict bundle) {
  const Layout layout = LAYOUTS[type];
  const int groups = layout.weights / 32, words = record_words(layout), row_bytes = bundle->blocks * layout.bytes;
  const uint32_t* records = bundle->band;
  Words space[MOST_RECORD_WORDS];
  alignas(64) PackedBlock packed;
  for (int at = 0; at < row_bytes; at += layout.bytes, records += words * groups) {
    for (int p = 0; p < bundle->count; ++p) {
      const uint8_t* block = block_at(type, bundle->panels[p], at, packed);
      UNROLL for (int g = 0; g < groups; ++g) {
        __asm__ volatile("" ::: "memory");  // or GCC moves work from group to group, and runs out of registers
        prefetch_group(layout, bundle->panels[p], at, (Lead){row_bytes * LANES, 0}, g);
        const uint32_t* band = spread(records + g * words, words, 1, space);
        add_group(type, &block, 1, NULL, g, band, 1, false, bundle->sums + p);
      }
    }
  }
}

// The same for blocks of one group. Their packing is inlined, so that they never leave the registers.
INLINE void add_mapped_groups(Type type, Bundle* restrict bundle) {
  const Layout layout = LAYOUTS[type];
  const int words = record_words(layout), row_bytes = bundle->blocks * layout.bytes;
  for (int p = 0; p < bundle->count; ++p) {
    const Panel panel = bundle->panels[p];
    const uint32_t* records = bundle->band;
    Sums sums;
    sums[0] = bundle->sums[p][0];
    for (int at = 0; at < row_bytes; at += layout.bytes, records += words) {
      Words space[MOST_RECORD_WORDS];
      alignas(64) PackedBlock packed;
      const uint8_t* block = packed;
      prefetch_group(layout, panel, at, (Lead){row_bytes * LANES, 0}, 0);
      pack_block(type, packed, panel.start + at, panel.row_stride);
      add_group(type, &block, 1, NULL, 0, spread(records, words, 1, space), 1, false, &sums);
    }
    bundle->sums[p][0] = sums[0];
  }
}

// While the weights are being packed, a product's panels may still be mapped when its gate's no longer are.
INLINE bool is_all_mapped(const Bundle* bundle) {
  for (int p = 0; p < bundle->count; ++p) {
    if (!bundle->panels[p].row_stride) return false;
  }
  return true;
}

// A single token gets code of its own, without the loop over tokens.
INLINE void multiply_bundle(Type type, Bundle* bundle, bool in_bf16) {
  if (bundle->tokens > 1) return add_bundle(type, bundle, bundle->tokens, TILE_PANELS, in_bf16);
  if (bundle->matrix->mapped && unrolls_groups(type)) return add_mapped_blocks(type, bundle);
  if (IS_TUNED && LAYOUTS[type].weights == 32 && is_all_mapped(bundle)) return add_mapped_groups(type, bundle);
  add_bundle(type, bundle, 1, 1, in_bf16);
}

#define AS_MULTIPLIER(name, ...) \
  static void multiply_##name(Bundle* bundle) { multiply_bundle(name, bundle, false); }
#define AS_ENTRY(name, ...) multiply_##name,

EACH_TYPE(AS_MULTIPLIER)
static void (*const MULTIPLIERS[])(Bundle*) = {EACH_TYPE(AS_ENTRY)};

static NOINLINE void multiply_in_bf16(Bundle* bundle) { multiply_bundle(BF16, bundle, true); }

// The product for `activations=f32`, which dequantises the weights to float32 as it reads them.
static void multiply_expanded(Bundle* bundle) {
  const Layout layout = LAYOUTS[bundle->matrix->type];
  const int tokens = bundle->tokens, groups = groups_in_block(layout);
  Words space[COPIES == 1 ? 1 : BAND * 32];
  alignas(64) PackedBlock packed[BUNDLE];
  const uint8_t* blocks[BUNDLE];
  for (int g = 0; g < bundle->blocks * groups; ++g) {
    if (g % groups == 0)
      find_blocks(bundle->matrix->type, bundle, bundle->count, g / groups * layout.bytes, packed, blocks);
    const uint32_t* band = spread(bundle->band + g * 32 * tokens, 8, 4 * tokens, space);
    for (int p = 0; p < bundle->count; ++p) {
      Floats weights[32];
      dequantise(bundle->matrix, blocks[p], g % groups, weights);
      for (int run = 0; run < 4; ++run) {
        Span span;
        memcpy(span.codes, weights + 8 * run, sizeof span.codes);
        add_spans(LAYOUTS[F32], &span, 1, 0, band + run * 8 * tokens * COPIES, tokens, false, bundle->sums + p);
      }
    }
  }
}
