// Activations, RoPE and RMSNorm, which both the fused and the unfused kernels use.
#pragma once

#include "common.cuh"

__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ __forceinline__ float silu(float x) { return x / (1.0f + expf(-x)); }

__device__ __forceinline__ float gelu(float x) {
  return 0.5f * x * (1.0f + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
}

__device__ __forceinline__ float erf_gelu(float x) { return 0.5f * x * (1.0f + erff(0.7071067812f * x)); }

// These compare, because fminf and fmaxf would hide a NaN.
__device__ __forceinline__ float at_least(float x, float low) { return x < low ? low : x; }
__device__ __forceinline__ float at_most(float x, float high) { return x > high ? high : x; }

__device__ __forceinline__ float squared_relu(float x) { return at_least(x, 0) * at_least(x, 0); }

// The activation of the core's `ClampedExperts`.
__device__ __forceinline__ float clamped_gate(float gate, float up, float limit, float steepness) {
  gate = at_most(gate, limit);
  return (at_most(at_least(up, -limit), limit) + 1.0f) * gate * sigmoid(steepness * gate);
}

__device__ __forceinline__ void turn(float& first, float& second, float cosine, float sine) {
  const float turned = first * cosine - second * sine;
  second = second * cosine + first * sine;
  first = turned;
}

// Applies RoPE to one pair of values. The angle is rounded to float32, as in training, and then reduced to one turn in
// float64, because sincosf's own reduction would use local memory.
__device__ __forceinline__ void rotate(float& first, float& second, int position, float frequency) {
  const double turns = static_cast<double>(position * frequency) * 0.15915494309189535;
  float sine, cosine;
  sincospif(2.0f * static_cast<float>(turns - rint(turns)), &sine, &cosine);
  turn(first, second, cosine, sine);
}

// The sum over the thread block. Every thread must call it, and a second call needs a barrier before it.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float by_warp[kWarp];
  value = lane_sum<kWarp>(value);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = 0;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) value += by_warp[warp];
  return value;
}

// RMSNorm's factor, which scales `size` values, less their `mean`, to a mean square of one. It calls `block_sum`.
__device__ __forceinline__ float norm_factor(const float* values, int size, float epsilon, float mean = 0) {
  float squares = 0;
  for (int i = threadIdx.x; i < size; i += blockDim.x) squares += (values[i] - mean) * (values[i] - mean);
  return rsqrtf(block_sum(squares) / size + epsilon);
}
