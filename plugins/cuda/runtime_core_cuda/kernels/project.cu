// A projection's norm, products and epilogues in one kernel, for short steps, whose cost is reading the weights.
//
// A thread block multiplies eight tokens with eight pairs of rows on the tensor cores, so the weights are read once for
// every eight tokens. Its warps share out the columns. Neighbouring thread blocks take the same rows and different
// tokens, so that the later ones find the weights in L2.
#include <tensor_core.cuh>

#include "product.cuh"

constexpr int kTileTokens = 8, kTilePairs = 8, kMostWarps = 16;

// Reads one lane's part of one token's input row.
struct Source {
  static constexpr int kRuns = 2 * kPieces;  // a lane reads a chunk as this many runs of four values

  const Projection& projection;
  const float* row;  // null beyond the step's tokens
  int quarter;

  __device__ __forceinline__ int column(int chunk, int run) const {
    return chunk * kChunkColumns + run / 2 * kPieceColumns + 8 * quarter + run % 2 * 4;
  }

  __device__ __forceinline__ Floats four(int first) const {
    Floats values = {};
    if (row && first < projection.stride) values = *reinterpret_cast<const Floats*>(row + first);
    return values;
  }

  // RMSNorm's factor. It is applied before the product, because the residual stream may not fit float16.
  __device__ __forceinline__ float norm_factor(int chunks) const {
    __shared__ float by_warp[kMostWarps][kTileTokens];
    const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, token = threadIdx.x % kWarp / 4;
    float squares = 0;
#pragma unroll 1
    for (int chunk = warp; chunk < chunks; chunk += warps) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Floats values = four(column(chunk, run));
#pragma unroll
        for (int i = 0; i < 4; ++i) squares += values.at[i] * values.at[i];
      }
    }
    squares = lane_sum<4>(squares);
    if (quarter == 0) by_warp[warp][token] = squares;
    __syncthreads();
    squares = 0;
    for (int other = quarter; other < warps; other += 4) squares += by_warp[other][token];
    return rsqrtf(lane_sum<4>(squares) / projection.columns + projection.epsilon);
  }

  __device__ __forceinline__ void load(Halves (&pieces)[kPieces], int chunk, float factor) const {
    Floats values[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) values[run] = four(column(chunk, run));
    if (projection.gain) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Floats gains = *reinterpret_cast<const Floats*>(projection.gain + column(chunk, run));
#pragma unroll
        for (int i = 0; i < 4; ++i) values[run].at[i] *= factor * gains.at[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      pieces[i / 4].at[i % 4] = pack(values[i / 2].at[i % 2 * 2], values[i / 2].at[i % 2 * 2 + 1]);
    }
  }
};

// Adds this warp's columns of the product to `sums`. The first weights are requested before the norm is computed, so
// that the two overlap.
template <typename Chunk>
__device__ __forceinline__ void accumulate(float (&sums)[4], const Product& product, const Source& source, int pair) {
  constexpr int kAhead = sizeof(Chunk) < sizeof(Halves) * kPieces ? 2 : 1;  // chunks in flight
  const Matrix &upper = product.upper.matrix, &lower = product.lower.matrix;
  const int row = product.upper_row(pair), last_row = product.width - 1;
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  Chunk uppers[kAhead] = {}, lowers[kAhead] = {};
  const auto load = [&](int place, int chunk) {
    if (chunk >= upper.chunks) return;
    uppers[place].load(upper, min(row, last_row), chunk, source.quarter);
    lowers[place].load(lower, min(row + product.span, last_row), chunk, source.quarter);
  };
#pragma unroll
  for (int place = 0; place < kAhead; ++place) load(place, warp + place * warps);
  const float factor = source.projection.gain ? source.norm_factor(upper.chunks) : 1.0f;
#pragma unroll 1
  for (int first = warp; first < upper.chunks; first += kAhead * warps) {
#pragma unroll
    for (int place = 0; place < kAhead; ++place) {
      const int chunk = first + place * warps;
      if (chunk >= upper.chunks) break;
      Halves right[kPieces];
      source.load(right, chunk, factor);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        multiply_add(sums, uppers[place].piece(upper, i), lowers[place].piece(lower, i), right[i]);
      }
      load(place, chunk + kAhead * warps);
    }
  }
}

extern "C" __global__ void __launch_bounds__(512)
    project(const __grid_constant__ Projection projection, const __grid_constant__ Step step, int tokens) {
  __shared__ Floats by_warp[kMostWarps][kWarp];
  const int token_tiles = ceil_div(tokens, kTileTokens), tile = blockIdx.x / token_tiles;
  int index = 0;
  while (index + 1 < projection.count && tile >= projection.products[index + 1].first_tile) ++index;
  const Product& product = projection.products[index];

  const int lane = threadIdx.x % kWarp, first_token = blockIdx.x % token_tiles * kTileTokens;
  const int pair = (tile - product.first_tile) * kTilePairs + lane / 4, token = first_token + lane / 4;
  const Source source{projection, token < tokens ? projection.source + token * projection.stride : nullptr, lane % 4};
  float sums[4] = {};
  with_chunk_type(product.upper.matrix, [&](auto type) { accumulate<decltype(type)>(sums, product, source, pair); });

  by_warp[threadIdx.x / kWarp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  for (int side = threadIdx.x / kWarp; side < 2; side += blockDim.x / kWarp) {  // a lane holds two tokens' sums
    float first = 0, second = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
      first += by_warp[warp][lane].at[side];
      second += by_warp[warp][lane].at[side + 2];
    }
    const int own = first_token + 2 * source.quarter + side;
    if (own < tokens) product.finish(step, own, pair, first, second);
  }
}
