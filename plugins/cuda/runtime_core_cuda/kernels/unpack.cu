// Kernels that dequantise whole rows of a matrix. The grid is [rows, ranges of chunks], with four threads for a chunk.
#include "matrix.cuh"

// Calls `store(values, column)` for each run of eight values that this thread unpacks.
template <typename Store>
__device__ __forceinline__ void unpack_row(const Matrix& matrix, int row, Store store) {
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, index = thread / 4, quarter = thread % 4;
  if (index >= matrix.chunks) return;
  with_chunk_type(matrix, [&](auto chunk) {
    chunk.load(matrix, row, index, quarter);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      store(chunk.piece(matrix, i), index * kChunkColumns + i * kPieceColumns + 8 * quarter);
    }
  });
}

extern "C" __global__ void __launch_bounds__(128) embed(Matrix table, Step step, float* out, int width) {
  float* row = out + static_cast<size_t>(blockIdx.x) * width;
  unpack_row(table, step.tokens[blockIdx.x], [&](Halves values, int column) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const half2 pair = as_half2(values.at[i / 2]);
      if (column + i < width) row[column + i] = i % 2 ? __high2float(pair) : __low2float(pair);
    }
  });
}

// Unpacks rows to float16 for cuBLAS, which cannot read quantised weights.
extern "C" __global__ void __launch_bounds__(128) dequantise(Matrix matrix, int first_row, Halves* out) {
  Halves* row = out + static_cast<size_t>(blockIdx.x) * matrix.chunks * (kChunkColumns / 8);
  unpack_row(matrix, first_row + blockIdx.x, [&](Halves values, int column) { row[column / 8] = values; });
}
