// The operations that are not fused into a projection. A thread block takes one row, or one part of a row.
#include "cache.cuh"
#include "formulas.cuh"

enum Function : int {
  kSilu,
  kGelu,
  kAdd,
  kMultiply,
  kScale,
  kSoftcap,
  kSigmoid,
  kErfGelu,
  kRelu,
  kClamp,
  kAddColumns,
  kScaleColumns,
  kClampedProduct
};

// The grid is [rows, ranges of columns].
extern "C" __global__ void __launch_bounds__(256)
    elementwise(Function function, const float* left, const float* right, float constant, float second_constant,
                float* out, int width) {
  await_inputs();
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const size_t i = static_cast<size_t>(blockIdx.x) * width + column;
  const float x = left[i];
  switch (function) {
    case kSilu: out[i] = silu(x); break;
    case kGelu: out[i] = gelu(x); break;
    case kAdd: out[i] = x + right[i]; break;
    case kMultiply: out[i] = x * right[i]; break;
    case kScale: out[i] = x * constant; break;
    case kSoftcap: out[i] = constant * tanhf(x / constant); break;
    case kSigmoid: out[i] = sigmoid(x); break;
    case kErfGelu: out[i] = erf_gelu(x); break;
    case kRelu: out[i] = at_least(x, 0); break;
    case kClamp: out[i] = at_most(at_least(x, constant), second_constant); break;
    case kAddColumns: out[i] = x + right[column]; break;
    case kScaleColumns: out[i] = x * right[column]; break;
    case kClampedProduct: out[i] = clamped_gate(x, right[i], constant, second_constant); break;
  }
}

// The grid is [rows, ranges of columns].
extern "C" __global__ void __launch_bounds__(256)
    gather_columns(const float* x, int x_width, const int* columns, float* out, int width) {
  await_inputs();
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column < width) out[row * width + column] = x[row * x_width + columns[column]];
}

extern "C" __global__ void __launch_bounds__(256)
    layer_norm(const float* x, const float* gain, const float* bias, float epsilon, float* out, int width) {
  await_inputs();
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += x[start + i];
  const float mean = block_sum(sum) / width;
  __syncthreads();
  const float factor = norm_factor(x + start, width, epsilon, mean);
  for (int i = threadIdx.x; i < width; i += blockDim.x)
    out[start + i] = (x[start + i] - mean) * factor * gain[i] + bias[i];
}

// `residual`, which may be null, is added to the result.
extern "C" __global__ void __launch_bounds__(256)
    rms_norm(const float* x, const float* gain, float epsilon, const float* residual, float* out, int size) {
  await_inputs();
  const size_t start = static_cast<size_t>(blockIdx.x) * size;
  const float factor = norm_factor(x + start, size, epsilon);
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    out[start + i] = x[start + i] * factor * gain[i] + (residual ? residual[start + i] : 0.0f);
  }
}

extern "C" __global__ void __launch_bounds__(256)
    rope(const float* x, const float* frequencies, int span, Step step, float* out, int width) {
  await_inputs();
  for (int pair = threadIdx.x; pair < width / 2; pair += blockDim.x) {
    const size_t i = static_cast<size_t>(blockIdx.x) * width + pair / span * 2 * span + pair % span;
    float first = x[i], second = x[i + span];
    rotate(first, second, step.positions[blockIdx.x], frequencies[pair % span]);
    out[i] = first;
    out[i + span] = second;
  }
}

// A row of `turns` has `span` cosines, and then as many sines.
extern "C" __global__ void __launch_bounds__(256)
    rotary(const float* x, const float* turns, int span, float* out, int width) {
  await_inputs();
  const float* cosines = turns + static_cast<size_t>(blockIdx.x) * 2 * span;
  for (int pair = threadIdx.x; pair < width / 2; pair += blockDim.x) {
    const size_t i = static_cast<size_t>(blockIdx.x) * width + pair / span * 2 * span + pair % span;
    float first = x[i], second = x[i + span];
    turn(first, second, cosines[pair % span], cosines[span + pair % span]);
    out[i] = first;
    out[i + span] = second;
  }
}

extern "C" __global__ void __launch_bounds__(256)
    write_kv(const float* keys, const float* values, Step step, Cache cache) {
  await_inputs();
  const int width = cache.heads * cache.head_size, slot = cache.slot(step, blockIdx.x);
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    cache.store(slot, false, i, keys[start + i]);
    cache.store(slot, true, i, values[start + i]);
  }
}

// Writes a row of `left`, then a row of `right`, then zeros. If `rows` is not null, it lists the rows to read.
extern "C" __global__ void __launch_bounds__(256) join_rows(const float* left, int left_width, const float* right,
                                                            int right_width, const int* rows, float* out, int width) {
  await_inputs();
  const size_t row = rows ? rows[blockIdx.x] : blockIdx.x;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const int beyond = i - left_width;
    out[static_cast<size_t>(blockIdx.x) * width + i] = beyond < 0             ? left[row * left_width + i]
                                                       : beyond < right_width ? right[row * right_width + beyond]
                                                                              : 0.0f;
  }
}

extern "C" __global__ void __launch_bounds__(256) previous_row(const float* x, float* out, int width) {
  await_inputs();
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[start + i] = blockIdx.x ? x[start - width + i] : 0.0f;
}
