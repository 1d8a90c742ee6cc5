// The kernels that run before and after cuBLAS, which computes the matrix products of long steps.
#include "product.cuh"

// Applies the projection's norm, if any, to its input, and writes float16 rows that are padded like the weights' rows.
// A thread block takes one token.
extern "C" __global__ void __launch_bounds__(256)
    narrow_source(const __grid_constant__ Projection projection, half* out) {
  const int padded = projection.products[0].upper.matrix.chunks * kChunkColumns;
  const float* row = projection.source + static_cast<size_t>(blockIdx.x) * projection.stride;
  const float factor = projection.gain ? norm_factor(row, projection.columns, projection.epsilon) : 1.0f;
  for (int i = threadIdx.x; i < padded; i += blockDim.x) {
    const float value = i < projection.columns ? row[i] : 0.0f;
    const float gain = projection.gain ? factor * projection.gain[i] : 1.0f;
    out[static_cast<size_t>(blockIdx.x) * padded + i] = __float2half_rn(value * gain);
  }
}

// Applies the epilogue to the results of cuBLAS. The grid is [tokens, ranges of pairs, products].
extern "C" __global__ void __launch_bounds__(256)
    finish_products(const __grid_constant__ Projection projection, const __grid_constant__ Step step) {
  const Product& product = projection.products[blockIdx.z];
  const int token = blockIdx.x, pair = blockIdx.y * blockDim.x + threadIdx.x;
  if (!product.upper.computed || pair >= product.pairs) return;
  const size_t start = static_cast<size_t>(token) * product.width;
  const int row = product.upper_row(pair), last_row = product.width - 1;
  product.finish(step, token, pair, product.upper.computed[start + min(row, last_row)],
                 product.lower.computed[start + min(row + product.span, last_row)]);
}
