// The operations that threads share out by rows: embedding, norms, RoPE, functions, routers, copies and argmax.

static void embed(const Matrix* table, int token, float* out) {
  const Layout layout = LAYOUTS[table->type];
  const Panel panel = panel_at(table, token / LANES);
  alignas(64) PackedBlock space;
  for (int g = 0, column = 0, groups = groups_in_block(layout); column < table->columns; ++g) {
    Floats weights[32];
    const int count =
        dequantise(table, block_at(table->type, panel, g / groups * layout.bytes, space), g % groups, weights);
    for (int i = 0; i < count && column < table->columns; ++i) out[column++] = weights[i][token % LANES];
  }
}

static void normalise(const Op* op, const float* x, float* out) {
  for (int start = 0; start < op->width; start += op->size) {
    const float factor = norm_factor(x + start, op->size, op->constant);
    for (int i = 0, left = op->size; left > 0; i += LANES, left -= LANES) {
      store_some(out + start + i, load_some(x + start + i, left) * factor * load_some(op->y + i, left), left);
    }
  }
}

static void layer_normalise(const Op* op, const float* x, float* out) {
  const Moments moments = moments_of(x, op->width, op->constant);
  for (int i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
    store_some(out + i, layer_normed(op, moments, load_some(x + i, left), i, left), left);
  }
}

// Writes the cosines and then the sines of RoPE's angles at one position. Layers with the same frequencies share them.
static void find_angles(const Op* op, int position, float* out) {
  for (int i = 0, span = op->width / 2; i < span; ++i) {
    out[i] = cosf(position * op->y[i]);
    out[span + i] = sinf(position * op->y[i]);
  }
}

static void rotate(const Op* op, const float* angles, const float* x, float* out) {
  for (int start = 0, span = op->size / 2; start < op->width; start += op->size) {
    for (int i = 0, left = span; left > 0; i += LANES, left -= LANES) {
      const Floats cosine = load_some(angles + i, left), sine = load_some(angles + span + i, left);
      const Floats first = load_some(x + start + i, left), second = load_some(x + start + span + i, left);
      store_some(out + start + i, first * cosine - second * sine, left);
      store_some(out + start + span + i, second * cosine + first * sine, left);
    }
  }
}

static void map(const Op* op, const float* x, const float* y, float* out) {
  for (int i = 0, left = op->width; left > 0; i += LANES, left -= LANES) {
    store_some(out + i, apply(op->function, load_some(x + i, left), load_some(y + i, left), op->constant, op->limit),
               left);
  }
}

static void gather(const Op* op, const float* x, float* out) {
  const Run* run = op->runs;
  for (const float* end = out + op->width; out < end; out += run++->count) {
    if (run->count == 1) *out = x[run->start];
    if (run->count > 1) memcpy(out, x + run->start, run->count * sizeof(float));
  }
}

// The first index of the maximum, or -1 if the row holds a NaN or an infinity.
static int32_t argmax(const float* x, int width) {
  Floats best = splat(x[0]), spoilt = {0};
  int i = 0;
  for (; i + LANES <= width; i += LANES) best = larger(best, load(x + i)), spoilt += load(x + i) * 0.0f;
  for (; i < width; ++i) best = larger(best, splat(x[i])), spoilt += x[i] * 0.0f;
  if (isnan(sum_of(spoilt))) return -1;
  const float largest = largest_of(best);
  for (i = 0; x[i] != largest;) ++i;
  return i;
}

static void run_rows(const void* given, int first, int end) {
  const Op* op = ((const Job*)given)->op;
  const Step* step = ((const Job*)given)->step;
  for (size_t row = first; row < (size_t)end; ++row) {
    const size_t start = row * op->width, rest = op->width - op->size;
    switch (op->kind) {
      case EMBED: embed(&op->matrix, step->tokens[row], op->out + start); break;
      case NORM: normalise(op, op->x + start, op->out + start); break;
      case LAYER_NORM: layer_normalise(op, op->x + start, op->out + start); break;
      case ANGLES: find_angles(op, step->positions[row], op->out + start); break;
      case ROTATE: rotate(op, op->y + row * op->size, op->x + start, op->out + start); break;
      case MAP: map(op, op->x + start, op->y + start, op->out + start); break;
      case MAP_COLUMNS: map(op, op->x + start, op->y, op->out + start); break;
      case GATHER: gather(op, op->x + row * op->size, op->out + start); break;
      case FIND_RANKS: ((Run*)op->out)[row] = find_ranks(op->x + start, op->width); break;
      case ROUTE: route(op, op->x + start, op->out + start); break;
      case SHIFT:
        if (row)
          memcpy(op->out + start, op->x + start - op->width, op->width * sizeof(float));
        else
          memset(op->out, 0, op->width * sizeof(float));
        break;
      case SELECT:
        memcpy(op->out + start, op->x + (size_t)step->rows[row] * op->width, op->width * sizeof(float));
        break;
      case JOIN:
        memcpy(op->out + start, op->x + row * op->size, op->size * sizeof(float));
        memcpy(op->out + start + op->size, op->y + row * rest, rest * sizeof(float));
        break;
      default: ((int32_t*)op->out)[row] = argmax(op->x + start, op->width);
    }
  }
}
