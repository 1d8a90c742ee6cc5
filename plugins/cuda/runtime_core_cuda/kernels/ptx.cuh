// All of the inline PTX, and whatever else has no form in C++. The tests' emulation replaces this file.
#pragma once

#include "words.cuh"

// With dependent launch, a kernel starts before the one ahead of it has finished. So every thread must call this
// before it returns, and before it touches any memory that a kernel writes. It then lets the next kernel start.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The thread block's dynamic shared memory, of which the caller uses this many bytes.
__device__ __forceinline__ void* dynamic_shared(int) {
  extern __shared__ Floats memory[];
  return memory;
}

// `(word & mask) | bits` in one instruction. Given two constants, the compiler would spend two.
__device__ __forceinline__ unsigned and_or(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Before sm_80 there is no bfloat16, and the host never asks for it.
__device__ __forceinline__ unsigned pack_bfloats(float low, float high) {
  unsigned word = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#endif
  return word;
}

// The warp adds the product of a 16 x 32 and a 32 x 8 matrix to `sums`.
//
// Lane 4g + q supplies eight values each of row g (`upper`), row g + 8 (`lower`) and column g (`right`). They may be
// any eight of the 32, provided that every lane with the same q supplies the same ones. The lane receives the results
// for columns 2q and 2q + 1: those of row g in sums[0] and sums[1], and those of row g + 8 in sums[2] and sums[3].
template <bool BFLOAT = false>
__device__ __forceinline__ void multiply_add(float (&sums)[4], Halves upper, Halves lower, Halves right) {
#if __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (BFLOAT) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(upper.at[i]), "r"(lower.at[i]), "r"(upper.at[i + 1]), "r"(lower.at[i + 1]), "r"(right.at[i]),
            "r"(right.at[i + 1]));
    } else {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(upper.at[i]), "r"(lower.at[i]), "r"(upper.at[i + 1]), "r"(lower.at[i + 1]), "r"(right.at[i]),
            "r"(right.at[i + 1]));
    }
  }
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(upper.at[i]), "r"(lower.at[i]), "r"(right.at[i]));
  }
#endif
}
