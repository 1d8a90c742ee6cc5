// The causal convolution. Like every recurrent operation, it reads each sequence's source slot and writes its target.
// Its slot holds the latest rows of its input: those that the taps reach, and then the tentative ones.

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
