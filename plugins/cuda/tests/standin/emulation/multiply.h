// The tensor cores' product of what a warp's lanes have brought.
#pragma once

#include <string.h>

#include "fibers.h"
#include "halves.h"

// Three rounds of interleaving transpose eight rows of eight.
inline void transpose(EightHalves (&rows)[8]) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    EightHalves mixed[8];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    memcpy(rows, mixed, sizeof mixed);
  }
}

inline void multiply(fibers::Warp& warp) {
  EightFloats left[16][4], by_depth[32];
  for (int run = 0; run < 4; ++run) {
    EightHalves right[8];
    for (int column = 0; column < 8; ++column) memcpy(&right[column], &warp.right[column][8 * run], sizeof *right);
    transpose(right);
    for (int i = 0; i < 8; ++i) by_depth[8 * run + i] = widen(&right[i]);
    for (int row = 0; row < 16; ++row) left[row][run] = widen(&warp.left[row][8 * run]);
  }
  for (int first = 0; first < 16; first += 8) {
    EightFloats sums[8] = {};
    for (int depth = 0; depth < 32; ++depth) {
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row)
        sums[row] += reinterpret_cast<float*>(left[first + row])[depth] * by_depth[depth];
    }
    memcpy(warp.product[first], sums, sizeof sums);
  }
}

inline void multiply_bfloats(fibers::Warp& warp) {
  const auto value = [](_Float16 held) {
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned short, held) << 16);
  };
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 8; ++column) {
      float& sum = warp.product[row][column] = 0;
      for (int depth = 0; depth < 32; ++depth) sum += value(warp.left[row][depth]) * value(warp.right[column][depth]);
    }
  }
}
