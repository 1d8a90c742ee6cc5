// Types and helpers that every kernel shares. structs.py mirrors the structs that kernels take as arguments.
#pragma once

#include <cuda_fp16.h>

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// N 32-bit words, aligned so that they are read in as few loads as possible.
template <int N>
struct alignas(N >= 4 ? 16 : 4 * N) Words {
  unsigned at[N];
};

// Eight float16 values, as plain words: a struct of `half2` would be copied member by member.
using Halves = Words<4>;

struct alignas(16) Floats {
  float at[4];
};

// A step's arrays, in device memory, so that a captured graph sees each step's own values.
struct Step {
  const int* sequences;  // points to the real number of sequences; the arrays below may be padded
  const int* tokens;
  const int* positions;
  const int* slots;  // each token's place in a KV cache, or -1 for padding
  const int* rows;
  const int* starts;
  const int* past_lengths;
  const int* block_tables;
  const int *window_slots, *window_tables;  // `slots` and `block_tables` for sliding-window caches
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

__device__ __forceinline__ unsigned pack(float low, float high) { return as_word(__floats2half2_rn(low, high)); }

__device__ __forceinline__ float negative_infinity() { return __int_as_float(0xff800000); }

__device__ __forceinline__ int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Sums a value over each group of LANES neighbouring lanes, and returns the sum in every lane of the group.
template <int LANES>
__device__ __forceinline__ float lane_sum(float value) {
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
