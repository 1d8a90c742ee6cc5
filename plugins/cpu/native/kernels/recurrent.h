// Takes each sequence's matrices of state through a step, by one of the rules in state_rules.h.
//
// A slot holds each value head's tiles, and then the prepared k, v, decay and beta of each tentative token.

INLINE int state_tiles(const Recurrent* sizes) {
  return sizes->value_heads * ceil_div(sizes->value_size, TILE_COLUMNS);
}

INLINE float* tentative_updates(const Job* job, int slot) {
  const Recurrent* sizes = &job->op->recurrent;
  return slot_at(job, slot) + state_tiles(sizes) * sizes->key_size * TILE_COLUMNS;
}

// The k, v, decay and beta of a sequence's token. Its replayed tokens have negative numbers.
INLINE const float* update_of(const Job* job, int sequence, int token) {
  const Step* step = job->step;
  const size_t keys = key_floats(&job->op->recurrent), floats = update_floats(&job->op->recurrent);
  if (token >= 0) return job->op->x + (step->starts[sequence] + token) * (keys + floats) + keys;
  return tentative_updates(job, step->sources[sequence]) + (step->replayed[sequence] + token) * floats;
}

static void run_state_tile(const Job* job, int sequence, int tile) {
  const Step* step = job->step;
  const Recurrent* sizes = &job->op->recurrent;
  const int heads = sizes->value_heads, tiles_in_head = state_tiles(sizes) / heads, head = tile / tiles_in_head;
  const int key = (sizes->tiled ? head % sizes->key_heads : head / (heads / sizes->key_heads)) * sizes->key_size;
  const int skipped = tile % tiles_in_head * TILE_COLUMNS, column = head * sizes->value_size + skipped;
  const int keys = key_floats(sizes), width = job->op->width, floats = sizes->key_size * TILE_COLUMNS;
  const int count = step->starts[sequence + 1] - step->starts[sequence], settled = count - step->tentative[sequence];

  alignas(64) float own[LARGEST_KEY * TILE_COLUMNS];  // the state after tentative tokens, which is not kept
  float* target = slot_at(job, step->targets[sequence]) + tile * floats;
  const float* state = slot_at(job, step->sources[sequence]) + tile * floats;
  if (!step->sources[sequence]) state = memset(own, 0, floats * sizeof(float));
  if (settled == -step->replayed[sequence]) memcpy(target, state, floats * sizeof(float));
  for (int token = -step->replayed[sequence]; token < count; ++token) {
    const float *update = update_of(job, sequence, token), *gates = update + keys + width + head;
    TileToken inputs = {update + key, update + key, update + keys + column, gates[0], gates[heads], NULL};
    if (token >= 0) {
      inputs.q = update - keys + key;
      inputs.result = job->op->out + (size_t)(step->starts[sequence] + token) * width + column;
    }
    float* next = token < settled ? target : token + 1 < count ? own : NULL;
    if (job->op->kind == MAMBA) {
      const float skip = job->op->weights[2 * heads + head];
      advance_mamba_tile(state, next ? next : own, inputs, sizes->key_size, sizes->value_size - skipped, skip);
    } else {
      advance_delta_tile(state, next, inputs, sizes->key_size, sizes->value_size - skipped);
    }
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

static void run_state_tiles(const void* given, int first, int end) {
  const Job* job = given;
  for (int item = first, tiles = state_tiles(&job->op->recurrent); item < end; ++item) {
    run_state_tile(job, item / tiles, item % tiles);
    if (item % tiles == 0) keep_tentative_updates(job, item / tiles);
  }
}
