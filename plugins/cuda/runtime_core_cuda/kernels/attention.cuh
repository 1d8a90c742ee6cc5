// Paged attention on the tensor cores: what attention.cu, attention_wide.cu and attention_deep.cu share.
//
// A row is one token's query for one head. A tile is 16 rows of one sequence whose heads share a KV head, so that they
// read its keys once. A slice is the part of a head's output that a warp holds. Lengths come from device memory, so one
// grid serves sequences of any length: a thread block that the step does not need returns at once.
#pragma once

#include "cache.cuh"

constexpr int kTileRows = 16, kAttentionWarps = 4;
constexpr int kLargestSlicedHead = 256;  // a larger one is left to attention_deep.cu
constexpr float kLog2E = 1.442695041f;   // scores are kept in base 2
constexpr float kLowestScore = -1e30f;   // finite, so that a row that has seen nothing yields zeros and not NaN

struct Attention {
  Cache cache;
  const float* queries;
  const float* rotated_queries;  // of latent attention, whose queries are in two parts
  const float* sinks;            // one for each query head, or null
  const float* two_way;          // for each token, whether it sees later ones. If null, `causal` decides.
  float* out;
  float* partials;     // each split's partial softmax
  unsigned* arrivals;  // counts the finished splits of each tile and head; zero between kernels
  int group;           // the query heads that share one KV head
  int value_size;      // of a head in `out` and in `queries`: the cache's head size, or the latent's rank
  int causal;
  int window;
  int wide_rows;     // a sequence with this many rows is left to the wide kernel
  int spare_blocks;  // the thread blocks beyond one for each tile, among which long contexts are split
  float scale;
};

struct Tile {
  const int* table;
  int first_token;                 // the index in the step of the sequence's first token
  int first_row, rows;             // counted among the sequence's rows for one KV head
  int begin, end;                  // the range of keys that at least one of its rows attends to
  int lane_begin[2], lane_end[2];  // the same for this lane's two rows alone
};

__device__ __forceinline__ int rows_of(const Attention& attention, const Step& step, int sequence) {
  return (step.starts[sequence + 1] - step.starts[sequence]) * attention.group;
}

__device__ __forceinline__ bool sees_later_tokens(const Attention& attention, int token) {
  if (!attention.two_way) return !attention.causal;
  await_inputs();
  return attention.two_way[token] != 0;
}

// The tile that begins at this row of a sequence.
__device__ __forceinline__ Tile tile_at(const Attention& attention, const Step& step, int sequence, int row) {
  const int start = step.starts[sequence], tokens = step.starts[sequence + 1] - start;
  const int past = step.past_lengths[sequence], own = min(kTileRows, tokens * attention.group - row);
  const int first = past + row / attention.group, last = past + (row + own - 1) / attention.group;
  const int reach = sees_later_tokens(attention, start) ? attention.window : 1;
  const int begin = max(0, first - attention.window + 1), end = min(past + tokens, last + reach);
  const int* tables = attention.cache.windowed ? step.window_tables : step.block_tables;
  Tile tile = {tables + sequence * step.table_width, start, row, own, begin, end};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int position = past + (row + static_cast<int>(threadIdx.x % kWarp / 4) + 8 * side) / attention.group;
    tile.lane_begin[side] = position - attention.window + 1, tile.lane_end[side] = min(end, position + reach);
  }
  return tile;
}

// The number of a row's head among all those of the step.
__device__ __forceinline__ size_t head_number(const Attention& attention, const Tile& tile, int kv_head, int row) {
  const int own = tile.first_row + row;
  const size_t token = tile.first_token + own / attention.group;
  return (token * attention.cache.heads + kv_head) * attention.group + own % attention.group;
}

// The offset of a row's head, which is the same in the queries and in the output.
__device__ __forceinline__ size_t head_start(const Attention& attention, const Tile& tile, int kv_head, int row) {
  return head_number(attention, tile, kv_head, row) * attention.value_size;
}

// What a row's finished softmax divides by. A sink joins only here, so it counts once however the keys were split.
__device__ __forceinline__ float denominator(const Attention& attention, const Tile& tile, int kv_head, int row,
                                             float highest, float total) {
  if (!attention.sinks) return total;
  const int head = kv_head * attention.group + (tile.first_row + row) % attention.group;
  return total + exp2f(attention.sinks[head] * kLog2E - highest);
}

// A warp's running (online) softmax. Lane 4g + q holds rows g and g + 8, and in each KV block the keys 8q to 8q + 7.
template <int SLICE>
struct Running {
  float highest[2] = {kLowestScore, kLowestScore};
  float total[2] = {};  // the sum of the weights of this lane's keys only
  float sums[SLICE / 8][4] = {};

