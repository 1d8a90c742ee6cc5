// The kernels that run before `project_wide` or cuBLAS, and after cuBLAS.
#include "product.cuh"

// Applies the projection's norm, if any, to its input, and writes 16-bit rows that are padded like the weights' rows.
// A thread block takes one token.
extern "C" __global__ void __launch_bounds__(256)
    narrow_source(const __grid_constant__ Projection projection, unsigned* out) {
  await_inputs();
  const Matrix& matrix = projection.products[0].upper.matrix;
  const int words = matrix.chunks * kChunkColumns / 2;
  const float* row = projection.source + static_cast<size_t>(blockIdx.x) * projection.stride;
  const float factor = projection.gain ? norm_factor(row, projection.columns, projection.epsilon) : 1.0f;
  const auto value = [&](int i) {
    return i >= projection.columns ? 0.0f : projection.gain ? row[i] * (factor * projection.gain[i]) : row[i];
  };
  for (int i = threadIdx.x; i < words; i += blockDim.x) {
    const float low = value(2 * i), high = value(2 * i + 1);
    out[static_cast<size_t>(blockIdx.x) * words + i] = matrix.bfloat ? pack<true>(low, high) : pack(low, high);
  }
}

// Applies the epilogue to the results of cuBLAS. The grid is [tokens, ranges of pairs, products].
extern "C" __global__ void __launch_bounds__(256)
    finish_products(const __grid_constant__ Projection projection, const __grid_constant__ Step step) {
  await_inputs();
  const Product& product = projection.products[blockIdx.z];
  const int token = blockIdx.x, pair = blockIdx.y * blockDim.x + threadIdx.x;
  if (!product.upper.computed || pair >= product.pairs) return;
  const size_t start = static_cast<size_t>(token) * product.width;
  const int row = product.upper_row(pair), last_row = product.width - 1;
  product.finish(step, token, 0, pair, product.upper.computed[start + min(row, last_row)],
                 product.lower.computed[start + min(row + product.span, last_row)]);
}
