// Attention with heads too large for one warp, and latent attention. The grid is [splits of tiles, KV heads].
//
// The four warps share out a head's dimensions, of the keys and of the values alike, and add up their scores in shared
// memory. So a tile reads a KV block once. Latent attention has one KV head, whose keys begin with its values.
#include "splits.cuh"

constexpr int kDeepSlice = 128, kLargestValue = kAttentionWarps * kDeepSlice, kLargestKey = 576, kMostDeepSplits = 64;

using DeepValues = Halves[kDeepSlice / 8];

// A row's softmax over one split's keys.
struct alignas(16) DeepPartial {
  float sums[kLargestValue], highest, total;
};

__device__ __forceinline__ DeepPartial& partial_of(const Attention& attention, Split split, int index, int row) {
  return reinterpret_cast<DeepPartial*>(attention.partials)[(split.place() + index) * kTileRows + row];
}

// Rounds a tile's queries to float16. Beyond `value_size`, they come from `rotated_queries`.
__device__ __forceinline__ void load_deep_queries(QueryTile<kLargestKey>& queries, const Attention& attention,
                                                  const Tile& tile) {
  const int plain = attention.value_size, rotated = attention.cache.head_size - plain;
#pragma unroll 1
  for (int row = threadIdx.x / kWarp; row < kTileRows; row += kAttentionWarps) {
    const size_t head = head_number(attention, tile, blockIdx.y, row);
    const auto query = [&](int i) {
      if (row >= tile.rows || i >= plain + rotated) return 0.0f;
      return *(i < plain ? attention.queries + head * plain + i
                         : attention.rotated_queries + head * rotated + i - plain);
    };
#pragma unroll
    for (int first = 0; first < kLargestKey / 2; first += kWarp) {
      const int pair = first + threadIdx.x % kWarp;
      queries[row][pair / 4].at[pair % 4] = pack(query(2 * pair), query(2 * pair + 1));
    }
  }
}

// Loads this warp's slice of a block's values. Latents lie by token, so a lane takes 8 x 8 of them to `transpose`.
template <bool LATENT>
__device__ __forceinline__ void load_values(DeepValues& values, const Cache& cache, int block) {
  const int first = threadIdx.x / kWarp * kDeepSlice, g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < kDeepSlice / 8; ++i) {
    const int dimension = LATENT ? first + i / 8 * 64 + 8 * g : first + 8 * i + g;
    const half* stored = LATENT ? cache.latents(block) + (8 * q + i % 8) * cache.padded_size + dimension
                                : cache.values(block, blockIdx.y) + dimension * kBlockTokens + 8 * q;
    values[i] = {};
    if (dimension < cache.padded_size) values[i] = *reinterpret_cast<const Halves*>(stored);
  }
}

// Turns each eight runs, of one token each, into eight runs of one dimension each.
__device__ __forceinline__ void transpose(DeepValues& values) {
  DeepValues turned;
#pragma unroll
  for (int i = 0; i < kDeepSlice / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int token = i / 8 * 8 + 2 * j, word = i % 8 / 2;
      turned[i].at[j] = __byte_perm(values[token].at[word], values[token + 1].at[word], i % 2 ? 0x7632 : 0x5410);
    }
  }
#pragma unroll
  for (int i = 0; i < kDeepSlice / 8; ++i) values[i] = turned[i];
}

// The dimension that a column of `Running::sums[i]` stands for.
template <bool LATENT>
__device__ __forceinline__ int dimension_of(int i, int column) {
  return threadIdx.x / kWarp * kDeepSlice + (LATENT ? i / 8 * 64 + 8 * column + i % 8 : 8 * i + column);
}

