// Prepares the input of a matrix product: applies a fused norm if there is one, rounds the values to 8 bits for
// quantised weights, and stores them in the order in which products.h reads them.
//
// A band is up to BAND tokens, and a record is a few neighbouring columns of one token. Within a band, the records of
// all its tokens for the same columns lie together. In a wide band, which floats.h reads, a run of a token's records
// takes the place of one.

enum { BAND = 32, RUN_RECORDS = 16 };  // a run of a band and a tile's weights fit the first-level cache together

// A float record is eight float32, or eight bfloat16 for the CPU's own products of those. A rounded record covers 32
// columns: eight words of 8-bit codes, their scale, and the sum of the values in each span (the columns whose weights
// share a scale). Unless the weight type has offsets, that sum is already multiplied by minus its zero point.
enum { SCALE_WORD = 8, SUM_WORDS = 9, MOST_RECORD_WORDS = 11, BF16_RECORD_WORDS = 4 };

INLINE int record_words(Layout layout) { return layout.bits ? SUM_WORDS + spans_in_group(layout) : 8; }

INLINE bool takes_rounded(const Matrix* matrix) { return LAYOUTS[matrix->type].bits && !matrix->expanded; }

INLINE bool takes_bf16(const Matrix* matrix) {
  return matrix->type == BF16 && matrix->extensions & BF16_DOT && !matrix->expanded;
}

INLINE int words_in_record(const Matrix* matrix) {
  return takes_rounded(matrix) ? record_words(LAYOUTS[matrix->type]) : takes_bf16(matrix) ? BF16_RECORD_WORDS : 8;
}

INLINE int records_in_row(const Matrix* matrix) {
  return takes_rounded(matrix) ? matrix->columns / 32 : ceil_div(matrix->columns, 8);
}

INLINE bool is_wide(const Matrix* matrix, int tokens) { return IS_TUNED && !LAYOUTS[matrix->type].bits && tokens > 8; }

static size_t prepared_bytes(const Matrix* matrix, int tokens) {
  const int run = is_wide(matrix, BAND) ? RUN_RECORDS : 1;
  return (size_t)tokens * 4 * ((records_in_row(matrix) + run - 1) & -run) * words_in_record(matrix);
}

// Rounds 32 values into one record. Where `dot` adds two products in 16 bits and the weights have 8 bits, the scale
// also keeps the sum of two neighbouring codes within a byte's range.
INLINE void round_group(float* record, const Floats values[32 / LANES], Layout layout) {
  enum { VECTORS = 32 / LANES };
  Floats largest = {0}, spoilt = {0}, sums[2] = {{0}};
  UNROLL for (int i = 0; i < VECTORS; ++i) {
    largest = larger(largest, magnitude(values[i]));
    if (SATURATES && layout.bits == 8) largest = larger(largest, magnitude(values[i] + exchanged(values[i], 1)));
    spoilt += values[i] * 0.0f;  // becomes NaN if a value is not finite, which rounding would hide
  }
  const float scale = largest_of(largest) * (1.0f / 127), inverse = scale > 1e-36f ? 1 / scale : 0;
  UNROLL for (int i = 0; i < VECTORS; ++i) {
    const Floats shifted = values[i] * inverse + ROUNDER;
    const Bytes codes = __builtin_convertvector(__builtin_convertvector((Ints)shifted, Halves), Bytes);
    memcpy((int8_t*)record + i * LANES, &codes, sizeof codes);
    sums[2 * i / VECTORS] += shifted - ROUNDER;
  }
  const float factor = layout.has_offsets ? scale : -layout.zero * scale;
  record[SCALE_WORD] = scale;
  record[SUM_WORDS] = factor * sum_of(spoilt + (layout.span == 32 ? sums[0] + sums[1] : sums[0]));
  if (layout.span < 32) record[SUM_WORDS + 1] = factor * sum_of(sums[1]);
}

// Puts a record's codes in the order of the weights' codes. types.h describes `stride`.
static void reorder_codes(uint8_t* codes, int stride) {
  static const uint8_t ORDERS[2][16] = {{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15},
                                        {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}};
  for (int start = 0; start < 32; start += 16) {
    const Words ordered = look_up(codes + start, load_quads(ORDERS[stride / 4], 0));
    memcpy(codes + start, &ordered, 16);
  }
}

