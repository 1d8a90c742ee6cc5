// Reads weights as packing.py lays them out. A code is one quantised weight, and a plane is an array that holds one
// part of every weight: the codes' low bits, their high bits, the scales or the offsets.
//
// A row is padded to whole chunks of 128 columns, and a chunk is four pieces of 32. Four lanes read a chunk together,
// and each takes its own quarter, eight columns, of every piece.
#pragma once

#include "common.cuh"

constexpr int kPieces = 4, kPieceColumns = 32, kChunkColumns = kPieces * kPieceColumns;

struct Matrix {
  const void* low;   // 16-bit values, or the low bits of the codes
  const void* high;  // the codes' other bits
  const Words<2>* scales;
  const Words<2>* offsets;  // null for a symmetric type
  int bits;
  int zero;
  int groups;  // the number of scales in a piece
  int chunks;  // the number of chunks in a row
  int bfloat;  // whether 16-bit values are bfloat16, in which the product is then computed
  int fp4;     // whether 4-bit codes are floats, as in MXFP4
};

// Where one lane's part of a row's first chunk lies in each plane, so that a later chunk's costs one addition.
struct Row {
  const char *low, *high;
  const Words<2>*scales, *offsets;
  int groups;
};

template <int LOW_WORDS, int HIGH_WORDS>  // of one lane in a chunk
__device__ __forceinline__ Row row_of(const Matrix& matrix, int row, int quarter) {
  const size_t chunk = static_cast<size_t>(row) * matrix.chunks;
  const size_t group = chunk * matrix.groups + quarter * matrix.groups / 4;
  constexpr int kRunWords = LOW_WORDS == 16 ? 4 : LOW_WORDS;  // 16-bit values stay in their order, piece by piece
  return {static_cast<const char*>(matrix.low) + 16 * LOW_WORDS * chunk + 4 * kRunWords * quarter,
          static_cast<const char*>(matrix.high) + 4 * HIGH_WORDS * (4 * chunk + quarter), matrix.scales + group,
          matrix.offsets ? matrix.offsets + group : nullptr, matrix.groups};
}

// Loads with the streaming hint. A weight is read once in a step, so it should leave the caches before activations do.
template <int N>
__device__ __forceinline__ Words<N> streamed(const void* plane, int index) {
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
  static constexpr bool kBfloat = false;

  Words<kLow> low;
  Words<kHigh ? kHigh : 1> high;
  Words<2> scales, offsets;

  static __device__ __forceinline__ Row row(const Matrix& matrix, int index, int quarter) {
    return row_of<kLow, kHigh>(matrix, index, quarter);
  }

  __device__ __forceinline__ void load(const Row& row, int chunk) {
    low = streamed<kLow>(row.low, 4 * chunk);
    if constexpr (kHigh > 0) high = streamed<kHigh>(row.high, 4 * chunk);
    scales = row.scales[chunk * row.groups];
    offsets = {};
    if (row.offsets) offsets = row.offsets[chunk * row.groups];
  }

  __device__ __forceinline__ Halves piece(int zero, int index) const {
    constexpr unsigned k1024 = 0x64006400;  // 1024 in both float16 halves; OR-ing a code in gives 1024 + code
    const half2 scale = twice(scales, index), offset = twice(offsets, index);
    Halves values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A plane of N bits has N words, and two neighbouring codes lie at the same place in the two halves of one. A
      // code in a half's low byte is not shifted down. It then counts 2^up times, which the next instruction undoes.
      const int pair = 4 * index + i, bit = pair * kLow % 16, up = kHigh ? 0 : bit % 8;
      unsigned codes = and_or(low.at[pair * kLow / 16] >> (bit - up), mask(kLow) << up, k1024);
      if constexpr (kHigh > 0) {
        const unsigned word = high.at[pair * kHigh / 16];
        const int down = pair * kHigh % 16 - kLow;
        codes = and_or(down < 0 ? word << max(0, -down) : word >> max(0, down), mask(kHigh) << kLow, codes);
      }
      const half2 step = as_half2(((15 - up) << 10) * 0x10001);                             // 2^-up
      const half2 base = as_half2((0x8000u + ((25 - up) << 10) + (zero << up)) * 0x10001);  // -(1024 / 2^up + zero)
      values.at[i] = as_word(__hfma2(__hfma2(as_half2(codes), step, base), scale, offset));
    }
    return values;
  }

 protected:
  static __device__ __forceinline__ unsigned mask(int bits) { return ((1u << bits) - 1) * 0x10001; }

  static __device__ __forceinline__ half2 twice(Words<2> four, int index) {
    const half2 two = as_half2(four.at[index / 2]);
    return index % 2 ? __high2half2(two) : __low2half2(two);
  }
};

template <>
struct Chunk<16> {
  static constexpr bool kBfloat = false;

  Halves pieces[kPieces];

  static __device__ __forceinline__ Row row(const Matrix& matrix, int index, int quarter) {
    return row_of<16, 0>(matrix, index, quarter);
  }

  __device__ __forceinline__ void load(const Row& row, int chunk) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = streamed<4>(row.low, 16 * chunk + 4 * i);
  }

  __device__ __forceinline__ Halves piece(int, int index) const { return pieces[index]; }
};

struct BfloatChunk : Chunk<16> {
  static constexpr bool kBfloat = true;
};

// A code is a sign, two bits of exponent and one of mantissa. Put at a float16's sign and at the low end of its
// exponent, those bits are the same number times 2^-14, even if it is subnormal. The scales are those of twice that
// number.
struct Fp4Chunk : Chunk<4> {
  __device__ __forceinline__ Halves piece(int, int index) const {
    constexpr unsigned k32768 = 0x78007800;
    Halves values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The upper code of each byte becomes the upper byte of a float16. Two pairs share this step.
      const unsigned word = low.at[index] << (i % 2 ? 0 : 4);
      const unsigned bytes = (word & 0x80808080) | (word >> 3 & 0x0e0e0e0e);
      const half2 tiny = as_half2(__byte_perm(bytes, 0, i < 2 ? 0x2404 : 0x3414));
      values.at[i] = as_word(__hmul2(__hmul2(tiny, as_half2(k32768)), twice(scales, index)));
    }
    return values;
  }
};

// Calls `use` with an empty `Chunk` whose type suits the matrix's bits.
template <typename Use>
__device__ __forceinline__ void with_chunk_type(const Matrix& matrix, Use use) {
  switch (matrix.bits) {
    case 2: return use(Chunk<2>{});
    case 3: return use(Chunk<3>{});
    case 4: return matrix.fp4 ? use(Fp4Chunk{}) : use(Chunk<4>{});
    case 5: return use(Chunk<5>{});
    case 6: return use(Chunk<6>{});
    case 8: return use(Chunk<8>{});
    default: return matrix.bfloat ? use(BfloatChunk{}) : use(Chunk<16>{});
  }
}
