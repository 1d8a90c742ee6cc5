// Attention for sequences with few rows, as in decode. The grid is [splits of tiles, KV heads x slices].
//
// The warps of all the splits of a context take its KV blocks in turn.
#include "splits.cuh"

constexpr int kMostSplits = 32;

// A row's softmax over some of the keys.
template <int SLICE>
struct Partial {
  float sums[SLICE], highest, total;
};

// Merges the warps' softmaxes into `merged`. The warps add in turn, so the result does not depend on their timing.
template <int SLICE>
__device__ __forceinline__ void merge_warps(Running<SLICE>& running, Partial<SLICE>* merged) {
  __shared__ float highest[kAttentionWarps][kTileRows];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  if (q == 0) highest[warp][g] = running.highest[0], highest[warp][g + 8] = running.highest[1];
  __syncthreads();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    running.raise(side, lane_max<4>(highest[q][g + 8 * side]));
    running.total[side] = lane_sum<4>(running.total[side]);
  }
#pragma unroll 1
  for (int turn = 0; turn < kAttentionWarps; ++turn) {
    if (turn == warp) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        Partial<SLICE>& row = merged[g + 8 * side];
        if (q == 0) row.highest = running.highest[side], row.total = running.total[side] + (turn ? row.total : 0.0f);
#pragma unroll
        for (int i = 0; i < SLICE / 4; ++i) {
          float& sum = row.sums[i / 2 * 8 + 2 * q + i % 2];
          sum = running.sums[i / 2][2 * side + i % 2] + (turn ? sum : 0.0f);
        }
      }
    }
    __syncthreads();
  }
}

// Stores this split's partial softmax. The last split to finish merges them all into `merged` and returns true.
template <int SLICE>
__device__ __forceinline__ bool merge_splits(const Attention& attention, Partial<SLICE>* merged, int rows,
                                             Split share) {
  const int splits = share.count, place = share.place();
  Partial<SLICE>* all = reinterpret_cast<Partial<SLICE>*>(attention.partials) + place * kTileRows;
  float* own = reinterpret_cast<float*>(all + share.index * kTileRows);
  for (int i = threadIdx.x; i < rows * (SLICE + 2); i += blockDim.x) own[i] = reinterpret_cast<float*>(merged)[i];
  if (!arrives_last(attention.arrivals + place, splits)) return false;
  for (int i = threadIdx.x; i < rows * SLICE; i += blockDim.x) {
    float highest = kLowestScore, total = 0, sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const Partial<SLICE>& other = all[split * kTileRows + i / SLICE];  // read past L1, which is not coherent
      const float level = __ldcg(&other.highest), raised = fmaxf(highest, level);
      const float ours = exp2f(highest - raised), theirs = exp2f(level - raised);
      total = total * ours + __ldcg(&other.total) * theirs;
      sum = sum * ours + __ldcg(&other.sums[i % SLICE]) * theirs;
      highest = raised;
    }
    merged[i / SLICE].sums[i % SLICE] = sum;
    if (i % SLICE == 0) merged[i / SLICE].highest = highest, merged[i / SLICE].total = total;
  }
  __syncthreads();
  return true;
}

template <int SLICE>
__device__ __forceinline__ void attend(const Attention& attention, const Step& step) {
  __shared__ QueryTile<kLargestSlicedHead> queries;
  __shared__ Partial<SLICE> merged[kTileRows];
  Tile tile;
  Split split;
  const bool is_needed = find_split<kMostSplits>(attention, step, tile, split);
  await_inputs();
  if (!is_needed) return;

  const Cache& cache = attention.cache;
  const int slices = cache.padded_size / SLICE, kv_head = blockIdx.y / slices, slice = blockIdx.y % slices;
  load_queries(queries, attention, tile, kv_head, threadIdx.x, blockDim.x);
  __syncthreads();

  Running<SLICE> running;
  const int own_block = tile.begin / kBlockTokens + split.index * kAttentionWarps + threadIdx.x / kWarp;
  for (int index = own_block; index * kBlockTokens < tile.end; index += split.count * kAttentionWarps) {
    attend_to_block(running, attention, tile, queries, index, kv_head, slice);
  }
  merge_warps(running, merged);
  if (split.count > 1 && !merge_splits(attention, merged, tile.rows, split)) return;

  if (attention.sinks) {
    if (const int row = threadIdx.x; row < tile.rows) {
      merged[row].total = denominator(attention, tile, kv_head, row, merged[row].highest, merged[row].total);
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < tile.rows * SLICE; i += blockDim.x) {
    const int row = i / SLICE, dimension = slice * SLICE + i % SLICE;
    const float value = merged[row].sums[i % SLICE] / merged[row].total;
    if (dimension < cache.head_size) attention.out[head_start(attention, tile, kv_head, row) + dimension] = value;
  }
}

extern "C" __global__ void __launch_bounds__(128, 1) attend_32(Attention attention, Step step) {
  attend<32>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_64(Attention attention, Step step) {
  attend<64>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_96(Attention attention, Step step) {
  attend<96>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_128(Attention attention, Step step) {
  attend<128>(attention, step);
}
