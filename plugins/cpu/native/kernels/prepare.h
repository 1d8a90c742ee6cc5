// Prepares the input of a matrix product: applies a fused RMSNorm if there is one, rounds the values to 8 bits for
// quantised weights, and stores them in the order in which products.h reads them.
//
// A band is up to BAND tokens, and a record is a few neighbouring columns of one token. Within a band, the records of
// all its tokens for the same columns lie together.

enum { BAND = 32 };

// A float record is eight floats. A rounded record covers 32 columns: eight words of 8-bit codes, their scale, and the
// sum of the values in each span (the columns whose weights share a scale). Unless the weight type has offsets, that
// sum is already multiplied by minus its zero point.
enum { SCALE_WORD = 8, SUM_WORDS = 9, MOST_RECORD_WORDS = 11 };

INLINE int record_words(Layout layout) { return layout.bits ? SUM_WORDS + 32 / layout.span : 8; }

INLINE bool takes_rounded(const Matrix* matrix) { return LAYOUTS[matrix->type].bits && !matrix->expanded; }

INLINE int words_in_record(const Matrix* matrix) {
  return takes_rounded(matrix) ? record_words(LAYOUTS[matrix->type]) : 8;
}

INLINE int records_in_row(const Matrix* matrix) {
  return takes_rounded(matrix) ? matrix->columns / 32 : ceil_div(matrix->columns, 8);
}

static size_t prepared_bytes(const Matrix* matrix, int tokens) {
  return (size_t)tokens * 4 * records_in_row(matrix) * words_in_record(matrix);
}

// Rounds 32 values into one record. Where `dot` adds two products in 16 bits and the weights have 8 bits, the scale
// also keeps the sum of two neighbouring codes within a byte's range.
INLINE void round_group(float* record, const Floats values[32 / LANES], Layout layout) {
  typedef int8_t Bytes __attribute__((vector_size(LANES)));
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));  // GCC narrows well only to half the width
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
    const Bytes codes = __builtin_convertvector(__builtin_convertvector((Ints)shifted, Shorts), Bytes);
    memcpy((int8_t*)record + i * LANES, &codes, sizeof codes);
    sums[2 * i / VECTORS] += shifted - ROUNDER;
  }
  const float factor = layout.has_offsets ? scale : -layout.zero * scale;
  record[SCALE_WORD] = scale;
  record[SUM_WORDS] = factor * sum_of(spoilt + (layout.span == 32 ? sums[0] + sums[1] : sums[0]));
  if (layout.span < 32) record[SUM_WORDS + 1] = factor * sum_of(sums[1]);
}

// The first record of the row at `place`. Its next is as many records further on as its band has rows.
INLINE float* first_record(const Op* op, const Place* place) {
  float* band = op->out + prepared_bytes(&op->matrix, place->band_start) / 4;
  return band + (place->row - place->band_start) * words_in_record(&op->matrix);
}

// Prepares the row `x` at one place.
static void prepare_row(const Op* op, const float* x, const Place* place) {
  const Layout layout = LAYOUTS[op->matrix.type];
  const int columns = op->matrix.columns, stride = place->band_rows * words_in_record(&op->matrix);
  const float factor = op->y ? norm_factor(x, columns, op->constant) : 1;
  float* const records = first_record(op, place);
  for (int start = 0; start < columns; start += 32) {
    Floats values[32 / LANES];
    UNROLL for (int i = 0, at = start; i < 32 / LANES; ++i, at += LANES) {
      values[i] = load_some(x + at, columns - at);
      if (op->y) values[i] = values[i] * factor * load_some(op->y + at, columns - at);
    }
    if (takes_rounded(&op->matrix)) {
      round_group(records + start / 32 * stride, values, layout);
      continue;
    }
    for (int run = start / 8; run < least(start / 8 + 4, ceil_div(columns, 8)); ++run) {
      memcpy(records + run * stride, (float*)values + run % 4 * 8, 8 * sizeof(float));
    }
  }
}

static void prepare_rows(const void* given, int first, int end) {
  const Job* job = given;
  for (int token = first; token < end; ++token) {
    const int band_start = token - token % BAND;
    const Place place = {token, band_start, least(BAND, job->rows - band_start)};
    prepare_row(job->op, job->op->x + (size_t)token * job->op->width, &place);
  }
}