  __device__ __forceinline__ void raise(int side, float level) {
    const float factor = exp2f(highest[side] - level);
    highest[side] = level;
    total[side] *= factor;
#pragma unroll
    for (int i = 0; i < SLICE / 8; ++i) sums[i][2 * side] *= factor, sums[i][2 * side + 1] *= factor;
  }
};

template <int LARGEST_HEAD>
using QueryTile = Halves[kTileRows][LARGEST_HEAD / 8 + 4];  // the padding keeps neighbouring rows in different banks

// Rounds a tile's queries to float16. The caller is thread number `thread` of the `threads` that share the work.
template <typename Queries>
__device__ __forceinline__ void load_queries(Queries& queries, const Attention& attention, const Tile& tile,
                                             int kv_head, int thread, int threads) {
  const Cache& cache = attention.cache;
  for (int i = thread; i < kTileRows * cache.padded_size / 2; i += threads) {
    const int row = 2 * i / cache.padded_size, pair = i % (cache.padded_size / 2);
    const int size = row < tile.rows ? cache.head_size : 0;
    const float* query = attention.queries + head_start(attention, tile, kv_head, row) + 2 * pair;
    queries[row][pair / 4].at[pair % 4] =
        pack(2 * pair < size ? query[0] : 0.0f, 2 * pair + 1 < size ? query[1] : 0.0f);
  }
}

// Adds the scores of a block's keys, over every STRIDE-th piece of 32 dimensions from piece `first` on. The keys are
// read in an order that leaves this lane with the scores of its own eight.
template <int STRIDE, typename Queries>
__device__ __forceinline__ void add_scores(float (&scores)[4][4], const Queries& queries, const half* block_keys,
                                           int padded_size, int first) {
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4, runs = padded_size / 8;
  const Halves* keys = reinterpret_cast<const Halves*>(block_keys) + (g / 2 * 8 + g % 2) * runs;
#pragma unroll 2
  for (int start = 4 * first; start < runs; start += 4 * STRIDE) {
    const int run = start + q;
#pragma unroll
    for (int j = 0; j < 4; ++j) multiply_add(scores[j], queries[g][run], queries[g + 8][run], keys[2 * j * runs + run]);
  }
}

// Adds the values of the sequence's KV block number `index` to the running softmax, weighted by their keys' scores.
template <int SLICE>
__device__ __forceinline__ void add_values(Running<SLICE>& running, const Attention& attention, const Tile& tile,
                                           int index, const float (&scores)[4][4], Halves (&values)[SLICE / 8]) {
  const int first_key = index * kBlockTokens + 8 * (threadIdx.x % 4);
  Halves weights[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float masked[8], level = running.highest[side];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool seen = first_key + i >= tile.lane_begin[side] && first_key + i < tile.lane_end[side];
      masked[i] = seen ? scores[i / 2][2 * side + i % 2] * (attention.scale * kLog2E) : negative_infinity();
      level = fmaxf(level, masked[i]);
    }
    running.raise(side, lane_max<4>(level));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float low = exp2f(masked[2 * j] - running.highest[side]);
      const float high = exp2f(masked[2 * j + 1] - running.highest[side]);
      running.total[side] += low + high;
      weights[side].at[j] = pack(low, high);
    }
  }

  // Values outside the tile's range of keys are zeroed. They may be NaN, which a weight of zero would not hide.
  const auto kept = [&](int key) { return key >= tile.begin && key < tile.end ? 0xffffu : 0u; };
#pragma unroll
  for (int i = 0; i < SLICE / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values[i].at[j] &= kept(first_key + 2 * j) | kept(first_key + 2 * j + 1) << 16;
    multiply_add(running.sums[i], weights[0], weights[1], values[i]);
  }
}

template <int SLICE, typename Queries>
__device__ __forceinline__ void attend_to_block(Running<SLICE>& running, const Attention& attention, const Tile& tile,
                                                const Queries& queries, int index, int kv_head, int slice) {
  const Cache& cache = attention.cache;
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4, block = tile.table[index];
  Halves values[SLICE / 8];
  const Halves* stored = reinterpret_cast<const Halves*>(cache.values(block, kv_head)) + (slice * SLICE + g) * 4 + q;
#pragma unroll
  for (int i = 0; i < SLICE / 8; ++i) values[i] = stored[32 * i];
  float scores[4][4] = {};
  add_scores<1>(scores, queries, cache.keys(block, kv_head), cache.padded_size, 0);
  add_values(running, attention, tile, index, scores, values);
}
