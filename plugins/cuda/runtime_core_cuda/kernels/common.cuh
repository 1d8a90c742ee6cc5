// Types and helpers that every kernel shares. structs.py mirrors the structs that kernels take as arguments.
#pragma once

#include <cuda_fp16.h>

#include <ptx.cuh>

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// A step's arrays, in device memory, so that a captured graph sees each step's own values.
struct Step {
  const int *sequences, *token_count, *row_count;  // each points to a real number; the arrays below may be padded
  const int* tokens;
  const int* positions;
  const int* slots;  // each token's place in a KV cache, or -1 for padding
  const int* rows;
  const int* starts;
  const int* past_lengths;
  const int* block_tables;
  const int *window_slots, *window_tables;              // `slots` and `block_tables` for sliding-window caches
  const int *sources, *targets, *replayed, *tentative;  // the core's `Recurrence`
  int table_width;
};

__device__ __forceinline__ half2 as_half2(unsigned word) {
  half2 pair;
  memcpy(static_cast<void*>(&pair), &word, sizeof word);
  return pair;
}

__device__ __forceinline__ unsigned as_word(half2 pair) {
  unsigned word;
  memcpy(&word, &pair, sizeof word);
  return word;
}

template <bool BFLOAT = false>
__device__ __forceinline__ unsigned pack(float low, float high) {
  if constexpr (BFLOAT)
    return pack_bfloats(low, high);
  else
    return as_word(__floats2half2_rn(low, high));
}

__device__ __forceinline__ float negative_infinity() { return __int_as_float(0xff800000); }

__device__ __forceinline__ float not_a_number() { return __int_as_float(0x7fc00000); }

__device__ __forceinline__ int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Sums a value over each group of LANES neighbouring lanes, and returns the sum in every lane of the group.
template <int LANES, typename T>
__device__ __forceinline__ T lane_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int LANES>
__device__ __forceinline__ float lane_max(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Leaves in every lane the warp's greatest value, and the lowest index that holds it.
__device__ __forceinline__ void warp_best(float& value, int& index) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, distance);
    const int its_index = __shfl_xor_sync(kAllLanes, index, distance);
    if (other > value || (other == value && its_index < index)) value = other, index = its_index;
  }
}

// Whether this thread block is the last of `count` to arrive. That one may read, past L1, what the others wrote before.
// The counter is zero again afterwards.
__device__ __forceinline__ bool arrives_last(unsigned* counter, unsigned count) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicInc(counter, count - 1) == count - 1;
  __syncthreads();
  if (is_last) __threadfence();
  return is_last;
}

// The sum of the values in the lanes before this one.
__device__ __forceinline__ int sum_before(int value) {
  int before = 0;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_xor_sync(kAllLanes, value, distance);
    before += threadIdx.x & distance ? other : 0;
    value += other;
  }
  return before;
}
