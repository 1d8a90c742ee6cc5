// Looks up each token's row. The grid is [tokens, ranges of chunks], with four threads for a chunk.
#include "matrix.cuh"

template <bool BFLOAT>
__device__ __forceinline__ float value_at(Halves values, int i) {
  const unsigned word = values.at[i / 2];
  const float as_float16 = i % 2 ? __high2float(as_half2(word)) : __low2float(as_half2(word));
  return BFLOAT ? __int_as_float(i % 2 ? word & 0xffff0000 : word << 16) : as_float16;
}

extern "C" __global__ void __launch_bounds__(128) embed(Matrix table, Step step, float* out, int width) {
  await_inputs();
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, index = thread / 4, quarter = thread % 4;
  if (index >= table.chunks) return;
  float* row = out + static_cast<size_t>(blockIdx.x) * width;
  with_chunk_type(table, [&](auto chunk) {
    chunk.load(chunk.row(table, step.tokens[blockIdx.x], quarter), index);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const Halves values = chunk.piece(table.zero, piece);
      const int column = index * kChunkColumns + piece * kPieceColumns + 8 * quarter;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column + i < width) row[column + i] = value_at<decltype(chunk)::kBfloat>(values, i);
      }
    }
  });
}
