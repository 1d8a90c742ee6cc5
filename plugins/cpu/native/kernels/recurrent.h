// The recurrent operations. A step reads each sequence's source slot, and writes its target slot.
//
// A convolution's slot holds the latest rows of its input: those that the taps reach, and then the tentative ones.
//
// The gated delta rule's slot holds each value head's state, and then the prepared k, v, decay and beta of each
// tentative token. A state's columns do not depend on one another, so it is cut into tiles of [key size, TILE_COLUMNS].
// A tile stays in the first-level cache for all of a step's tokens, which makes a chunked form unnecessary.

enum { TILE_COLUMNS = 32, TILE_VECTORS = TILE_COLUMNS / LANES, LARGEST_KEY = 256 };  // plan.py has the first and last

INLINE float* slot_at(const Job* job, int slot) {
  const Recurrent* recurrent = &job->op->recurrent;
  return (float*)job->step->caches[recurrent->index] + (size_t)slot * recurrent->slot_floats;
}

// The convolution's input for the step's row `row`. Before its sequence's first, that is in the slot, or null for
// zeros.
INLINE const float* convolved_row(const Job* job, int sequence, int row) {
  const Op* op = job->op;
  const Step* step = job->step;
  if (row >= step->starts[sequence]) return op->x + (size_t)row * op->width;
  const int kept = op->recurrent.taps - 1 + step->replayed[sequence] + row - step->starts[sequence];
  return step->sources[sequence] ? slot_at(job, step->sources[sequence]) + (size_t)kept * op->width : NULL;
}

static void keep_convolved_rows(const Job* job, int sequence) {
  const size_t width = job->op->width;
  const int count = job->op->recurrent.taps - 1 + job->step->tentative[sequence];
  float* kept = slot_at(job, job->step->targets[sequence]);
  for (int i = 0; i < count; ++i, kept += width) {
    const float* x = convolved_row(job, sequence, job->step->starts[sequence + 1] - count + i);
    x ? memcpy(kept, x, width * sizeof(float)) : memset(kept, 0, width * sizeof(float));
  }
}

static void convolve_rows(const void* given, int first, int end) {
  const Job* job = given;
  const int width = job->op->width, taps = job->op->recurrent.taps;
  for (int row = first, sequence = 0; row < end; ++row) {
    while (row >= job->step->starts[sequence + 1]) ++sequence;
    float* out = job->op->out + (size_t)row * width;
    memset(out, 0, width * sizeof(float));
    for (int tap = 0; tap < taps; ++tap) {
      const float *x = convolved_row(job, sequence, row - taps + 1 + tap), *weights = job->op->weights + tap * width;
      for (int i = 0, left = width; x && left > 0; i += LANES, left -= LANES) {
        const Floats sum = multiply_add(load_some(x + i, left), load_some(weights + i, left), load_some(out + i, left));
        store_some(out + i, sum, left);
      }
    }
    if (row + 1 == job->step->starts[sequence + 1]) keep_convolved_rows(job, sequence);
  }
}

INLINE int key_floats(const Recurrent* delta) { return delta->key_heads * delta->key_size; }

// The size of a token's k, v, decay and beta. In a prepared row, they follow its q.
INLINE int update_floats(const Recurrent* delta) {
  return key_floats(delta) + delta->value_heads * (delta->value_size + 2);
}

INLINE int delta_tiles(const Recurrent* delta) {
  return delta->value_heads * ceil_div(delta->value_size, TILE_COLUMNS);
}

// Normalises each head of q and k, and turns a and b into the decay and beta.
static void prepare_delta_rows(const void* given, int first, int end) {
  const Op* op = ((const Job*)given)->op;
  const Recurrent* delta = &op->recurrent;
  const int size = delta->key_size, keys = key_floats(delta), heads = delta->value_heads;
  for (size_t row = first; row < (size_t)end; ++row) {
    const float* x = op->x + row * op->width;
    float* out = op->out + row * (keys + update_floats(delta));
    for (int start = 0; start < 2 * keys; start += size) {
      const float factor = norm_factor(x + start, size, 1e-6f / size) / (start < keys ? size : sqrtf(size));
      for (int i = start, left = size; left > 0; i += LANES, left -= LANES) {
        store_some(out + i, load_some(x + i, left) * factor, left);
      }
    }
    memcpy(out + 2 * keys, x + 2 * keys, (op->width - 2 * keys) * sizeof(float));
    for (int head = 0; head < heads; ++head) {
      const float a = op->y[row * heads + head] + op->weights[heads + head];
      out[op->width + head] = exponential(splat(op->weights[head] * (a > 20 ? a : log1pf(expf(a)))))[0];
      out[op->width + heads + head] = 1 / (1 + expf(-op->z[row * heads + head]));
    }
  }
}

// What one tile needs of one token.
typedef struct {
  const float *q, *k, *v;
  float decay, beta;
  float* result;  // null for a token that is replayed
} DeltaToken;

