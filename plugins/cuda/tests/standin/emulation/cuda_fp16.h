// CUDA's language and intrinsics, as far as the kernels use them, for a C++ compiler.
#pragma once

#include <math.h>
#include <string.h>

#include "fibers.h"
#include "halves.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static  // blocks run one after another

using half = _Float16;

struct half2 {
  unsigned bits;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <typename T>
T __ldcs(const T* address) {
  return *address;
}

inline half __float2half_rn(float value) { return static_cast<half>(value); }
inline half2 __floats2half2_rn(float x, float y) { return {narrow_pair(FourFloats{x, y})}; }
inline float __low2float(half2 pair) { return widen_pair(pair.bits)[0]; }
inline float __high2float(half2 pair) { return widen_pair(pair.bits)[1]; }
inline half2 __low2half2(half2 pair) { return {(pair.bits & 0xffff) * 0x10001}; }
inline half2 __high2half2(half2 pair) { return {(pair.bits >> 16) * 0x10001}; }

inline half2 __hfma2(half2 a, half2 b, half2 c) {
  return {narrow_pair(widen_pair(a.bits) * widen_pair(b.bits) + widen_pair(c.bits))};
}

inline half2 __hmul2(half2 a, half2 b) { return {narrow_pair(widen_pair(a.bits) * widen_pair(b.bits))}; }

// Each of the selector's four lowest digits names a byte of the two words.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  const auto chosen = [&](int i) -> unsigned { return (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return chosen(0) | chosen(1) | chosen(2) | chosen(3);
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
inline float __int_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __ldcg(const float* address) { return *address; }
inline void __threadfence() {}
inline void __syncthreads() { fibers::wait(fibers::kBarrier); }
inline void __syncwarp() { fibers::wait(fibers::kShuffle); }
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }

inline unsigned atomicInc(unsigned* address, unsigned most) {
  const unsigned old = *address;
  *address = old >= most ? 0 : old + 1;
  return old;
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  if (lanes != 0xffffffffu) __builtin_trap();
  fibers::warp.posted[threadIdx.x % 32] = __builtin_bit_cast(unsigned, value);
  fibers::wait(fibers::kShuffle);
  return __builtin_bit_cast(T, fibers::warp.shuffled[threadIdx.x % 32 ^ distance]);
}

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  __shfl_xor_sync(lanes, unsigned{vote}, 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= fibers::warp.shuffled[lane] << lane;
  return votes;
}
