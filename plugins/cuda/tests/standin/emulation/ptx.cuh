// Takes the place of the kernels' file of this name, whose inline PTX a CPU cannot run.
#pragma once

#include "cuda_fp16.h"
#include "words.cuh"

// Kernels never overlap here, so this only records the call. A thread that ends without one is a fault.
inline void await_inputs() { fibers::has_awaited[threadIdx.x] = true; }

inline void* dynamic_shared(int bytes) {
  static Floats memory[3 * 1024];
  if (bytes > fibers::dynamic_bytes) __builtin_trap();
  return memory;
}

inline unsigned and_or(unsigned word, unsigned mask, unsigned bits) { return (word & mask) | bits; }

inline unsigned to_bfloat(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned pack_bfloats(float low, float high) { return to_bfloat(low) | to_bfloat(high) << 16; }

template <bool BFLOAT = false>
void multiply_add(float (&sums)[4], Halves upper, Halves lower, Halves right) {
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  memcpy(&fibers::warp.left[g][8 * q], &upper, sizeof upper);
  memcpy(&fibers::warp.left[g + 8][8 * q], &lower, sizeof lower);
  memcpy(&fibers::warp.right[g][8 * q], &right, sizeof right);
  fibers::wait(BFLOAT ? fibers::kMultiplyBfloats : fibers::kMultiply);
  for (int i = 0; i < 4; ++i) sums[i] += fibers::warp.product[g + i / 2 * 8][2 * q + i % 2];
}
