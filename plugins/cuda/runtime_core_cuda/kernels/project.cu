// A projection's norm, products and epilogues in one kernel, for a few rows, whose cost is reading the weights.
//
// A thread block multiplies eight tokens with eight pairs of rows on the tensor cores, and its warps share out the
// columns. Neighbouring thread blocks take the same rows and different tokens, so the later ones find them in L2.
#include "product.cuh"

constexpr int kMostWarps = 16;

union OfWarp {
  StagedChunk tokens[kTileTokens];
  Floats sums[kWarp];
};

// A thread block's shared memory, which ends after the warps that it has.
struct Inputs {
  float squares[kMostWarps][kTileTokens];
  float factors[kTileTokens];  // RMSNorm's. They apply before the product, since the residual may not fit float16.
  const float* rows[kTileTokens];
  OfWarp by_warp[kMostWarps];
};

__device__ __forceinline__ Floats four_at(const float* row, int column, int stride) {
  Floats values = {};
  if (column < stride) values = *reinterpret_cast<const Floats*>(row + column);
  return values;
}

__device__ __forceinline__ void find_rows(Inputs& inputs, const Projection& projection, Group group) {
  if (threadIdx.x < group.count) {
    inputs.rows[threadIdx.x] = projection.source + projection.rows.source(group, threadIdx.x) * projection.stride;
  }
  __syncthreads();
  if (!projection.gain) return;
#pragma unroll 1
  for (int token = 0; token < group.count; ++token) {
    float squares = 0;
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < projection.stride; first += 32 * blockDim.x) {
      Floats runs[8];  // loaded together, so that their latencies overlap
#pragma unroll
      for (int i = 0; i < 8; ++i) runs[i] = four_at(inputs.rows[token], first + 4 * i * blockDim.x, projection.stride);
#pragma unroll
      for (int i = 0; i < 32; ++i) squares += runs[i / 4].at[i % 4] * runs[i / 4].at[i % 4];
    }
    squares = lane_sum<kWarp>(squares);
    if (threadIdx.x % kWarp == 0) inputs.squares[threadIdx.x / kWarp][token] = squares;
  }
  __syncthreads();
  if (threadIdx.x < group.count) {
    float squares = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) squares += inputs.squares[warp][threadIdx.x];
    inputs.factors[threadIdx.x] = rsqrtf(squares / projection.columns + projection.epsilon);
  }
  __syncthreads();
}

// The warp rounds a chunk of each token's row to 16 bits. All its lanes share the work, so one token costs little.
// It loads TOGETHER tokens at once, and the last token stands in for the absent ones.
template <bool BFLOAT, int TOGETHER>
__device__ __forceinline__ void stage(Inputs& inputs, const Projection& projection, int tokens, int chunk) {
  const int lane = threadIdx.x % kWarp, column = chunk * kChunkColumns + 4 * lane;
  Floats gains = {};
  if (projection.gain) gains = *reinterpret_cast<const Floats*>(projection.gain + column);
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < tokens; first += TOGETHER) {
    Floats runs[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i)
      runs[i] = four_at(inputs.rows[min(first + i, tokens - 1)], column, projection.stride);
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      float (&values)[4] = runs[i].at;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] *= projection.gain ? inputs.factors[first + i] * gains.at[j] : 1.0f;
      Words<2>* staged = reinterpret_cast<Words<2>*>(inputs.by_warp[threadIdx.x / kWarp].tokens[first + i]);
      staged[lane] = {pack<BFLOAT>(values[0], values[1]), pack<BFLOAT>(values[2], values[3])};
    }
  }
  __syncwarp();
}

// Adds this warp's columns of the product to `sums`. The first weights are requested while the kernel ahead may still
// be running. The sums of absent tokens are garbage, which reaches no other token.
template <typename Chunk>
__device__ __forceinline__ void accumulate(float (&sums)[4], Inputs& inputs, const Projection& projection,
                                           const Product& product, Group group, int pair) {
  constexpr int kAhead = sizeof(Chunk) < sizeof(Halves) * kPieces ? 2 : 1;  // chunks in flight
  const PairReader<Chunk> weights(product, group.expert, pair);
  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, lane = threadIdx.x % kWarp;
  typename PairReader<Chunk>::Chunks ahead[kAhead] = {};
  const auto load = [&](int place, int chunk) {
    if (chunk < weights.chunks) weights.load(ahead[place], chunk);
  };
#pragma unroll
  for (int place = 0; place < kAhead; ++place) load(place, warp + place * warps);
  await_inputs();
  find_rows(inputs, projection, group);
#pragma unroll 1
  for (int first = warp; first < weights.chunks; first += kAhead * warps) {
#pragma unroll
    for (int place = 0; place < kAhead; ++place) {
      const int chunk = first + place * warps;
      if (chunk >= weights.chunks) break;
      if (group.count == 1) {
        stage<Chunk::kBfloat, 1>(inputs, projection, 1, chunk);
      } else {
        stage<Chunk::kBfloat, 4>(inputs, projection, group.count, chunk);
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const Halves right = inputs.by_warp[warp].tokens[lane / 4][4 * i + lane % 4];
        multiply_add<Chunk::kBfloat>(sums, ahead[place].upper.piece(weights.upper_zero, i),
                                     ahead[place].lower.piece(weights.lower_zero, i), right);
      }
      load(place, chunk + kAhead * warps);
    }
  }
}

extern "C" __global__ void __launch_bounds__(512)
    project(const __grid_constant__ Projection projection, const __grid_constant__ Step step, int groups) {
  Inputs& inputs =
      *static_cast<Inputs*>(dynamic_shared(sizeof(Inputs) - (kMostWarps - blockDim.x / kWarp) * sizeof(OfWarp)));
  const Group group = projection.rows.group(blockIdx.x % groups, kTileTokens);
  if (!group.count) return await_inputs();
  const int tile = blockIdx.x / groups, lane = threadIdx.x % kWarp;
  const Product& product = projection.product_of(tile);
  const int pair = (tile - product.first_tile) * kTilePairs + lane / 4;
  float sums[4] = {};
  with_chunk_type(product.upper.matrix,
                  [&](auto type) { accumulate<decltype(type)>(sums, inputs, projection, product, group, pair); });

  __syncwarp();
  inputs.by_warp[threadIdx.x / kWarp].sums[lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  for (int side = threadIdx.x / kWarp; side < 2; side += blockDim.x / kWarp) {  // a lane holds two tokens' sums
    float first = 0, second = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
      first += inputs.by_warp[warp].sums[lane].at[side];
      second += inputs.by_warp[warp].sums[lane].at[side + 2];
    }
    const int token = 2 * (lane % 4) + side;
    if (token >= group.count) continue;
    product.finish(step, projection.rows.target(group, token), group.expert, pair, first, second);
  }
}
