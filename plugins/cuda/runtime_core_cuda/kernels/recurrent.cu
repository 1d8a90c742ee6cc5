// The causal convolution, and the gated delta rule.
#include "recurrent.cuh"

__device__ __forceinline__ int sequence_of(const Step& step, int token) {
  int low = 0, high = *step.sequences;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (step.starts[middle] <= token)
      low = middle;
    else
      high = middle;
  }
  return low;
}

// A slot holds the latest rows of `x`: those that the taps still reach, and then the tentative ones. The grid is
// [tokens and then sequences, ranges of columns]. A token's thread block convolves, and a sequence's writes its slot.
extern "C" __global__ void __launch_bounds__(256)
    convolve(const float* x, const float* taps, int reach, Slots slots, Step step, float* out, int width, int tokens) {
  await_inputs();
  const int column = blockIdx.y * blockDim.x + threadIdx.x, index = blockIdx.x;
  const bool is_token = index < tokens;
  if (column >= width || (is_token ? index >= *step.token_count : index - tokens >= *step.sequences)) return;
  const Run run = run_of(slots, step, is_token ? sequence_of(step, index) : index - tokens);
  const auto input = [&](int token) {  // counted from the sequence's first in this step, so earlier ones are negative
    if (token >= 0) return x[static_cast<size_t>(run.start + token) * width + column];
    return run.source ? run.source[(reach + run.replayed + token) * width + column] : 0.0f;
  };
  if (is_token) {
    float sum = 0;
    for (int tap = 0; tap <= reach; ++tap) sum += taps[tap * width + column] * input(index - run.start - reach + tap);
    out[static_cast<size_t>(index) * width + column] = sum;
  } else {
    const int kept = reach + run.tentative;
    for (int row = 0; row < kept; ++row) run.target[row * width + column] = input(run.tokens - kept + row);
  }
}

// A slot holds the state as [value head, column, key], and then the k, v, a and b of each tentative token.
struct Delta {
  Slots slots;
  const float *qkv, *a, *b, *rate, *bias;
  float* out;
  int key_heads, key_size, value_heads, value_size, tiled;

  __device__ int key_width() const { return key_heads * key_size; }
  __device__ int width() const { return value_heads * value_size; }
  __device__ int state_floats() const { return key_size * width(); }
  __device__ int token_floats() const { return key_width() + width() + 2 * value_heads; }
};

// Where one token's inputs are. The values follow the keys.
struct DeltaInputs {
  const float *keys, *a, *b;
};

// `token` counts from the sequence's first in this step, so the replayed ones are negative.
__device__ __forceinline__ DeltaInputs inputs_of(const Delta& delta, const Run& run, int token) {
  const int keys_and_values = delta.key_width() + delta.width();
  if (token < 0) {
    const float* kept = run.source + delta.state_floats() + (run.replayed + token) * delta.token_floats();
    return {kept, kept + keys_and_values, kept + keys_and_values + delta.value_heads};
  }
  const size_t row = run.start + token;
  return {delta.qkv + row * (delta.key_width() + keys_and_values) + delta.key_width(),
          delta.a + row * delta.value_heads, delta.b + row * delta.value_heads};
}

// All of a sequence's thread blocks share this copy.
__device__ __forceinline__ void keep_tentative(const Delta& delta, const Run& run) {
  const int size = delta.token_floats(), keys_and_values = size - 2 * delta.value_heads;
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < run.tentative * size; i += gridDim.y * blockDim.x) {
    const DeltaInputs inputs = inputs_of(delta, run, run.tokens - run.tentative + i / size);
    const int place = i % size, gate = place - keys_and_values;
    run.target[delta.state_floats() + i] = gate < 0                   ? inputs.keys[place]
                                           : gate < delta.value_heads ? inputs.a[gate]
                                                                      : inputs.b[gate - delta.value_heads];
  }
}

// The columns of a state do not depend on one another, so each stays in its lanes' registers for the whole step. The
// grid is [sequences, ranges of all heads' columns].
template <int KEYS>  // for each lane
__device__ __forceinline__ void gated_delta(const Delta& delta, const Step& step) {
  await_inputs();
  if (blockIdx.x >= *step.sequences) return;
  const Run run = run_of(delta.slots, step, blockIdx.x);
  keep_tentative(delta, run);

  // Lanes beyond the last column repeat it and write nothing, since the whole warp must take part in each sum.
  const int own = (blockIdx.y * blockDim.x + threadIdx.x) / kColumnLanes, lane = threadIdx.x % kColumnLanes;
  const int column = min(own, delta.width() - 1), head = column / delta.value_size;
  const int key_head = delta.tiled ? head % delta.key_heads : head / (delta.value_heads / delta.key_heads);
  const float rate = delta.rate[head], bias = delta.bias[head];

  Column<KEYS> state, vector;
  state.load(run.source ? run.source + column * delta.key_size : nullptr, delta.key_size);
#pragma unroll 1
  for (int token = -run.replayed; token <= run.tokens; ++token) {
    if (token == run.tokens - run.tentative && own == column) {
      state.store(run.target + column * delta.key_size, delta.key_size);
    }
    if (token == run.tokens) break;
    const DeltaInputs inputs = inputs_of(delta, run, token);
    const float* keys = inputs.keys + key_head * delta.key_size;
    vector.load(keys, delta.key_size);
    const float decay = expf(rate * softplus(inputs.a[head] + bias));
    const float unit = rsqrtf(vector.dot(vector) + 1e-6f), recalled = decay * unit * vector.dot(state);
    const float change = unit * sigmoid(inputs.b[head]) * (inputs.keys[delta.key_width() + column] - recalled);
    state.update(decay, change, vector);
    if (token < 0) continue;
    vector.load(keys - delta.key_width(), delta.key_size);
    const float factor = rsqrtf((vector.dot(vector) + 1e-6f) * delta.key_size), result = factor * vector.dot(state);
    if (lane == 0 && own == column) delta.out[static_cast<size_t>(run.start + token) * delta.width() + column] = result;
  }
}

extern "C" __global__ void __launch_bounds__(128) delta_128(Delta delta, Step step) { gated_delta<16>(delta, step); }
extern "C" __global__ void __launch_bounds__(128) delta_256(Delta delta, Step step) { gated_delta<32>(delta, step); }
