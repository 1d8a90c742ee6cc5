// Looks up each token's row. The grid is [tokens, ranges of chunks], with four threads for a chunk.
#include "matrix.cuh"

__device__ __forceinline__ float value_at(Halves values, int i, bool bfloat) {
  const unsigned word = values.at[i / 2];
  const float as_float16 = i % 2 ? __high2float(as_half2(word)) : __low2float(as_half2(word));
  return bfloat ? __int_as_float(i % 2 ? word & 0xffff0000 : word << 16) : as_float16;
}

// `added`, which may be null, has a row to add to each.
extern "C" __global__ void __launch_bounds__(128)
    embed(Matrix table, Step step, const float* added, float* __restrict__ out, int width) {
  await_inputs();
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, index = thread / 4, quarter = thread % 4;
  if (index >= table.chunks) return;
  const size_t start = static_cast<size_t>(blockIdx.x) * width;
  Halves pieces[kPieces];
  with_chunk_type(table, [&](auto chunk) {
    chunk.load(chunk.row(table, step.tokens[blockIdx.x], quarter), index);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) pieces[piece] = chunk.piece(table.zero, piece);
  });
#pragma unroll
  for (int i = 0; i < 8 * kPieces; ++i) {
    const int column = index * kChunkColumns + i / 8 * kPieceColumns + 8 * quarter + i % 8;
    if (column >= width) return;
    const float value = value_at(pieces[i / 8], i % 8, table.bfloat);
    out[start + column] = added ? value + added[start + column] : value;
  }
}
