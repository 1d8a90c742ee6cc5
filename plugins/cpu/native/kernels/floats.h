// Products of float weights with a wide band. Such weights need no scales, so a tile's sums can stay in registers for
// a long run of columns. Each sum takes the operations that it would in bundles.h, in the same order.

enum { WIDE_PANELS = REGISTERS == 32 ? 4 : 2, WIDE_TOKENS = 6 };

// Some blocks of WIDE_PANELS panels, and the records of a band for the same columns.
typedef struct {
  const uint8_t* weights[WIDE_PANELS];
  const uint8_t* upcoming[WIDE_PANELS];  // prefetched meanwhile
  const uint32_t* records;
  int blocks, tokens;
} FloatRun;

INLINE void add_wide_tile(Type type, bool in_bf16, const FloatRun* run, int first, int tokens, Sums* restrict sums) {
  const int words = in_bf16 ? BF16_RECORD_WORDS : 8, block_bytes = LAYOUTS[type].bytes * LANES;
  Floats tile[WIDE_TOKENS][WIDE_PANELS];
  UNROLL for (int t = 0; t < tokens; ++t) {
    UNROLL for (int p = 0; p < WIDE_PANELS; ++p) tile[t][p] = sums[p][first + t];
  }
  const uint32_t* x = run->records + first * RUN_RECORDS * words;
  const int share = first / WIDE_TOKENS * 64 % block_bytes;  // each tile fetches one line of every block
  for (int at = 0, end = run->blocks * block_bytes; at < end; at += block_bytes, x += words) {
    UNROLL for (int p = 0; p < WIDE_PANELS; ++p) __builtin_prefetch(run->upcoming[p] + at + share);
    UNROLL for (int i = 0; i < words; ++i) {
      Words weights[WIDE_PANELS];
      UNROLL for (int p = 0; p < WIDE_PANELS; ++p) {
        weights[p] = in_bf16 ? word(run->weights[p] + at, 4 * i) : floats_of(type, run->weights[p] + at, i);
        KEEP_ORDER(weights[p]);
      }
      UNROLL for (int t = 0; t < tokens; ++t) {
        const Words given = broadcast_word(x + t * RUN_RECORDS * words + i);
        UNROLL for (int p = 0; p < WIDE_PANELS; ++p) {
          tile[t][p] = add_floats(tile[t][p], weights[p], given, in_bf16);
          KEEP_ORDER(tile[t][p]);
        }
      }
    }
  }
  UNROLL for (int t = 0; t < tokens; ++t) {
    UNROLL for (int p = 0; p < WIDE_PANELS; ++p) sums[p][first + t] = tile[t][p];
  }
}

INLINE void add_float_run(Type type, bool in_bf16, const FloatRun* run, Sums* restrict sums) {
  int t = 0;
  // A narrow tile would wait for its own sums, so eight tokens are left for two tiles of four.
  for (; t + WIDE_TOKENS <= run->tokens && run->tokens - t != 8; t += WIDE_TOKENS)
    add_wide_tile(type, in_bf16, run, t, WIDE_TOKENS, sums);
  for (; t + 4 <= run->tokens; t += 4) add_wide_tile(type, in_bf16, run, t, 4, sums);
  for (; t < run->tokens; ++t) add_wide_tile(type, in_bf16, run, t, 1, sums);
}

// The bundle is padded to whole tiles.
static NOINLINE void multiply_floats(Bundle* bundle) {
  const Type type = bundle->matrix->type;
  const int bytes = LAYOUTS[type].bytes, words = words_in_record(bundle->matrix);
  alignas(64) uint8_t space[WIDE_PANELS][RUN_RECORDS * 8 * sizeof(Floats)];
  for (int block = 0; block < bundle->blocks; block += RUN_RECORDS) {
    FloatRun run = {.records = bundle->band + block * bundle->tokens * words,
                    .blocks = least(RUN_RECORDS, bundle->blocks - block),
                    .tokens = bundle->tokens};
    // After the rows' last run, it is the next bundle's turn.
    const int next_block =
        block + RUN_RECORDS < bundle->blocks ? block + RUN_RECORDS : bundle->advance * bundle->blocks;
    for (int first = 0; first < bundle->count; first += WIDE_PANELS) {
      const bool is_last = first + WIDE_PANELS >= bundle->count;
      for (int p = 0; p < WIDE_PANELS; ++p) {
        const Panel panel = bundle->panels[first + p], next = bundle->panels[is_last ? p : first + WIDE_PANELS + p];
        run.weights[p] = block_at(type, panel, block * bytes, space[p]);
        for (int i = 1; panel.row_stride && i < run.blocks; ++i)
          block_at(type, panel, (block + i) * bytes, space[p] + i * bytes * LANES);
        run.upcoming[p] = next.start + (is_last ? next_block : block) * bytes * LANES;
      }
      if (EXTENSIONS & BF16_DOT && takes_bf16(bundle->matrix)) {
        add_float_run(BF16, true, &run, bundle->sums + first);
      } else if (type == BF16) {
        add_float_run(BF16, false, &run, bundle->sums + first);
      } else if (type == F16) {
        add_float_run(F16, false, &run, bundle->sums + first);
      } else {
        add_float_run(F32, false, &run, bundle->sums + first);
      }
    }
  }
}