// Rounds to the nearest bfloat16, and a tie to the even one.
INLINE Halves to_bf16(Floats values) {
  const Words bits = (Words)values, nearest = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((Words)choose(values == values, (Floats)nearest, splat(NAN)) >> 16, Halves);
}

// Where one row's records lie.
typedef struct {
  float* first;
  int words, run, band_rows;
} Records;

INLINE Records records_of(const Matrix* matrix, float* prepared, const Place* place) {
  const int words = words_in_record(matrix), run = is_wide(matrix, place->band_rows) ? RUN_RECORDS : 1;
  float* band = prepared + prepared_bytes(matrix, place->band_start) / 4;
  return (Records){band + (place->row - place->band_start) * run * words, words, run, place->band_rows};
}

INLINE float* record_at(Records records, int index) {
  return records.first + ((index & -records.run) * records.band_rows + (index & (records.run - 1))) * records.words;
}

// Stores a vector as float records, from column `at` on. `columns` is a multiple of eight, and a run has room for more.
INLINE void put_floats(Records records, int at, int columns, Floats values, bool in_bf16) {
  enum { PIECE = LANES < 8 ? LANES : 8 };
  const Halves narrow = to_bf16(values);
  const char* items = in_bf16 ? (const char*)&narrow : (const char*)&values;
  const int size = in_bf16 ? 2 : 4;
  if (records.run > 1) return (void)memcpy((char*)record_at(records, at / 8) + at % 8 * size, items, LANES * size);
  UNROLL for (int i = 0; i < LANES; i += PIECE) {
    if (at + i < columns)
      memcpy((char*)record_at(records, (at + i) / 8) + at % 8 * size, items + i * size, PIECE * size);
  }
}

// The vector at column `at` of the row `x`, after the fused norm. An RMSNorm uses only the factor of `moments`.
INLINE Floats normed(const Op* op, Moments moments, const float* x, int at) {
  const int left = op->matrix.columns - at;
  const Floats values = load_some(x + at, left);
  if (op->z) return layer_normed(op, moments, values, at, left);
  return op->y ? values * moments.factor * load_some(op->y + at, left) : values;
}

// Prepares the row `x` at one place.
static void prepare_row(const Op* op, const float* x, const Place* place) {
  const int columns = op->matrix.columns, padded = ceil_div(columns, 8) * 8;
  const Moments moments = op->z ? moments_of(x, columns, op->constant)
                                : (Moments){.factor = op->y ? norm_factor(x, columns, op->constant) : 1};
  const Records records = records_of(&op->matrix, op->out, place);
  if (takes_rounded(&op->matrix)) {
    const Layout layout = LAYOUTS[op->matrix.type];
    for (int start = 0; start < columns; start += 32) {
      Floats values[32 / LANES];
      UNROLL for (int i = 0; i < 32 / LANES; ++i) values[i] = normed(op, moments, x, start + i * LANES);
      round_group(record_at(records, start / 32), values, layout);
      if (layout.stride > 1) reorder_codes((uint8_t*)record_at(records, start / 32), layout.stride);
    }
  } else if (takes_bf16(&op->matrix)) {
    for (int at = 0; at < padded; at += LANES) put_floats(records, at, padded, normed(op, moments, x, at), true);
  } else {
    for (int at = 0; at < padded; at += LANES) put_floats(records, at, padded, normed(op, moments, x, at), false);
  }
}

// With `heads`, each head's part of the rows is prepared as an input of its own, and those lie one after another.
static void prepare_rows(const void* given, int first, int end) {
  const Job* job = given;
  const Op* op = job->op;
  for (int head = 0; head < most(1, op->heads); ++head) {
    for (int token = first, before = head * job->rows; token < end; ++token) {
      const int band_start = token - token % BAND;
      const Place place = {before + token, before + band_start, least(BAND, job->rows - band_start)};
      prepare_row(op, op->x + (size_t)token * op->width + head * op->matrix.columns, &place);
    }
  }
}