// Takes a tile past one token. `after` may be `before`, or null if the new state is not needed.
static void advance_tile(const float* before, float* after, DeltaToken token, int key_size, int columns) {
  Floats recalled[TILE_VECTORS] = {0}, read[TILE_VECTORS] = {0}, change[TILE_VECTORS], overlaps = {0};
  for (int i = 0; i < key_size; ++i) {
    UNROLL for (int j = 0; j < TILE_VECTORS; ++j) {
      const Floats state = load(before + i * TILE_COLUMNS + j * LANES);
      recalled[j] = multiply_add(splat(token.k[i]), state, recalled[j]);
      read[j] = multiply_add(splat(token.q[i]), state, read[j]);
    }
  }
  for (int i = 0; i < key_size; i += LANES) {
    overlaps = multiply_add(load_some(token.q + i, key_size - i), load_some(token.k + i, key_size - i), overlaps);
  }
  const float overlap = sum_of(overlaps);
  UNROLL for (int j = 0, left = columns; j < TILE_VECTORS; ++j, left -= LANES) {
    change[j] = token.beta * (load_some(token.v + j * LANES, left) - token.decay * recalled[j]);
    // This is q times the new state, without a further pass over it.
    if (token.result) store_some(token.result + j * LANES, token.decay * read[j] + overlap * change[j], left);
  }
  for (int i = 0; after && i < key_size; ++i) {
    const Floats key = splat(token.k[i]);
    UNROLL for (int j = 0, at = i * TILE_COLUMNS; j < TILE_VECTORS; ++j, at += LANES) {
      store(after + at, multiply_add(key, change[j], token.decay * load(before + at)));
    }
  }
}

INLINE float* tentative_updates(const Job* job, int slot) {
  const Recurrent* delta = &job->op->recurrent;
  return slot_at(job, slot) + delta_tiles(delta) * delta->key_size * TILE_COLUMNS;
}

// The k, v, decay and beta of a sequence's token. Its replayed tokens have negative numbers.
INLINE const float* update_of(const Job* job, int sequence, int token) {
  const Step* step = job->step;
  const size_t keys = key_floats(&job->op->recurrent), floats = update_floats(&job->op->recurrent);
  if (token >= 0) return job->op->x + (step->starts[sequence] + token) * (keys + floats) + keys;
  return tentative_updates(job, step->sources[sequence]) + (step->replayed[sequence] + token) * floats;
}

static void run_delta_tile(const Job* job, int sequence, int tile) {
  const Step* step = job->step;
  const Recurrent* delta = &job->op->recurrent;
  const int heads = delta->value_heads, tiles_in_head = delta_tiles(delta) / heads, head = tile / tiles_in_head;
  const int key = (delta->tiled ? head % delta->key_heads : head / (heads / delta->key_heads)) * delta->key_size;
  const int skipped = tile % tiles_in_head * TILE_COLUMNS, column = head * delta->value_size + skipped;
  const int keys = key_floats(delta), width = job->op->width, floats = delta->key_size * TILE_COLUMNS;
  const int count = step->starts[sequence + 1] - step->starts[sequence], settled = count - step->tentative[sequence];

  alignas(64) float own[LARGEST_KEY * TILE_COLUMNS];  // the state after tentative tokens, which is not kept
  float* target = slot_at(job, step->targets[sequence]) + tile * floats;
  const float* state = slot_at(job, step->sources[sequence]) + tile * floats;
  if (!step->sources[sequence]) state = memset(own, 0, floats * sizeof(float));
  if (settled == -step->replayed[sequence]) memcpy(target, state, floats * sizeof(float));
  for (int token = -step->replayed[sequence]; token < count; ++token) {
    const float *update = update_of(job, sequence, token), *gates = update + keys + width + head;
    DeltaToken inputs = {update + key, update + key, update + keys + column, gates[0], gates[heads], NULL};
    if (token >= 0) {
      inputs.q = update - keys + key;
      inputs.result = job->op->out + (size_t)(step->starts[sequence] + token) * width + column;
    }
    float* next = token < settled ? target : token + 1 < count ? own : NULL;
    advance_tile(state, next, inputs, delta->key_size, delta->value_size - skipped);
    state = next;
  }
}

static void keep_tentative_updates(const Job* job, int sequence) {
  const Step* step = job->step;
  const int count = step->starts[sequence + 1] - step->starts[sequence], floats = update_floats(&job->op->recurrent);
  float* kept = tentative_updates(job, step->targets[sequence]);
  for (int token = count - step->tentative[sequence]; token < count; ++token, kept += floats) {
    memcpy(kept, update_of(job, sequence, token), floats * sizeof(float));
  }
}

static void run_delta_tiles(const void* given, int first, int end) {
  const Job* job = given;
  for (int item = first, tiles = delta_tiles(&job->op->recurrent); item < end; ++item) {
    run_delta_tile(job, item / tiles, item % tiles);
    if (item % tiles == 0) keep_tentative_updates(job, item / tiles);
  }
}
