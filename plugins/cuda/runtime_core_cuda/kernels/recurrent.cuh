// What the operations share that carry a state from token to token. The core's `Recurrence` explains the slots.
#pragma once

#include "formulas.cuh"

struct Slots {
  float* floats;
  int size;  // of one slot
};

// One sequence's part of a step.
struct Run {
  const float* source;  // null for a state of zeros
  float* target;
  int start, tokens, replayed, tentative;
};

__device__ __forceinline__ Run run_of(Slots slots, const Step& step, int sequence) {
  const size_t source = step.sources[sequence], target = step.targets[sequence];
  const int start = step.starts[sequence];
  return {source ? slots.floats + source * slots.size : nullptr,
          slots.floats + target * slots.size,
          start,
          step.starts[sequence + 1] - start,
          source ? step.replayed[sequence] : 0,
          step.tentative[sequence]};
}

__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

constexpr int kColumnLanes = 8;  // this many lanes share a column of a head's state

// One lane's part of such a column, or of a vector as long.
template <int N>
struct Column {
  float at[N];

  // A null address gives zeros.
  __device__ __forceinline__ void load(const float* from, int size) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] = from && place(i) < size ? from[place(i)] : 0.0f;
  }

  __device__ __forceinline__ void store(float* to, int size) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (place(i) < size) to[place(i)] = at[i];
    }
  }

  __device__ __forceinline__ float dot(const Column& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += at[i] * other.at[i];
    return lane_sum<kColumnLanes>(sum);
  }

  __device__ __forceinline__ void update(float decay, float factor, const Column& added) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] = decay * at[i] + factor * added.at[i];
  }

  static __device__ __forceinline__ int place(int i) {
    return i * kColumnLanes + static_cast<int>(threadIdx.x % kColumnLanes);
  }
};
