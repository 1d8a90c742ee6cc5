// Reads weights as packing.py lays them out. A code is one quantised weight, and a plane is an array that holds one
// part of every weight: the codes' low bits, their high bits, the scales or the offsets.
//
// A row is padded to whole chunks of 128 columns, and a chunk is four pieces of 32. Four lanes read a chunk together,
// and each takes its own quarter, eight columns, of every piece.
#pragma once

#include "common.cuh"

constexpr int kPieces = 4, kPieceColumns = 32, kChunkColumns = kPieces * kPieceColumns;

struct Matrix {
  const void* low;   // float16 values, or the low bits of the codes
  const void* high;  // the codes' other bits
  const Words<2>* scales;
  const Words<2>* offsets;  // null for a symmetric type
  int bits;
  int zero;
  int groups;  // the number of scales in a piece
  int chunks;  // the number of chunks in a row
};

// Loads with the streaming hint. A weight is read once in a step, so it should leave the caches before activations do.
template <int N>
__device__ __forceinline__ Words<N> streamed(const void* plane, size_t index) {
  const Words<N>* place = static_cast<const Words<N>*>(plane) + index;
  Words<N> words;
  if constexpr (N == 1) {
    words.at[0] = __ldcs(place->at);
  } else if constexpr (N == 2) {
    const uint2 two = __ldcs(reinterpret_cast<const uint2*>(place));
    words = {two.x, two.y};
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const uint4 four = __ldcs(reinterpret_cast<const uint4*>(place->at + i));
      words.at[i] = four.x, words.at[i + 1] = four.y, words.at[i + 2] = four.z, words.at[i + 3] = four.w;
    }
  }
  return words;
}

// One lane's 32 weights of a chunk. They stay packed until they are used, so that many loads fit in few registers.
template <int BITS>
struct Chunk {
  static constexpr int kLow = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, kHigh = BITS - kLow;

  Words<kLow> low;
  Words<kHigh ? kHigh : 1> high;
  Words<2> scales, offsets;

  __device__ __forceinline__ void load(const Matrix& matrix, int row, int chunk, int quarter) {
    const size_t index = static_cast<size_t>(row) * matrix.chunks + chunk;
    low = streamed<kLow>(matrix.low, 4 * index + quarter);
    if constexpr (kHigh > 0) high = streamed<kHigh>(matrix.high, 4 * index + quarter);
    const size_t group = index * matrix.groups + quarter * matrix.groups / 4;
    scales = matrix.scales[group];
    offsets = {};
    if (matrix.offsets) offsets = matrix.offsets[group];
  }

  __device__ __forceinline__ Halves piece(const Matrix& matrix, int index) const {
    constexpr unsigned k1024 = 0x64006400;  // 1024 in both float16 halves; OR-ing a code in gives 1024 + code
    const half2 zero = as_half2(k1024 + matrix.zero * 0x10001);
    const half2 scale = twice(scales, index), offset = twice(offsets, index);
    Halves values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      unsigned codes = k1024 | fields(low, 4 * index + i);
      if constexpr (kHigh > 0) codes |= fields(high, 4 * index + i) << kLow;
      values.at[i] = as_word(__hfma2(__hsub2(as_half2(codes), zero), scale, offset));
    }
    return values;
  }

 private:
  // A plane of N bits has N words. A pair's two fields lie at the same place in the two halves of one of them.
  template <int N>
  // Extracts the N-bit fields of two neighbouring codes, which lie at the same place in the two halves of one word.
  static __device__ __forceinline__ unsigned fields(const Words<N>& plane, int pair) {
    return plane.at[pair * N / 16] >> (pair * N % 16) & ((1u << N) - 1) * 0x10001;
  }

  static __device__ __forceinline__ half2 twice(Words<2> four, int index) {
    const half2 two = as_half2(four.at[index / 2]);
    return index % 2 ? __high2half2(two) : __low2half2(two);
  }
};

template <>
struct Chunk<16> {
  Halves pieces[kPieces];

  __device__ __forceinline__ void load(const Matrix& matrix, int row, int chunk, int quarter) {
    const size_t index = static_cast<size_t>(row) * matrix.chunks + chunk;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = streamed<4>(matrix.low, 16 * index + 4 * i + quarter);
  }

  __device__ __forceinline__ Halves piece(const Matrix&, int index) const { return pieces[index]; }
};

// Calls `use` with an empty `Chunk` whose type suits the matrix's bits.
template <typename Use>
__device__ __forceinline__ void with_chunk_type(const Matrix& matrix, Use use) {
  switch (matrix.bits) {
    case 2: return use(Chunk<2>{});
    case 3: return use(Chunk<3>{});
    case 4: return use(Chunk<4>{});
    case 5: return use(Chunk<5>{});
    case 6: return use(Chunk<6>{});
    case 8: return use(Chunk<8>{});
    default: return use(Chunk<16>{});
  }
}
