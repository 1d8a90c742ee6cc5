// A projection's products and epilogues for many rows, straight from the packed weights.
//
// A thread block multiplies 64 tokens with 32 pairs of rows. Each warp takes eight pairs and all the tokens, so a
// weight is unpacked once for 64 tokens. The source is the 16-bit one that `narrow_source` wrote. The grid is
// [ranges of pairs x groups, splits of the columns], so that a small matrix too can fill the GPU.
#include "product.cuh"

constexpr int kWideTiles = 8, kWideTokens = kWideTiles * kTileTokens, kWideWarps = 4;
#if __CUDA_ARCH__ >= 800
constexpr int kWideBlocks = 3;  // on a multiprocessor, which bounds the registers
#else
constexpr int kWideBlocks = 1;  // shared memory holds no more
#endif

// The tokens' chunk, twice: the next one is stored while the warps still read this one.
using WideInputs = StagedChunk[2][kWideTokens];

template <typename Chunk>
__device__ __forceinline__ void accumulate_wide(float (&sums)[kWideTiles][4], WideInputs& inputs, const Halves* source,
                                                const Rows& rows, const Product& product, Group group, int pair) {
  constexpr int kRuns = kChunkColumns / 8;  // of eight values, in a chunk
  const PairReader<Chunk> weights(product, group.expert, pair);
  const int lane = threadIdx.x % kWarp, own_token = threadIdx.x / kRuns, own_run = threadIdx.x % kRuns;
  typename PairReader<Chunk>::Chunks ahead;
  const int begin = weights.chunks * blockIdx.y / gridDim.y, end = weights.chunks * (blockIdx.y + 1) / gridDim.y;
  weights.load(ahead, begin);
  await_inputs();

  // A thread fetches one run of one token in each tile. The last token stands in for the absent ones.
  int starts[kWideTiles];
  Halves fetched[kWideTiles];
#pragma unroll
  for (int tile = 0; tile < kWideTiles; ++tile) {
    const int token = min(tile * kTileTokens + own_token, group.count - 1);
    starts[tile] = rows.source(group, token) * weights.chunks;
    fetched[tile] = source[static_cast<size_t>(starts[tile] + begin) * kRuns + own_run];
  }
#pragma unroll 1
  for (int chunk = begin; chunk < end; ++chunk) {
    const auto own = ahead;
    const int next = min(chunk + 1, end - 1);
    weights.load(ahead, next);
#pragma unroll
    for (int tile = 0; tile < kWideTiles; ++tile) {
      if (tile * kTileTokens >= group.count) break;
      inputs[chunk % 2][tile * kTileTokens + own_token][own_run] = fetched[tile];
      fetched[tile] = source[static_cast<size_t>(starts[tile] + next) * kRuns + own_run];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Halves first = own.upper.piece(weights.upper_zero, i), second = own.lower.piece(weights.lower_zero, i);
#pragma unroll
      for (int tile = 0; tile < kWideTiles; ++tile) {
        if (tile * kTileTokens >= group.count) break;
        const Halves right = inputs[chunk % 2][tile * kTileTokens + lane / 4][4 * i + lane % 4];
        multiply_add<Chunk::kBfloat>(sums[tile], first, second, right);
      }
    }
  }
}

// Stores this split's sums. The last split to finish adds them all up, in their order, and returns true.
__device__ __forceinline__ bool add_splits(float (&sums)[kWideTiles][4], int tokens, float* partials,
                                           unsigned* arrivals) {
  const auto partial = [&](int split, int i) -> float* {
    return partials + ((blockIdx.x * gridDim.y + split) * 4 * kWideTiles + i) * blockDim.x + threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < 4 * kWideTiles; ++i) {
    if (i / 4 * kTileTokens < tokens) *partial(blockIdx.y, i) = sums[i / 4][i % 4];
    sums[i / 4][i % 4] = 0;
  }
  if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return false;
#pragma unroll 1
  for (int split = 0; split < gridDim.y; ++split) {
#pragma unroll
    for (int i = 0; i < 4 * kWideTiles; ++i)
      sums[i / 4][i % 4] += i / 4 * kTileTokens < tokens ? __ldcg(partial(split, i)) : 0.0f;
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(128, kWideBlocks)
    project_wide(const __grid_constant__ Projection projection, const __grid_constant__ Step step, int groups,
                 const Halves* source, float* partials, unsigned* arrivals) {
  __shared__ WideInputs inputs;
  const Group group = projection.rows.group(blockIdx.x % groups, kWideTokens);
  if (!group.count) return await_inputs();
  const int own_tile = blockIdx.x / groups * kWideWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Product& product = projection.product_of(own_tile);  // the same for all warps, since each has whole blocks
  const int pair = (own_tile - product.first_tile) * kTilePairs + lane / 4;
  float sums[kWideTiles][4] = {};
  with_chunk_type(product.upper.matrix, [&](auto type) {
    accumulate_wide<decltype(type)>(sums, inputs, source, projection.rows, product, group, pair);
  });
  if (gridDim.y > 1 && !add_splits(sums, group.count, partials, arrivals)) return;

  // The sums pass through shared memory, so that the epilogue can be a loop and is compiled only once.
  __syncthreads();
  Floats* held = reinterpret_cast<Floats*>(inputs) + threadIdx.x;
#pragma unroll
  for (int tile = 0; tile < kWideTiles; ++tile) {
    held[tile * blockDim.x] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
  }
#pragma unroll 1
  for (int i = 0; i < 2 * kWideTiles; ++i) {
    const int token = i / 2 * kTileTokens + 2 * (lane % 4) + i % 2;
    const float* both = held[i / 2 * blockDim.x].at + i % 2;
    if (token >= group.count) continue;
    product.finish(step, projection.rows.target(group, token), group.expert, pair, both[0], both[2]);
  }
}
