// The tensor cores' matrix multiplication. This is the only inline PTX, and the tests' emulation replaces this file.
#pragma once

#include "common.cuh"

// The warp adds the product of a 16 x 32 and a 32 x 8 matrix to `sums`.
//
// Lane 4g + q supplies eight values each of row g (`upper`), row g + 8 (`lower`) and column g (`right`). They may be
// any eight of the 32, provided that every lane with the same q supplies the same ones. The lane receives the results
// for columns 2q and 2q + 1: those of row g in sums[0] and sums[1], and those of row g + 8 in sums[2] and sums[3].
__device__ __forceinline__ void multiply_add(float (&sums)[4], Halves upper, Halves lower, Halves right) {
#if __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.at[i]), "r"(lower.at[i]), "r"(upper.at[i + 1]), "r"(lower.at[i + 1]), "r"(right.at[i]),
          "r"(right.at[i + 1]));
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
