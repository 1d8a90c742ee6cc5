// The operations that are not fused into a projection. A thread block takes one row, or one part of a row.
#include "cache.cuh"
#include "formulas.cuh"

enum Function : int { kSilu, kGelu, kAdd, kMultiply, kScale, kSoftcap };

// The grid is [rows, ranges of columns].
extern "C" __global__ void __launch_bounds__(256)
    elementwise(Function function, const float* left, const float* right, float constant, float* out, int width) {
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
  }
}

extern "C" __global__ void __launch_bounds__(256)
    rms_norm(const float* x, const float* gain, float epsilon, float* out, int size) {
  const size_t start = static_cast<size_t>(blockIdx.x) * size;
  const float factor = norm_factor(x + start, size, epsilon);
  for (int i = threadIdx.x; i < size; i += blockDim.x) out[start + i] = x[start + i] * factor * gain[i];
}

extern "C" __global__ void __launch_bounds__(256)
    rope(const float* x, const float* frequencies, int span, Step step, float* out, int width) {
  for (int pair = threadIdx.x; pair < width / 2; pair += blockDim.x) {
    const size_t i = static_cast<size_t>(blockIdx.x) * width + pair / span * 2 * span + pair % span;
    float first = x[i], second = x[i + span];
    rotate(first, second, step.positions[blockIdx.x], frequencies[pair % span]);
    out[i] = first;
    out[i + span] = second;
  }
}

extern "C" __global__ void __launch_bounds__(256)
    write_kv(const float* keys, const float* values, Step step, Cache cache) {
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
  const size_t row = rows ? rows[blockIdx.x] : blockIdx.x;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const int beyond = i - left_width;
    out[static_cast<size_t>(blockIdx.x) * width + i] = beyond < 0             ? left[row * left_width + i]
                                                       : beyond < right_width ? right[row * right_width + beyond]
                                                                              : 0.0f;
  }
}

extern "C" __global__ void __launch_bounds__(256) previous_row(const float* x, float* out, int width) {
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[start + i] = blockIdx.x ? x[start - width + i] : 0.0f;
}

// Leaves in every lane the warp's greatest value, and the lowest index that holds it.
__device__ __forceinline__ void warp_best(float& value, int& index) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, distance);
    const int its_index = __shfl_xor_sync(kAllLanes, index, distance);
    if (other > value || (other == value && its_index < index)) value = other, index = its_index;
  }
}

// Writes the first index of each row's maximum. A NaN or an infinity counts as the greatest value, at index -1.
extern "C" __global__ void __launch_bounds__(1024) argmax(const float* x, int width, int* out) {
  __shared__ float values[kWarp];
  __shared__ int indexes[kWarp];
  const float* row = x + static_cast<size_t>(blockIdx.x) * width;
  float best = negative_infinity();
  int index = -1;
  for (int first = threadIdx.x; first < width; first += 8 * blockDim.x) {
    // Eight loads come before any comparison, so that their latencies overlap. Past the row, its last value repeats.
    float loaded[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) loaded[i] = row[min(first + i * static_cast<int>(blockDim.x), width - 1)];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool finite = isfinite(loaded[i]);
      const float value = finite ? loaded[i] : -negative_infinity();
      if (value > best) best = value, index = finite ? min(first + i * static_cast<int>(blockDim.x), width - 1) : -1;
    }
  }
  warp_best(best, index);
  if (threadIdx.x % kWarp == 0) values[threadIdx.x / kWarp] = best, indexes[threadIdx.x / kWarp] = index;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  if (threadIdx.x < blockDim.x / kWarp) best = values[threadIdx.x], index = indexes[threadIdx.x];
  warp_best(best, index);
  if (threadIdx.x == 0) out[blockIdx.x] = index;
}
