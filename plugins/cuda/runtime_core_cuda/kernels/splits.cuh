// Splits each context among thread blocks, in proportion to its length.
#pragma once

#include "attention.cuh"

struct Split {
  int index, count;  // among those of its tile
  int first_place;   // of its tile's first split, among the splits of the tiles that have several

  // The same among those of all the grid's heads. It is where the tile's partial softmaxes begin.
  __device__ int place() const { return first_place * gridDim.y + blockIdx.y * count; }
};

// Finds this thread block's tile and split, or returns false if the step does not need this block.
template <int MOST_SPLITS>
__device__ __forceinline__ bool find_split(const Attention& attention, const Step& step, Tile& tile, Split& split) {
  const auto tiles_of = [&](int sequence) {
    const int rows = rows_of(attention, step, sequence);
    return rows < attention.wide_rows ? ceil_div(rows, kTileRows) : 0;
  };
  const auto blocks_of = [&](int sequence) {
    const int tokens = step.starts[sequence + 1] - step.starts[sequence];
    return ceil_div(min(step.past_lengths[sequence], attention.window) + tokens, kBlockTokens);
  };
  const int sequences = *step.sequences;
  int work = 0;
  for (int i = threadIdx.x % kWarp; i < sequences; i += kWarp) work += tiles_of(i) * blocks_of(i);
  // With this many KV blocks to a split, the splits beyond each tile's first are no more than the spare thread blocks.
  const int quota = max(kAttentionWarps, ceil_div(lane_sum<kWarp>(work), max(1, attention.spare_blocks)));

  // Each lane takes a sequence, and the one that has this thread block tells the others.
  int index = blockIdx.x, place = 0;
  for (int first = 0; first < sequences; first += kWarp) {
    const int own = first + threadIdx.x % kWarp;
    const auto splits_of = [&](int sequence) { return min(MOST_SPLITS, ceil_div(blocks_of(sequence), quota)); };
    const int all = own < sequences ? tiles_of(own) * splits_of(own) : 0, places = all && splits_of(own) > 1 ? all : 0;
    const bool is_before = sum_before(all) + all <= index;
    const int passed = __popc(__ballot_sync(kAllLanes, is_before));
    index -= lane_sum<kWarp>(is_before ? all : 0);
    place += lane_sum<kWarp>(is_before ? places : 0);
    if (passed < kWarp) {
      const int sequence = first + passed, splits = splits_of(sequence);
      tile = tile_at(attention, step, sequence, index / splits * kTileRows);
      split = {index % splits, splits, place + index / splits * splits};
      return true;
    }
  }
  return false;
}
