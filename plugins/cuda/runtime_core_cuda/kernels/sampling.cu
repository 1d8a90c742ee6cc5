// Reduces each row of logits to what the host needs to choose a token. A thread block takes a row.
#include "common.cuh"

// Calls `use(value, index)` for this thread's share of a row. Eight loads come before any use, so their latencies
// overlap.
template <typename Use>
__device__ __forceinline__ void for_each_value(const float* row, int width, Use use) {
  const int threads = blockDim.x;
  for (int first = threadIdx.x; first < width; first += 8 * threads) {
    float loaded[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) loaded[i] = row[min(first + i * threads, width - 1)];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i * threads < width) use(loaded[i], first + i * threads);
    }
  }
}

// Writes the first index of each row's maximum. A NaN or an infinity counts as the greatest value, at index -1.
extern "C" __global__ void __launch_bounds__(1024) argmax(const float* x, int width, int* out) {
  __shared__ float values[kWarp];
  __shared__ int indexes[kWarp];
  await_inputs();
  const float* row = x + static_cast<size_t>(blockIdx.x) * width;
  float best = negative_infinity();
  int index = -1;
  for_each_value(row, width, [&](float given, int i) {
    const float value = isfinite(given) ? given : -negative_infinity();
    if (value > best) best = value, index = isfinite(given) ? i : -1;
  });
  warp_best(best, index);
  if (threadIdx.x % kWarp == 0) values[threadIdx.x / kWarp] = best, indexes[threadIdx.x / kWarp] = index;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  if (threadIdx.x < blockDim.x / kWarp) best = values[threadIdx.x], index = indexes[threadIdx.x];
  warp_best(best, index);
  if (threadIdx.x == 0) out[blockIdx.x] = index;
}

// A number that is in the same order as the float.
__device__ __forceinline__ unsigned rank_of(float value) {
  const unsigned bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Writes the `count` largest values of each row in no order, and then their indexes. If a value is not finite, the
// first that is written is NaN. The least of them is found by radix selection, a byte of its rank at a time.
extern "C" __global__ void __launch_bounds__(1024) top_k(const float* x, int width, int count, float* out) {
  __shared__ int histogram[256];
  __shared__ unsigned least;
  __shared__ int wanted, above, ties, is_spoilt;  // `wanted` counts among the ranks that begin as `least` does
  await_inputs();
  const float* row = x + static_cast<size_t>(blockIdx.x) * width;
  if (threadIdx.x == 0) least = 0, wanted = count, above = ties = is_spoilt = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int i = threadIdx.x; i < 256; i += blockDim.x) histogram[i] = 0;
    __syncthreads();
    const unsigned known = least >> shift >> 8;
    for_each_value(row, width, [&](float value, int) {
      const unsigned start = rank_of(value) >> shift;
      if (start >> 8 == known) atomicAdd(histogram + start % 256, 1);
    });
    __syncthreads();
    if (threadIdx.x == 0) {
      unsigned byte = 255;
      while (histogram[byte] < wanted) wanted -= histogram[byte--];
      least |= byte << shift;
    }
    __syncthreads();
  }

  float* chosen = out + static_cast<size_t>(blockIdx.x) * 2 * count;
  for_each_value(row, width, [&](float value, int i) {
    if (!isfinite(value)) is_spoilt = 1;
    if (rank_of(value) < least) return;
    const int place = rank_of(value) > least ? atomicAdd(&above, 1) : count - wanted + atomicAdd(&ties, 1);
    if (place < count) chosen[place] = value, chosen[count + place] = i;
  });
  __syncthreads();
  if (threadIdx.x == 0 && is_spoilt) chosen[0] = not_a_number();
}