// Replaces each warp's scores by the sum of all warps'. Successive calls must take the two `turn`s alternately.
__device__ __forceinline__ void add_warps_scores(float (&scores)[4][4], bool turn) {
  __shared__ Floats shared[2][kAttentionWarps][4][kWarp];
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    shared[turn][threadIdx.x / kWarp][j][lane] = {scores[j][0], scores[j][1], scores[j][2], scores[j][3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * kAttentionWarps; ++i) {
    const int warp = i / 4, j = i % 4;
    const Floats part = shared[turn][warp][j][lane];
#pragma unroll
    for (int k = 0; k < 4; ++k) scores[j][k] = warp ? scores[j][k] + part.at[k] : part.at[k];
  }
}

template <bool LATENT>
__device__ __forceinline__ void attend_deep(const Attention& attention, const Step& step) {
  __shared__ QueryTile<kLargestKey> queries;
  Tile tile;
  Split split;
  const bool is_needed = find_split<kMostDeepSplits>(attention, step, tile, split);
  await_inputs();
  if (!is_needed) return;
  load_deep_queries(queries, attention, tile);
  __syncthreads();

  const Cache& cache = attention.cache;
  Running<kDeepSlice> running;
  bool turn = false;
  for (int index = tile.begin / kBlockTokens + split.index; index * kBlockTokens < tile.end; index += split.count) {
    const int block = tile.table[index];
    DeepValues values;
    load_values<LATENT>(values, cache, block);
    float scores[4][4] = {};
    const half* keys = LATENT ? cache.latents(block) : cache.keys(block, blockIdx.y);
    add_scores<kAttentionWarps>(scores, queries, keys, cache.padded_size, threadIdx.x / kWarp);
    add_warps_scores(scores, turn = !turn);
    if constexpr (LATENT) transpose(values);
    add_values(running, attention, tile, index, scores, values);
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = threadIdx.x % kWarp / 4 + 8 * side;
    const float highest = running.highest[side], total = lane_sum<4>(running.total[side]);
    if (row >= tile.rows) continue;
    float* out = attention.out + head_start(attention, tile, blockIdx.y, row);
    float factor = 1;
    if (split.count > 1) {
      DeepPartial& partial = partial_of(attention, split, split.index, row);
      if (threadIdx.x < kWarp && threadIdx.x % 4 == 0) partial.highest = highest, partial.total = total;
      out = partial.sums;
    } else {
      factor /= denominator(attention, tile, blockIdx.y, row, highest, total);
    }
#pragma unroll
    for (int i = 0; i < kDeepSlice / 4; ++i) {
      const int dimension = dimension_of<LATENT>(i / 2, 2 * (threadIdx.x % 4) + i % 2);
      if (dimension < attention.value_size) out[dimension] = running.sums[i / 2][2 * side + i % 2] * factor;
    }
  }
}

extern "C" __global__ void __launch_bounds__(128, 1) attend_512(Attention attention, Step step) {
  attend_deep<false>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_latent(Attention attention, Step step) {
  attend_deep<true>(attention, step);
}

// Follows those kernels on the same grid. A tile's partial softmaxes are too large for one thread block to merge in
// good time, so each of its splits merges a share of the dimensions.
extern "C" __global__ void __launch_bounds__(128) merge_deep(Attention attention, Step step) {
  Tile tile;
  Split split;
  const bool is_needed = find_split<kMostDeepSplits>(attention, step, tile, split);
  await_inputs();
  if (!is_needed || split.count == 1) return;
  const int runs = ceil_div(attention.value_size, 4);  // of four dimensions, in a row
  for (int run = split.index * blockDim.x + threadIdx.x; run < tile.rows * runs; run += split.count * blockDim.x) {
    const int row = run / runs, first = run % runs * 4;
    float highest = kLowestScore, total = 0, sums[4] = {};
#pragma unroll 8
    for (int index = 0; index < split.count; ++index) {
      const DeepPartial& other = partial_of(attention, split, index, row);
      const Floats its_sums = *reinterpret_cast<const Floats*>(other.sums + first);
      const float raised = fmaxf(highest, other.highest);
      const float ours = exp2f(highest - raised), theirs = exp2f(other.highest - raised);
      total = total * ours + other.total * theirs;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = sums[i] * ours + its_sums.at[i] * theirs;
      highest = raised;
    }
    const float factor = 1.0f / denominator(attention, tile, blockIdx.y, row, highest, total);
    float* out = attention.out + head_start(attention, tile, blockIdx.y, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < attention.value_size) out[first + i] = sums[i] * factor;
    }
  }
}

// Stores each token's latent, and after it the rotated key. A thread block takes one token.
extern "C" __global__ void __launch_bounds__(256)
    write_latent(const float* latents, const float* rotated_keys, int rank, Step step, Cache cache) {
  await_inputs();
  const size_t token = blockIdx.x;
  const int slot = cache.slot(step, token), rotated = cache.head_size - rank;
  if (slot < 0) return;
  half* row = cache.latents(slot / kBlockTokens) + slot % kBlockTokens * cache.padded_size;
  for (int i = threadIdx.x; i < cache.head_size; i += blockDim.x) {
    row[i] = __float2half_rn(i < rank ? latents[token * rank + i] : rotated_keys[token * rotated + i - rank]);
  }
}
