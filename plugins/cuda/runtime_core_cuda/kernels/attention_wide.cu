// Attention for sequences with many rows, as in prefill. The grid is [runs of 64 rows, KV heads x slices].
//
// The four warps take neighbouring tiles and walk the same KV blocks together. So a block comes from L2 once for 64
// rows, and no softmaxes are merged.
#include "attention.cuh"

constexpr int kWideRows = kAttentionWarps * kTileRows;

template <int SLICE>
__device__ __forceinline__ void attend_wide(const Attention& attention, const Step& step) {
  __shared__ QueryTile<kLargestSlicedHead> queries[kAttentionWarps];
  await_inputs();
  // The last rows come first, since they have the most keys.
  int sequence = *step.sequences - 1, run = -1 - static_cast<int>(blockIdx.x), rows = 0;
  for (; sequence >= 0; --sequence) {
    rows = rows_of(attention, step, sequence);
    if (rows >= attention.wide_rows && (run += ceil_div(rows, kWideRows)) >= 0) break;
  }
  if (sequence < 0) return;

  const Cache& cache = attention.cache;
  const int slices = cache.padded_size / SLICE, kv_head = blockIdx.y / slices, slice = blockIdx.y % slices;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, first_row = run * kWideRows;
  const Tile tile = tile_at(attention, step, sequence, first_row + warp * kTileRows);
  const int begin = tile_at(attention, step, sequence, first_row).begin;
  const int end = tile_at(attention, step, sequence, min(first_row + kWideRows, rows) - 1).end;
  load_queries(queries[warp], attention, tile, kv_head, lane, kWarp);

  Running<SLICE> running;
  for (int index = begin / kBlockTokens; index * kBlockTokens < end; ++index) {
    __syncthreads();
    if (tile.rows > 0 && index >= tile.begin / kBlockTokens && index * kBlockTokens < tile.end) {
      attend_to_block(running, attention, tile, queries[warp], index, kv_head, slice);
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = lane / 4 + 8 * side;
    const float total = lane_sum<4>(running.total[side]);
    const float factor = 1.0f / denominator(attention, tile, kv_head, row, running.highest[side], total);
    float* out = attention.out + head_start(attention, tile, kv_head, row);
#pragma unroll
    for (int i = 0; i < SLICE / 4; ++i) {
      const int dimension = slice * SLICE + i / 2 * 8 + 2 * (lane % 4) + i % 2;
      if (row < tile.rows && dimension < cache.head_size)
        out[dimension] = running.sums[i / 2][2 * side + i % 2] * factor;
    }
  }
}

extern "C" __global__ void __launch_bounds__(128, 1) attend_wide_32(Attention attention, Step step) {
  attend_wide<32>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_wide_64(Attention attention, Step step) {
  attend_wide<64>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_wide_96(Attention attention, Step step) {
  attend_wide<96>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_wide_128(Attention attention, Step step) {
  attend_wide<128>(attention, step);
}
