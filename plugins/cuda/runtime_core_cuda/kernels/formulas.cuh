// Activations, RoPE and RMSNorm, which both the fused and the unfused kernels use.
#pragma once

#include "common.cuh"

__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ __forceinline__ float silu(float x) { return x / (1.0f + expf(-x)); }

__device__ __forceinline__ float gelu(float x) {
  return 0.5f * x * (1.0f + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
}

// Applies RoPE to one pair of values. The angle is rounded to float32, as in training, and then reduced to one turn in
// float64, because sincosf's own reduction would use local memory.
__device__ __forceinline__ void rotate(float& first, float& second, int position, float frequency) {
  const double turns = static_cast<double>(position * frequency) * 0.15915494309189535;
  float sine, cosine;
  sincospif(2.0f * static_cast<float>(turns - rint(turns)), &sine, &cosine);
  const float rotated = first * cosine - second * sine;
  second = second * cosine + first * sine;
  first = rotated;
}

// RMSNorm's factor, which scales `size` values to a mean square of one. Every thread of the block must call it, once.
__device__ __forceinline__ float norm_factor(const float* values, int size, float epsilon) {
  __shared__ float by_warp[kWarp];
  float squares = 0;
  for (int i = threadIdx.x; i < size; i += blockDim.x) squares += values[i] * values[i];
  squares = lane_sum<kWarp>(squares);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = squares;
  __syncthreads();
  squares = 0;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) squares += by_warp[warp];
  return rsqrtf(squares / size + epsilon);
}
