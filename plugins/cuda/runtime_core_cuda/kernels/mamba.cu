// The state space of Mamba-2.
#include "recurrent.cuh"

// A slot holds the state as [head, column, state size], and then the x, b and dt of each tentative token.
struct Mamba {
  Slots slots;
  const float *xbc, *dt, *rate, *bias, *skip;
  float* out;
  int heads, head_size, groups, state_size;

  __device__ int width() const { return heads * head_size; }
  __device__ int xb_width() const { return width() + groups * state_size; }
  __device__ int state_floats() const { return state_size * width(); }
  __device__ int token_floats() const { return xb_width() + heads; }
};

// Where one token's inputs are. Its b follows its x, and unless it is replayed, its c follows those.
struct MambaInputs {
  const float *x, *dt;
};

// `token` counts from the sequence's first in this step, so the replayed ones are negative.
__device__ __forceinline__ MambaInputs inputs_of(const Mamba& mamba, const Run& run, int token) {
  if (token < 0) {
    const float* kept = run.source + mamba.state_floats() + (run.replayed + token) * mamba.token_floats();
    return {kept, kept + mamba.xb_width()};
  }
  const size_t row = run.start + token;
  return {mamba.xbc + row * (mamba.xb_width() + mamba.groups * mamba.state_size), mamba.dt + row * mamba.heads};
}

// All of a sequence's thread blocks share this copy.
__device__ __forceinline__ void keep_tentative(const Mamba& mamba, const Run& run) {
  const int size = mamba.token_floats();
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < run.tentative * size; i += gridDim.y * blockDim.x) {
    const MambaInputs inputs = inputs_of(mamba, run, run.tokens - run.tentative + i / size);
    const int place = i % size, head = place - mamba.xb_width();
    run.target[mamba.state_floats() + i] = head < 0 ? inputs.x[place] : inputs.dt[head];
  }
}

// Each column of a state stays in its lanes' registers for the whole step. The grid is [sequences, ranges of all heads'
// columns].
template <int N>  // values of a column for each lane
__device__ __forceinline__ void state_space(const Mamba& mamba, const Step& step) {
  await_inputs();
  if (blockIdx.x >= *step.sequences) return;
  const Run run = run_of(mamba.slots, step, blockIdx.x);
  keep_tentative(mamba, run);

  // Lanes beyond the last column repeat it and write nothing, since the whole warp must take part in each sum.
  const int own = (blockIdx.y * blockDim.x + threadIdx.x) / kColumnLanes, size = mamba.state_size;
  const int column = min(own, mamba.width() - 1), head = column / mamba.head_size;
  const int group_start = head / (mamba.heads / mamba.groups) * size;
  const float rate = mamba.rate[head], bias = mamba.bias[head], skip = mamba.skip[head];

  Column<N> state, b, c;
  state.load(run.source ? run.source + column * size : nullptr, size);
#pragma unroll 1
  for (int token = -run.replayed; token <= run.tokens; ++token) {
    if (token == run.tokens - run.tentative && own == column) state.store(run.target + column * size, size);
    if (token == run.tokens) break;
    const MambaInputs inputs = inputs_of(mamba, run, token);
    b.load(inputs.x + mamba.width() + group_start, size);
    c.load(token < 0 ? nullptr : inputs.x + mamba.xb_width() + group_start, size);
    const float x = inputs.x[column], step_size = softplus(inputs.dt[head] + bias);
    state.update(expf(rate * step_size), step_size * x, b);
    const float result = c.dot(state) + skip * x;
    if (token >= 0 && threadIdx.x % kColumnLanes == 0 && own == column) {
      mamba.out[static_cast<size_t>(run.start + token) * mamba.width() + column] = result;
    }
  }
}

extern "C" __global__ void __launch_bounds__(128) mamba_128(Mamba mamba, Step step) { state_space<16>(mamba, step); }
extern "C" __global__ void __launch_bounds__(128) mamba_256(Mamba mamba, Step step) { state_space<32>(mamba, step); }
